"""Stays attached to one attempt of an interactive job, through cut links and restarts."""

import os
import time
from typing import Protocol

from dibs.client.connection import Connection, ServerAway
from dibs.client.jobs import look_at
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.stream import ClientStream, open_stream
from dibs.model.errors import DibsError, Unavailable, WrongState
from dibs.model.frames import Channel

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0


class Display(Protocol):
    """Where a terminal's output goes."""

    def connected(self, idle_timeout: float | None) -> None: ...

    def disconnected(self, cause: str) -> None: ...

    def start_over(self, modes: bytes, skipped: int) -> None:
        """Prepares for output that does not follow on from what it has shown."""

    def replay(self, output: bytes) -> None:
        """Shows output that the job wrote while this client was not attached."""

    def show(self, output: bytes) -> None: ...


class Attachment:
    def __init__(
        self,
        connection: Connection,
        job_id: str,
        attempt: int,
        outgoing: OutgoingInput,
        display: Display | None = None,
        from_start: bool = False,
    ) -> None:
        """Without a `display` it only gives input, and is done once the job has had all of that."""
        self._connection, self._job_id, self._attempt = connection, job_id, attempt
        self._outgoing, self._display = outgoing, display
        self._source = os.urandom(16).hex()
        # Where the next output is in the attempt's log, if that is known.
        self.offset: int | None = 0 if from_start else None
        self.was_accepted = self.input_has_ended = False
        self._replayed, self._replay_bytes = bytearray(), 0

    def run(self) -> None:
        """Returns once the attempt has ended. Raises if the server refuses to go on."""
        pause = _SHORTEST_PAUSE_SECONDS
        while not self.input_has_ended:
            began = time.monotonic()
            try:
                self._attach()
            except ServerAway:
                self._tell("the server is away")
                self._connection.await_return(quietly=True)
            except Unavailable as error:
                self._tell(str(error))
            except WrongState as error:  # the attempt is starting or ending, as a rule quickly
                if pause == _LONGEST_PAUSE_SECONDS:
                    self._tell(str(error))
            if self.input_has_ended or not self._is_running(pause):
                return
            lasted = time.monotonic() - began > 2 * _LONGEST_PAUSE_SECONDS
            pause = _SHORTEST_PAUSE_SECONDS if lasted else min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_running(self, pause: float) -> bool:
        job = look_at(self._connection, self._job_id, "ended", pause)
        return (job["status"], job["attempt"]) == ("running", self._attempt)

    def _tell(self, cause: str) -> None:
        if self._display:
            self._display.disconnected(cause)

    def _attach(self) -> None:
        size, offset = self._outgoing.size, self.offset
        request = {"kind": "attach", "source": self._source, "size": size, "offset": offset}
        with open_stream(self._connection, request, self._job_id) as stream:
            if stream.opened["attempt"] != self._attempt:
                return
            try:
                self._receive(stream)
            finally:
                self._outgoing.stop_sending()
                self._show_replay()

    def _receive(self, stream: ClientStream) -> None:
        is_new, is_placed = not self.was_accepted, False
        for frame in stream:
            if frame.channel is Channel.OUTPUT:
                self.offset = self.offset if is_placed else None
                self._show(frame.data)
            elif frame.channel is not Channel.CONTROL:
                continue
            elif "input_offset" in (news := frame.json()):
                self._begin_input(stream, news["input_offset"])
                if self._display:
                    self._display.connected(news.get("idle_timeout"))
            elif "input_taken" in news:
                self._outgoing.acknowledge(news["input_taken"])
            elif "input_ended" in news:
                self.input_has_ended = True
                return
            elif "output_offset" in news and self._display:
                self._show_replay()
                offset = news["output_offset"]
                if not (follows_on := offset is not None and offset == self.offset):
                    skipped = 0 if None in (offset, self.offset) else offset - self.offset
                    self._display.start_over(news["modes"].encode(), skipped)
                # A job that has only just started may still be waiting for its terminal's answers.
                self._replay_bytes = 0 if is_new and follows_on else news["replay_bytes"]
                self.offset, is_placed = offset, True

    def _begin_input(self, stream: ClientStream, offset: int | None) -> None:
        outgoing = self._outgoing
        if offset is None and self._display is None and outgoing.sent:
            if not outgoing.end_was_sent:
                raise DibsError("its input was cut off, and its node cannot say how much arrived")
            self.input_has_ended = True
        if offset is None:  # to lose some keys is better than to type them twice
            outgoing.acknowledge(outgoing.sent)
        self.was_accepted = True
        outgoing.send_on(stream, offset)

    def _show(self, output: bytes) -> None:
        if self.offset is not None:
            self.offset += len(output)
        if self._replay_bytes:
            old, output = output[: self._replay_bytes], output[self._replay_bytes :]
            self._replayed += old
            self._replay_bytes -= len(old)
            if not self._replay_bytes:
                self._show_replay()
        if output and self._display:
            self._display.show(output)

    def _show_replay(self) -> None:
        if self._replayed and self._display:
            self._display.replay(bytes(self._replayed))
        self._replayed, self._replay_bytes = bytearray(), 0
