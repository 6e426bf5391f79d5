"""Sends the outbox's committed messages. No turn waits for that, and no lane waits for another."""

import asyncio
import logging
import re
from contextlib import suppress
from weakref import WeakValueDictionary

from dibs.control.loop.runner import ControlLoop
from dibs.control.state.outbox import Lane
from dibs.control.state.view import StateView
from dibs.model.errors import Unavailable
from dibs.model.notifications import AllowlistEntry, Delivery, Destination, LogRef, Message
from dibs.model.people import Level
from dibs.notify import log_tail
from dibs.notify.helper_client import HelperClient
from dibs.notify.messages import MessageBody, Result, Send, Verdict

log = logging.getLogger(__name__)

# Each try is a process, so they are limited. Neither one dead host nor one user can take them all.
_AT_ONCE, _AT_ONCE_PER_USER, _AT_ONCE_PER_HOST = 64, 32, 8
_RETRY_SECONDS, _FAULT_SECONDS = 1.0, 300.0


def allowed_for(state: StateView, destination: Destination) -> list[AllowlistEntry] | None:
    """Returns the allow-list that binds a destination, or None if an admin chose it.

    So the owner of a personal server needs no allow-list.
    """
    if destination.vouched or state.directory.user(destination.user_id).level is Level.ADMIN:
        return None
    return list(state.outbox.allowlist.values())


class OutboxSender:
    def __init__(self, loop: ControlLoop, helper: HelperClient) -> None:
        self._loop, self._helper = loop, helper
        self._senders: dict[Lane, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._slots_of: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        loop.after_turn.append(self._wake_lanes)
        self._wake_lanes(loop.state)

    def _wake_lanes(self, state: StateView) -> None:
        """Wakes the task of each lane that has changed, or starts one."""
        for lane in self._loop.take_changed_lanes():
            if lane in self._senders:
                self._senders[lane][1].set()
            elif state.outbox.first_in(lane):
                changed = asyncio.Event()
                self._senders[lane] = asyncio.create_task(self._send_lane(lane, changed)), changed

    async def _send_lane(self, lane: Lane, changed: asyncio.Event) -> None:
        """Sends a lane's messages in order, each when it is due, until the lane is empty."""
        user_id, url = lane
        host = user_id, re.split("[/?]", url.partition("://")[2])[0].rpartition("@")[2]
        host_slots = self._slots_of.setdefault(host, asyncio.Semaphore(_AT_ONCE_PER_HOST))
        user_slots = self._slots_of.setdefault(user_id, asyncio.Semaphore(_AT_ONCE_PER_USER))
        while True:
            try:
                async with host_slots, user_slots, self._slots:
                    changed.clear()
                    state = self._loop.state
                    if (message := state.outbox.first_in(lane)) is None:
                        del self._senders[lane]
                        return
                    if (pause := message.due - state.now()) <= 0:
                        await self._record(message, await self._try(state, message))
                        continue
            except Unavailable:
                pause = _RETRY_SECONDS
            except Exception:
                log.exception("a message could not be prepared")
                pause = _FAULT_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), pause)

    async def _try(self, state: StateView, message: Message) -> Result:
        if state.directory.user(message.to.user_id).disabled:
            return Result(Verdict.FORBIDDEN, "its user is disabled")
        allowed, notice = allowed_for(state, message.to), message.notice
        lines = await asyncio.to_thread(self._log_tail, notice.log) if notice.log else []
        heading = f"The end of the log of {notice.log.job_id}:" if notice.log else ""
        body = MessageBody(notice.topic, notice.title, notice.text, heading, lines)
        return await self._helper.run(Send(message.to.url, allowed, body))

    async def _record(self, tried: Message, result: Result) -> None:
        """Commits the result of a try, and retries until that works.

        Otherwise a message would be sent over and over while the database is away.
        """
        while True:
            try:
                noted = await self._loop.do(
                    lambda state: state.outbox.note(tried, result, state.now(), state.clock.wall())
                )
                break
            except Exception:  # the controller has logged it
                await asyncio.sleep(_RETRY_SECONDS)
        if noted and noted.status is Delivery.FAILED:
            log.warning("message %d to %s is given up: %s", noted.id, noted.to.shown, noted.error)
        elif noted and noted.error and noted.error != tried.error:
            log.warning("message %d to %s must wait: %s", noted.id, noted.to.shown, noted.error)

    def _log_tail(self, ref: LogRef) -> list[str]:
        """Returns the last lines of a log, with the job's secrets hidden.

        Every back end has stored an attempt's log on the server before it reports its end.
        """
        with self._loop.store.read() as reader:
            # Without its environment, the secrets in its log could not be hidden.
            if (job := reader.job(ref.job_id)) is None or not job.payload_digest:
                return []
            payload = reader.payload(job.payload_digest)
        files = self._loop.backends.files
        try:
            start = max(0, files.log_size(job.id, ref.attempt, ref.rank) - log_tail.READ_BYTES)
            raw = files.read_log(job.id, ref.attempt, start, ref.rank)
        except OSError as error:
            return [f"(it cannot be read: {error.strerror})"]
        return log_tail.last_lines(raw, start > 0, log_tail.variables_of(job, payload))
