"""`dibs forward`, and the forward that `dibs run --port` keeps while it follows its job."""

import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import click

from dibs.cli.common import JOB, connect, examples
from dibs.cli.jobs.logs_wait import describe_end
from dibs.cli.output import line, say
from dibs.client.connection import Connection
from dibs.client.jobs import wait_for_end
from dibs.client.streams.forward import Forwarder, Listening, PortPair
from dibs.client.streams.job_url import ends_of_log, url_in
from dibs.model.errors import DibsError, Invalid, Unavailable, WrongState
from dibs.model.loopback import DEFAULT_PORT
from dibs.model.text import quote

# A program prints its URL a moment after it begins to listen. One that takes longer than the
# first of these gets a second line.
_AWAIT_URL_SECONDS, _WATCH_FOR_URL_SECONDS = 3.0, 30.0
_LOOK_SECONDS = 0.25
_SILENT_WAIT_SECONDS = 2.0
_ATTEMPT_POLL_SECONDS = 5.0


def _port_pairs(
    _context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]
) -> list[PortPair]:
    pairs = []
    for word in words:
        found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})?", word)
        numbers = [int(digits) if digits else None for digits in found.groups()] if found else []
        if not any(numbers) or not all(n is None or 0 < n < 65536 for n in numbers):
            raise click.BadParameter(
                f"{quote(word)} is not like 6006, 16006:6006 or 8888:, with ports from 1 to 65535"
            )
        pairs.append(PortPair(*numbers))
    return pairs or [PortPair()]


@click.command()
@click.argument("job", type=JOB)
@click.argument("ports", nargs=-1, metavar="[[LOCAL:]REMOTE]...", callback=_port_pairs)
@click.option(
    "--rank", type=click.IntRange(0), default=0, metavar="N", help="Of a job on several nodes."
)
@examples("dibs forward a3f9", "dibs forward a3f9 6006 15678:5678")
def forward(job: str, ports: list[PortPair], rank: int) -> None:
    """Reach a job's ports from this machine, until the job ends.

    Without a REMOTE, it is the port that --port gave the job. Only your own account can connect.
    """
    connection = connect()
    found = connection.get("/api/v1/lookup", job=job)
    job_id = found["job_id"]
    if found["is_terminal"]:
        raise WrongState(f"job {job_id} is not running; it is {found['status']}")
    if not found["wants_port"] and any(pair.remote is None for pair in ports):
        raise Invalid(
            f"job {job_id} was not given a port by --port, so name one: dibs forward {job_id} 6006"
        )
    endings: queue.Queue[DibsError | str] = queue.Queue()
    printing = threading.Lock()

    def await_end() -> None:
        try:
            ended = wait_for_end(connection, job_id, float("inf"))
            assert ended is not None
            endings.put(describe_end(ended))
        except DibsError as error:
            endings.put(error)

    def announce(url: str, where: Listening) -> None:
        with printing, suppress(BrokenPipeError):  # a script may read only the first line
            line(f"{url} leads to port {where.port} of {job_id} on {where.node}")
            sys.stdout.flush()

    with ExitStack() as stack:
        for pair in ports:
            keeping = _kept(connection, job_id, rank, pair, announce, say, endings.put)
            forwarder = stack.enter_context(keeping)
            reminder = threading.Timer(_SILENT_WAIT_SECONDS, _say_if_waiting, (forwarder, job_id))
            stack.callback(reminder.cancel)
            reminder.start()
        threading.Thread(target=await_end, daemon=True).start()
        ending = endings.get()
    if isinstance(ending, DibsError):
        raise ending
    say(ending)


@contextmanager
def forwarding_own_port(
    connection: Connection, job_id: str, tell: Callable[[str], None]
) -> Iterator[None]:
    """Forwards the port that a job was given while the block runs. A failure is only told."""

    def announce(url: str, _: Listening) -> None:
        tell(f"open {url}")

    def give_up(error: DibsError) -> None:
        tell(f"its port is not forwarded: {error}")

    with ExitStack() as stack:
        try:
            stack.enter_context(_kept(connection, job_id, 0, PortPair(), announce, tell, give_up))
        except DibsError as error:
            give_up(error)
        yield


@contextmanager
def _kept(
    connection: Connection,
    job_id: str,
    rank: int,
    pair: PortPair,
    announce: Callable[[str, Listening], None],
    tell: Callable[[str], None],
    fail: Callable[[DibsError], None],
) -> Iterator[Forwarder]:
    """Keeps one forward, and announces its URL for each attempt, which may have a new token."""
    forwarder = Forwarder(connection, job_id, rank, pair, _dashboard_ports(connection), tell)

    def announce_url(where: Listening) -> None:
        began, plain = time.monotonic(), f"http://localhost:{forwarder.local_port}/"
        # A job's other ports are often not those of a web page.
        patience, is_announced = _AWAIT_URL_SECONDS if pair.remote is None else 0.0, False
        while (waited := time.monotonic() - began) < _WATCH_FOR_URL_SECONDS:
            output = ends_of_log(connection, job_id, where.attempt, rank)
            url = url_in(output, where.port, forwarder.local_port)
            is_due = url not in (None, plain) if is_announced else url or waited >= patience
            if is_due and not forwarder.closed.is_set():
                announce(url or plain, where)
                is_announced = True
            if url or forwarder.closed.wait(_LOOK_SECONDS + waited / 4):
                return

    def keep() -> None:
        attempt = 0
        try:
            while where := forwarder.await_job():
                if where.attempt != attempt:
                    forwarder.listen(where.port)
                    announce_url(where)
                attempt = where.attempt
                _await_other_attempt(connection, job_id, attempt, forwarder.closed)
        except DibsError as error:
            if not forwarder.closed.is_set():
                fail(error)

    try:
        if pair.local and pair.local != pair.remote:
            forwarder.listen(pair.local)
        threading.Thread(target=keep, daemon=True).start()
        yield forwarder
    finally:
        forwarder.close()


def _await_other_attempt(
    connection: Connection, job_id: str, attempt: int, closed: threading.Event
) -> None:
    path = f"/api/v1/jobs/{job_id}/wait"
    while not closed.wait(_ATTEMPT_POLL_SECONDS):
        with suppress(Unavailable):
            if connection.get_once(path, _ATTEMPT_POLL_SECONDS, timeout=0)["attempt"] != attempt:
                return


def _say_if_waiting(forwarder: Forwarder, job_id: str) -> None:
    if forwarder.obstacle:
        say(f"waiting for {job_id}: {forwarder.obstacle}")


def _dashboard_ports(connection: Connection) -> set[int]:
    """Returns the local ports at which a browser may know a dashboard, and so hold its session."""
    listening = urlsplit(connection.get("/api/v1/server")["url"]).port
    dialled = None if connection.endpoint.socket_path else connection.endpoint.port
    return {port for port in (DEFAULT_PORT, listening, dialled) if port}
