"""The attempts on this machine: running them, sending their logs, and reporting their ends."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dibs.backends.local import LocalBackend
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending, Holding, Launch
from dibs.model.log_limits import LogLimits
from dibs.model.resources import ResourceUse
from dibs.model.shells import MISSING_DIRECTORY, is_bare_shell
from dibs.model.streams import Stream, StreamRequest
from dibs.model.text import os_to_wire, wire_to_bytes
from dibs.model.worker_protocol import Ended, FromWorker, Known, Stored
from dibs.node import log_folder
from dibs.node.inheritance import plain_environment
from dibs.worker.log_sender import LogSender

log = logging.getLogger(__name__)

# A keeper writes the output to a file, which is polled, more often while output flows.
_QUICKEST_POLL, _SLOWEST_POLL = 0.02, 0.25


class _Attempt(Struct):
    log: LogSender
    ended: AttemptEnded | None = None
    stale: bool = False  # the server has given it up
    stopped: bool = False
    # The fields below are about the present connection.
    wanted: bool = True  # whether the server wants its log and its end
    reported: bool = False
    left_alone: bool = False  # a server on the right database may yet want it


class Attempts:
    """This machine's attempts, by handle. A handle also names an attempt's record and files."""

    def __init__(self, backend: LocalBackend, records: str, workdir: str) -> None:
        self._backend, self._records, self._workdir = backend, records, workdir
        self._attempts: dict[str, _Attempt] = {}
        self._send: Callable[[FromWorker], None] | None = None
        self._wake = asyncio.Event()
        self.clock_behind = 0.0  # seconds by which this clock is behind the server's

    def handles(self) -> tuple[str, ...]:
        return tuple(self._attempts.keys() | os.listdir(self._records))

    @property
    def has_running_stale(self) -> bool:
        return any(attempt.stale and not attempt.ended for attempt in self._attempts.values())

    def resource_use(self) -> dict[str, ResourceUse]:
        """Returns what each attempt has used so far, by handle."""
        found = {handle: self._backend.resource_use(_ref(handle)) for handle in self._attempts}
        return {handle: use for handle, use in found.items() if use}

    def reconcile(
        self,
        known: tuple[Known, ...],
        send: Callable[[FromWorker], None] | None,
        left_alone: tuple[str, ...] = (),
    ) -> None:
        """Adopts the attempts that the server expects, and stops the rest except `left_alone`."""
        self._send, expected = send, {each.handle: each for each in known}
        for handle in {*self.handles(), *expected}:
            each = expected.get(handle)
            new = handle not in self._attempts
            attempt = self._add(handle) if new else self._attempts[handle]
            attempt.stale, attempt.wanted = each is None or each.stale, each is not None
            attempt.reported, attempt.left_alone = False, handle in left_alone
            if each:
                attempt.log.resume(each.log_size)
            if new:
                self._backend.take_up(_ref(handle), each.holding if each else Holding())
            if attempt.left_alone:
                log.warning("the server's database lacks job %s, so it is kept", _job_id(handle))
                continue
            if attempt.stale and not attempt.ended:
                log.warning("stopping job %s, which the server has given up", _job_id(handle))
            if each is None or each.stop:
                self.stop(handle)
            elif each.time_limit:
                self.retime(handle, each.time_limit)
        self._wake.set()

    def disconnect(self) -> None:
        self._send = None

    def start(self, launch: Launch) -> None:
        handle, env = launch.ref.handle, launch.env
        fields = {"event": "started", "job_id": _job_id(handle), "attempt": launch.ref.number}
        log.info("starting job %(job_id)s, attempt %(attempt)d", fields, extra={"fields": fields})
        if launch.account is None:
            env = plain_environment() | env
        if launch.cwd_optional and not os.path.isdir(wire_to_bytes(launch.cwd)):
            if is_bare_shell(launch.command):
                env = env | {MISSING_DIRECTORY: launch.cwd}
            launch = replace(launch, cwd=os_to_wire(self._workdir))
        self._add(handle)
        self._backend.start(replace(launch, ref=_ref(handle), env=env | {"PWD": launch.cwd}))
        self._wake.set()

    def stop(self, handle: str) -> None:
        if attempt := self._attempts.get(handle):
            attempt.stopped = True
            if not attempt.ended:
                self._backend.stop(_ref(handle))

    def retime(self, handle: str, seconds: float) -> None:
        if handle in self._attempts:
            self._backend.retime(_ref(handle), seconds)

    async def serve_stream(self, handle: str, request: StreamRequest, stream: Stream) -> None:
        await self._backend.serve_stream(_ref(handle), request, stream)

    def ended(self, report: AttemptEnded) -> None:
        if (attempt := self._attempts.get(report.ref.handle)) and not attempt.ended:
            fields = {"event": "ended", "job_id": _job_id(report.ref.handle)}
            log.info("job %(job_id)s has ended", fields, extra={"fields": fields})
            attempt.ended = report
            self._wake.set()

    def stored(self, answer: Stored) -> None:
        if attempt := self._attempts.get(answer.handle):
            attempt.log.take_answer(answer)
            self._wake.set()

    def release(self, handle: str) -> None:
        if (attempt := self._attempts.get(handle)) and attempt.ended:
            del self._attempts[handle]
            if attempt.log.is_unreadable:  # keep the log, which could not be sent
                self._backend.release(_ref(handle))
            else:
                self._backend.erase([(handle, 1)])

    def erased(self, handles: tuple[str, ...]) -> None:
        """Removes records after their files, so that a restarted agent can find what is left."""
        for handle in handles:
            if handle not in self._attempts:  # one adopted anew will be released anew
                self._backend.release(_ref(handle))

    def remove_kept_logs(self, limits: LogLimits) -> None:
        """Removes the logs that could not be sent, and so were kept, once they pass the limits."""
        if not any(limits):
            return
        folder, sizes, ends = (
            self._backend.files.log_folder,
            Counter[str](),
            dict[str, float | None](),
        )
        try:
            in_use = set(self.handles())
            for each in log_folder.walk(folder):
                sizes[each.job_id] += each.size
                ends[each.job_id] = None if each.job_id in in_use else each.written_at
            for handle, cause in log_folder.beyond_limits(limits, sizes, ends, time.time()).items():
                log.info("removing the log of job %s, since %s", _job_id(handle), cause)
                self._backend.erase([(handle, 1)])
        except OSError as error:
            log.warning("cannot remove old logs: %s", error)

    async def keep_sending(self) -> None:
        loop, pause = asyncio.get_running_loop(), _QUICKEST_POLL
        while True:
            self._wake.clear()
            sent = [self._send_next(*entry) for entry in list(self._attempts.items())]
            pause = _QUICKEST_POLL if any(sent) else min(pause * 1.5, _SLOWEST_POLL)
            timer = loop.call_later(pause, self._wake.set) if self._attempts else None
            await self._wake.wait()
            if timer:
                timer.cancel()

    def _add(self, handle: str) -> _Attempt:
        self._attempts[handle] = _Attempt(LogSender(self._backend.files, handle))
        return self._attempts[handle]

    def _send_next(self, handle: str, attempt: _Attempt) -> bool:
        if attempt.ended and not (attempt.wanted or attempt.left_alone):
            self.release(handle)
        if self._send is None or attempt.reported or not attempt.wanted:
            return False
        if output := attempt.log.next_piece(bool(attempt.ended), attempt.stopped):
            self._send(output)
        elif attempt.ended and not attempt.log.is_waiting:
            attempt.reported = True
            self._send(Ended(self._for_the_server(attempt.ended, attempt.log)))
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
