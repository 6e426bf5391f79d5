"""The server's side of its workers: their connections, their logs, and the watch for silence."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import count

from msgspec import DecodeError, Struct, field, msgpack
from msgspec.structs import replace

from dibs.backends.multiplexer import Multiplexer, SendQueue
from dibs.backends.protocol import (
    REDIAL,
    WITH_KEEPERS,
    Backend,
    Greeting,
    RunningReplica,
    WorkerBackend,
)
from dibs.backends.snapshot_delivery import deliver
from dibs.model import worker_protocol as wire
from dibs.model.backend_messages import AttemptRef, Launch, Report
from dibs.model.errors import Unavailable
from dibs.model.log_limits import LogLimits
from dibs.model.node import Node
from dibs.model.resources import ResourceUse
from dibs.model.settings import Settings
from dibs.model.streams import Stream, StreamRequest
from dibs.model.workers import Presence, WorkerChanged, WorkerJoined, WorkerSilent
from dibs.node.job_files import CHUNK_BYTES, JobFiles
from dibs.node.keeper.logs.disk_room import NO_ROOM

log = logging.getLogger(__name__)

_decode = msgpack.Decoder(wire.FromWorker).decode
_link_numbers = count(1)
_SLOWEST_WATCH_SECONDS = 1.0
_HELLO_SECONDS = 30.0
_FLUSH_SECONDS = 1.0
# Thousands of jobs that each print a line cost far less when they are written together.
_GATHER_SECONDS = 0.02

Piece = tuple[AttemptRef, wire.Output, Callable[[wire.Stored], None]]


class Link:
    """One connection to a worker."""

    def __init__(self) -> None:
        self.number = next(_link_numbers)
        self.name: str | None = None  # the worker's, once it has been welcomed
        # The worker's attempts, by handle. Its messages about any other attempt are ignored.
        self.attempts: dict[str, AttemptRef] = {}
        self._outbox = SendQueue()
        self.streams = Multiplexer(self._outbox)

    def send(self, message: wire.ToWorker) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """Ends the connection once the messages already queued have been sent."""
        self.streams.end_all(Unavailable(f"the connection to the worker {self.name} was lost"))
        self._outbox.close()

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        await self._outbox.deliver(send)


class _Contact(Struct):
    """What the hub knows of one worker, across its connections."""

    presence: Presence = field(default_factory=Presence)
    link: Link | None = None
    instance: str | None = None
    heard_at: float | None = None  # None while its silence is not being timed
    lease: float = 0.0  # seconds: the longest lease that it may be holding
    fenced: set[str] = set()  # the handles of its fenced attempts


class Hub(WorkerBackend):
    capabilities = WITH_KEEPERS

    def __init__(self, files: JobFiles, report: Callable[[Report], None]) -> None:
        self._files, self._report = files, report
        self._logs = LogWriter(files)
        self._contacts: dict[str, _Contact] = {}  # by worker id
        self._by_name: dict[str, _Contact] = {}
        self._heartbeat = self._timeout = 0.0
        self._watching: asyncio.Task[None] | None = None
        # False while another server could take over, and would not know of a lease given here.
        self.may_renew_leases: Callable[[], bool] = lambda: True
        self.snapshot_source: Backend[Launch] | None = None  # the back end with the server's store
        self._snapshot_limit, self._log_limits = 0, LogLimits()
        self._deliveries: set[asyncio.Task[None]] = set()

    # For the control loop

    def presence(self, worker_id: str) -> Presence:
        return contact.presence if (contact := self._contacts.get(worker_id)) else Presence()

    def configure(self, settings: Settings) -> None:
        heartbeat, timeout = settings.worker_heartbeat_seconds, settings.worker_timeout_seconds
        self._snapshot_limit = settings.max_snapshot_storage
        self._log_limits = settings.log_limits
        # One late heartbeat must cost no lease.
        times = min(heartbeat, timeout / 4), timeout
        if times != (self._heartbeat, self._timeout):
            if self._timeout:
                self._restart_all_timers()
            self._heartbeat, self._timeout = times
            for contact in self._contacts.values():
                if contact.link and contact.link.name:
                    contact.link.send(wire.Heard(None, *times))

    def is_in_reach(self, ref: AttemptRef) -> bool:
        return self._link_to(ref) is not None

    def resource_use(self, ref: AttemptRef) -> ResourceUse | None:
        contact = self._by_name.get(ref.node)
        return contact.presence.used.get(ref.handle) if contact else None

    def adopt(self, replicas: Sequence[RunningReplica]) -> None:
        for replica in replicas:
            if replica.worker_id:
                self.await_return(replica.worker_id, replica.ref.handle, replica.lease)

    def recover_start(self, replica: RunningReplica, cause: str) -> None:
        if replica.worker_id:
            self.turn_away(replica.worker_id, None, REDIAL)

    def await_return(self, worker_id: str, handle: str, lease: float | None) -> None:
        contact = self._restart_timer(worker_id)
        if lease:
            contact.lease = max(contact.lease, lease)
            contact.fenced.add(handle)

    def greet(self, greeting: Greeting) -> None:
        contact = self._contacts.get(greeting.worker_id)
        if not (contact and (link := contact.link) and link.number == greeting.link):
            return
        self._restart_timer(greeting.worker_id)
        link.name, self._by_name[greeting.name] = greeting.name, contact
        link.attempts = {ref.handle: ref for ref, _ in greeting.expected}
        contact.fenced, contact.lease = set(greeting.fenced), max(contact.lease, self._timeout)
        known = tuple(
            replace(each, log_size=self._stored_log_size(ref)) for ref, each in greeting.expected
        )
        times = self._heartbeat, self._timeout
        link.send(wire.Welcome(greeting.name, *times, known, time.time(), greeting.left_alone))

    def turn_away(
        self, worker_id: str, link: int | None, why: wire.Dismissed | wire.Refused
    ) -> None:
        contact = self._contacts.get(worker_id)
        if contact and contact.link and link in (None, contact.link.number):
            contact.link.send(why)
            self._drop(worker_id, contact)

    def start(self, launch: Launch) -> None:
        """Sends a launch. A worker that has just gone says on its return that it never began."""
        ref = launch.ref
        if (contact := self._by_name.get(ref.node)) and launch.fenced:
            contact.fenced.add(ref.handle)
        if link := self._link_to(ref):
            link.attempts[ref.handle] = ref
            link.send(wire.Start(launch))
            if launch.tree and self.snapshot_source:
                delivery = deliver(self.snapshot_source, self, launch, self._snapshot_limit)
                self._deliveries.add(task := asyncio.create_task(delivery))
                task.add_done_callback(self._deliveries.discard)

    def stop(self, ref: AttemptRef) -> None:
        if link := self._link_to(ref):
            link.send(wire.Stop(ref.handle))

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        if link := self._link_to(ref):
            link.send(wire.Retime(ref.handle, seconds))

    def release(self, ref: AttemptRef) -> None:
        if contact := self._by_name.get(ref.node):
            contact.fenced.discard(ref.handle)
        if (link := self._link_to(ref)) and link.attempts.pop(ref.handle, None):
            link.send(wire.Release(ref.handle))

    # For the API

    async def serve_stream(self, ref: AttemptRef, request: StreamRequest, stream: Stream) -> None:
        """Relays a stream to the worker that `ref` names, which need not have that replica."""
        if not (link := self._link_to(ref)):
            raise Unavailable(f"the worker {ref.node} is not connected")
        await link.streams.relay(ref, request, stream)

    async def serve(
        self,
        worker_id: str,
        server_address: str | None,
        receive: Callable[[], Awaitable[bytes | None]],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        link = Link()
        sending = asyncio.create_task(link.deliver(send))
        listening = asyncio.create_task(self._listen(worker_id, server_address, link, receive))
        try:
            await asyncio.wait((sending, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            if (contact := self._contacts.get(worker_id)) and contact.link is link:
                self._drop(worker_id, contact)
            link.close()
            with suppress(OSError, RuntimeError):  # the worker has gone, or reads no more
                await asyncio.wait_for(sending, _FLUSH_SECONDS)

    async def _listen(
        self,
        worker_id: str,
        server_address: str | None,
        link: Link,
        receive: Callable[[], Awaitable[bytes | None]],
    ) -> None:
        try:
            frame = await asyncio.wait_for(receive(), _HELLO_SECONDS)
            if not (frame and isinstance(hello := _decode(frame), wire.Hello)):
                return
            if contact := self._join(worker_id, server_address, link, hello):
                while (frame := await receive()) is not None and contact.link is link:
                    if link.name:
                        self._on_message(worker_id, contact, link, _decode(frame))
        except TimeoutError:
            return
        except DecodeError as error:
            link.send(wire.Refused(f"this server cannot read what the worker sent: {error}"))

    def _join(
        self, worker_id: str, server_address: str | None, link: Link, hello: wire.Hello
    ) -> _Contact | None:
        contact, instance = self._contacts.get(worker_id), hello.facts.instance
        if contact and contact.link:
            if contact.instance != instance:
                reason = "another machine is connected with this token; each needs its own"
                link.send(wire.Refused(reason, final=False))
                return None
            self._drop(worker_id, contact)
        contact = self._contacts.setdefault(worker_id, _Contact())
        contact.link, contact.instance, now = link, instance, time.time()
        ports = frozenset(hello.busy_ports)
        contact.presence = Presence(True, False, now, now, server_address, ports)
        handles = frozenset(hello.handles)
        self._report(WorkerJoined(worker_id, link.number, hello.facts, hello.node, handles))
        return contact

    def _on_message(
        self, worker_id: str, contact: _Contact, link: Link, message: wire.FromWorker
    ) -> None:
        match message:
            case wire.Heartbeat(sent_at, lease, use, busy_ports):
                self._restart_timer(worker_id)
                presence, contact.lease = contact.presence, max(lease, self._timeout)
                presence.last_heartbeat, presence.use = time.time(), use
                presence.busy_ports, presence.used = frozenset(busy_ports), message.used
                if self.may_renew_leases():
                    times = self._heartbeat, self._timeout, time.time()
                    link.send(wire.Heard(sent_at, *times, self._log_limits))
            case wire.Output(handle):
                if ref := link.attempts.get(handle):
                    self._logs.store(ref, message, link.send)
            case wire.Ended(report):
                if ref := link.attempts.get(report.ref.handle):
                    self._report(replace(report, ref=ref, remote=None))
            case wire.Found(finding):
                if ref := link.attempts.get(finding.ref.handle):
                    self._report(replace(finding, ref=ref))
            case wire.StreamData() | wire.StreamCredit() | wire.StreamEnd():
                link.streams.take(message)
            case wire.Described(node):
                contact.presence.ready = True
                self._report(WorkerChanged(worker_id, _with_job_ids(node, link.attempts)))

    def _stored_log_size(self, ref: AttemptRef) -> int:
        try:
            return self._files.log_size(ref.job_id, ref.number, ref.rank)
        except OSError:
            return 0  # the first piece that can be written is answered with the true size

    def _link_to(self, ref: AttemptRef) -> Link | None:
        contact = self._by_name.get(ref.node)
        return contact.link if contact and contact.link and contact.link.name else None

    def _drop(self, worker_id: str, contact: _Contact) -> None:
        if contact.link:
            contact.link.close()
        contact.link = None
        contact.presence = Presence(last_heartbeat=contact.presence.last_heartbeat)
        self._report(WorkerChanged(worker_id))

    def _restart_timer(self, worker_id: str) -> _Contact:
        contact = self._contacts.setdefault(worker_id, _Contact())
        contact.heard_at = time.monotonic()
        self._watching = self._watching or asyncio.create_task(self._watch_for_silence())
        return contact

    def _restart_all_timers(self) -> None:
        for worker_id, contact in self._contacts.items():
            if contact.heard_at is not None:
                self._restart_timer(worker_id)

    async def _watch_for_silence(self) -> None:
        while True:
            pause, before = min(self._timeout / 10, _SLOWEST_WATCH_SECONDS), time.monotonic()
            await asyncio.sleep(pause)
            now = time.monotonic()
            # A server that was itself frozen has heard nobody, through no fault of theirs.
            if now - before - pause > self._timeout / 4 or not self.may_renew_leases():
                self._restart_all_timers()
            for worker_id, contact in self._contacts.items():
                # A worker is not silent while it waits for a welcome that cannot be committed.
                if contact.heard_at is not None and contact.link and not contact.link.name:
                    contact.heard_at = now
                patience = max(self._timeout, contact.lease if contact.fenced else 0.0)
                if contact.heard_at is not None and now - contact.heard_at > patience:
                    contact.heard_at = None
                    self._drop(worker_id, contact)
                    self._report(WorkerSilent(worker_id, patience))


class LogWriter:
    """Stores workers' output in a thread, so that a slow disk holds up no heartbeat."""

    def __init__(self, files: JobFiles) -> None:
        self._files = files
        self._waiting: dict[str, Piece] = {}  # by handle: an attempt sends one piece at a time
        self._writing: asyncio.Task[None] | None = None
        self._is_failing = False

    def store(
        self, ref: AttemptRef, output: wire.Output, answer: Callable[[wire.Stored], None]
    ) -> None:
        self._waiting[ref.handle] = ref, output, answer
        self._writing = self._writing or asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        while self._waiting:
            pieces, self._waiting = list(self._waiting.values()), {}
            results = await asyncio.to_thread(self._write, pieces)
            for (_, _, answer), stored in zip(pieces, results, strict=True):
                answer(stored)
            # A full piece means that more is waiting behind it.
            if all(len(output.data) < CHUNK_BYTES for _, output, _ in pieces):
                await asyncio.sleep(_GATHER_SECONDS)
        self._writing = None

    def _write(self, pieces: list[Piece]) -> list[wire.Stored]:
        return [self._write_one(ref, output) for ref, output, _ in pieces]

    def _write_one(self, ref: AttemptRef, output: wire.Output) -> wire.Stored:
        offset = max(0, output.offset)
        try:
            size = self._files.write_log(ref, offset, output.data, output.ending)
        except OSError as error:
            if not self._is_failing:
                log.error("cannot store logs, so workers keep them meanwhile: %s", error)
            self._is_failing = True
            return wire.Stored(ref.handle, offset, disk_full=error.errno in NO_ROOM)
        self._is_failing = False
        return wire.Stored(ref.handle, size)


def _with_job_ids(node: Node, attempts: dict[str, AttemptRef]) -> Node:
    """Returns a worker's node with the job ids of its overdrawers, whom it knows by handle."""
    devices = []
    for device in node.devices:
        by_job = ((attempts[h].job_id, over) for h, over in device.overdrawn_by if h in attempts)
        devices.append(replace(device, overdrawn_by=tuple(by_job)))
    return replace(node, devices=tuple(devices))
