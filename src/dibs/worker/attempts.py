"""The attempts on this machine: running them, sending their logs, and reporting their ends."""

import asyncio
import logging
import os
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dibs.backends.local import LocalBackend
from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending, Launch
from dibs.model.text import os_to_wire, wire_to_bytes
from dibs.node.environment import plain_environment
from dibs.worker.log_sender import LogSender

log = logging.getLogger(__name__)

# A keeper writes the output to a file, so sending it means looking: often while it flows.
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.02, 0.25


class _Held(Struct):
    log: LogSender
    ended: AttemptEnded | None = None
    stale: bool = False
    stopped: bool = False
    # The rest is about the present connection.
    wanted: bool = True  # whether the server wants its log and its end
    reported: bool = False
    left_alone: bool = False  # a server on the right database may yet want it


class Attempts:
    """Each is known by its handle alone, which names its record and its files here."""

    def __init__(self, backend: LocalBackend, records: str, workdir: str) -> None:
        self._backend, self._records, self._workdir = backend, records, workdir
        self._held: dict[str, _Held] = {}
        self._send: Callable[[worker_protocol.FromWorker], None] | None = None
        self._news = asyncio.Event()
        self.clock_behind = 0.0  # the server's, in seconds

    def handles(self) -> tuple[str, ...]:
        return tuple(self._held.keys() | os.listdir(self._records))

    @property
    def stale_ones_run(self) -> bool:
        return any(held.stale and not held.ended for held in self._held.values())

    def reconcile(
        self,
        known: tuple[worker_protocol.Known, ...],
        send: Callable[[worker_protocol.FromWorker], None] | None,
        left_alone: tuple[str, ...] = (),
    ) -> None:
        """Takes up what the server expects, and stops all else but what is to be `left_alone`."""
        self._send, expected = send, {each.handle: each for each in known}
        for handle in {*self.handles(), *expected}:
            each = expected.get(handle)
            new = handle not in self._held
            held = self._hold(handle) if new else self._held[handle]
            held.stale, held.wanted = each is None or each.stale, each is not None
            held.reported, held.left_alone = False, handle in left_alone
            if each:
                held.log.resume(each.log_size)
            if new:
                self._backend.take_up(_ref(handle), each.gpu_uuids if each else ())
            if held.left_alone:
                log.warning("the server's database lacks job %s, so it is kept", _job_id(handle))
                continue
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
        self._hold(handle)
        self._backend.start(replace(launch, ref=_ref(handle), env=env | {"PWD": launch.cwd}))
        self._news.set()

    def stop(self, handle: str) -> None:
        if held := self._held.get(handle):
            held.stopped = True
            if not held.ended:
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

    def stored(self, answer: worker_protocol.Stored) -> None:
        if held := self._held.get(answer.handle):
            held.log.hear(answer)
            self._news.set()

    def release(self, handle: str) -> None:
        if (held := self._held.get(handle)) and held.ended:
            del self._held[handle]
            if held.log.is_unreadable:  # so it is left here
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

    def _hold(self, handle: str) -> _Held:
        self._held[handle] = _Held(LogSender(self._backend.files, handle))
        return self._held[handle]

    def _send_next(self, handle: str, held: _Held) -> bool:
        if held.ended and not (held.wanted or held.left_alone):
            self.release(handle)
        if self._send is None or held.reported or not held.wanted:
            return False
        if output := held.log.next_piece(bool(held.ended), held.stopped):
            self._send(output)
        elif held.ended and not held.log.is_waiting:
            held.reported = True
            self._send(worker_protocol.Ended(self._for_the_server(held.ended, held.log)))
        return output is not None

    def _for_the_server(self, end: AttemptEnded, sender: LogSender) -> AttemptEnded:
        if end.ending is Ending.UNSTARTED and sender.stored:
            end = replace(end, ending=Ending.LOST, detail="its worker no longer has its record")
        started, ended = (at and at + self.clock_behind for at in (end.started_at, end.ended_at))
        return replace(
            end,
            started_at=started,
            ended_at=ended,
            has_log=sender.stored > 0,
            lost_output=end.lost_output + sender.lost_bytes,
        )


def _ref(handle: str) -> AttemptRef:
    return AttemptRef(handle, 1, handle)


def _job_id(handle: str) -> str:
    return handle.rpartition("-")[2]
