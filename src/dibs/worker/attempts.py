"""The attempts on this machine: running them, sending their logs, and reporting their ends."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dibs.backends.local import LocalBackend
from dibs.model import wire
from dibs.model.launch import AttemptEnded, AttemptRef, Ending, Launch
from dibs.model.text import os_to_wire, wire_to_bytes
from dibs.node.environment import plain_environment

log = logging.getLogger(__name__)

# Output goes straight to a file, so sending it means looking: often while it flows.
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.02, 0.25
_RETRY_SECONDS = 1.0
_PASSING_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class _Held(Struct):
    ended: AttemptEnded | None = None
    stale: bool = False
    log_stays: bool = False  # it cannot be read, so it is left here
    # The rest is about the present connection.
    stored: int | None = None  # how much of its log the server has; None if it wants none
    in_flight: bool = False
    not_before: float = 0.0
    reported: bool = False


class Attempts:
    """Each is known by its handle alone, which names its record and its files here."""

    def __init__(self, backend: LocalBackend, records: str, workdir: str) -> None:
        self._backend, self._records, self._workdir = backend, records, workdir
        self._held: dict[str, _Held] = {}
        self._send: Callable[[wire.FromWorker], None] | None = None
        self._news = asyncio.Event()
        self.clock_behind = 0.0  # the server's, in seconds

    def handles(self) -> tuple[str, ...]:
        return tuple(self._held.keys() | os.listdir(self._records))

    @property
    def stale_ones_run(self) -> bool:
        return any(held.stale and not held.ended for held in self._held.values())

    def reconcile(
        self, known: tuple[wire.Known, ...], send: Callable[[wire.FromWorker], None] | None
    ) -> None:
        """Takes up what the server expects, and stops all else."""
        self._send, expected = send, {each.handle: each for each in known}
        for handle in {*self.handles(), *expected}:
            each = expected.get(handle)
            new, held = handle not in self._held, self._held.setdefault(handle, _Held())
            held.stale, held.stored = each is None or each.stale, each.log_size if each else None
            held.in_flight = held.reported = False
            if new:
                self._backend.take_up(_ref(handle), each.gpu_uuids if each else ())
            if held.stale and not held.ended:
                log.warning("stopping job %s, which the server has given up", _job_id(handle))
            if each is None or each.stop:
                self.stop(handle)
            elif each.time_limit:
                self.retime(handle, each.time_limit)
        self._news.set()

    def disconnect(self) -> None:
        self._send = None

    def start(self, launch: Launch) -> None:
        handle, env = launch.ref.handle, launch.env
        fields = {"event": "started", "job_id": _job_id(handle), "attempt": launch.ref.number}
        log.info("starting job %(job_id)s, attempt %(attempt)d", fields, extra={"fields": fields})
        if launch.account is None:
            env = plain_environment() | env
        if launch.cwd_optional and not os.path.isdir(wire_to_bytes(launch.cwd)):
            launch = replace(launch, cwd=os_to_wire(self._workdir))
        self._held[handle] = _Held(stored=0)
        self._backend.start(replace(launch, ref=_ref(handle), env=env | {"PWD": launch.cwd}))
        self._news.set()

    def stop(self, handle: str) -> None:
        if (held := self._held.get(handle)) and not held.ended:
            self._backend.stop(_ref(handle))

    def retime(self, handle: str, seconds: float) -> None:
        if handle in self._held:
            self._backend.retime(_ref(handle), seconds)

    def ended(self, report: AttemptEnded) -> None:
        if (held := self._held.get(report.ref.handle)) and not held.ended:
            fields = {"event": "ended", "job_id": _job_id(report.ref.handle)}
            log.info("job %(job_id)s has ended", fields, extra={"fields": fields})
            held.ended = report
            self._news.set()

    def stored(self, handle: str, size: int) -> None:
        if held := self._held.get(handle):
            # A server that took nothing cannot write just now.
            held.not_before = time.monotonic() + _RETRY_SECONDS * (size == held.stored)
            held.stored, held.in_flight = size, False
            self._news.set()

    def release(self, handle: str) -> None:
        if (held := self._held.get(handle)) and held.ended:
            del self._held[handle]
            if held.log_stays:
                self._backend.release(_ref(handle))
            else:
                self._backend.erase([(handle, 1)])

    def erased(self, handles: tuple[str, ...]) -> None:
        """A record goes last, so that an agent that dies meanwhile finds the files again by it."""
        for handle in handles:
            if handle not in self._held:  # or it was taken up anew, and will be released anew
                self._backend.release(_ref(handle))

    async def keep_sending(self) -> None:
        pause = _QUICKEST_LOOK
        while True:
            self._news.clear()
            sent = [self._send_next(handle, held) for handle, held in list(self._held.items())]
            pause = _QUICKEST_LOOK if any(sent) else min(pause * 1.5, _SLOWEST_LOOK)
            timer = (
                asyncio.get_running_loop().call_later(pause, self._news.set) if self._held else None
            )
            await self._news.wait()
            if timer:
                timer.cancel()

    def _send_next(self, handle: str, held: _Held) -> bool:
        if held.stored is None and held.ended:
            self.release(handle)
        if self._send is None or held.stored is None or held.reported:
            return False
        if held.in_flight or time.monotonic() < held.not_before:
            return False
        try:
            output = None if held.log_stays else self._read_on(handle, held.stored)
        except OSError as error:
            if not held.ended or error.errno in _PASSING_TROUBLE:
                held.not_before = time.monotonic() + _RETRY_SECONDS
                return False
            held.log_stays = True
            note = f"dibs: the worker cannot read the rest of this log, and keeps it: {error}\n"
            output = wire.Output(handle, held.stored, os.fsencode(note))
        if output:
            held.in_flight = True
            self._send(output)
        elif held.ended:
            held.reported = True
            self._send(wire.Ended(self._for_the_server(held.ended, held.stored > 0)))
        return held.in_flight

    def _read_on(self, handle: str, stored: int) -> wire.Output | None:
        files = self._backend.files
        size = files.log_size(handle, 1)
        # A log that is gone, as after a reboot, must not empty the server's.
        anew = 0 < size < stored
        offset = 0 if anew else stored
        data = size > offset and files.read_log(handle, 1, offset)
        return wire.Output(handle, offset, data, anew) if data else None

    def _for_the_server(self, end: AttemptEnded, has_output: bool) -> AttemptEnded:
        if end.ending is Ending.UNSTARTED and has_output:
            end = replace(end, ending=Ending.LOST, detail="its worker no longer has its record")
        started, ended = (at and at + self.clock_behind for at in (end.started_at, end.ended_at))
        return replace(end, started_at=started, ended_at=ended)


def _ref(handle: str) -> AttemptRef:
    return AttemptRef(handle, 1, handle)


def _job_id(handle: str) -> str:
    return handle.rpartition("-")[2]
