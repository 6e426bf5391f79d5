"""Chooses the next piece of an attempt's log to send. The server's copy only ever grows."""

import errno
import os
import time

from dibs.model.worker_protocol import Output, Stored
from dibs.node.job_files import JobFiles
from dibs.node.keeper.logs.disk_room import SERVER_DISK_FULL, TAIL_BYTES, LogTail
from dibs.node.keeper.logs.log import BEGUN_ANEW

_RETRY_SECONDS = 1.0
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class LogSender:
    def __init__(self, files: JobFiles, handle: str) -> None:
        self._files, self._handle = files, handle
        self.stored = 0  # bytes in the server's copy
        self.lost_bytes = 0  # output that the server had no room for
        self.is_unreadable = False
        self._size = 0  # of the file here, when it was last seen
        self._shift = 0  # where the file here begins in the server's copy
        self._in_flight: Output | None = None
        self._left_out = 0  # bytes that the ending in flight leaves out
        self._not_before = 0.0
        self._server_is_full = self._was_refused = self._ending_refused = self._is_closed = False

    @property
    def is_waiting(self) -> bool:
        """Whether it awaits the server's answer, or the time to try again."""
        return self._in_flight is not None or time.monotonic() < self._not_before

    def resume(self, stored: int) -> None:
        """Continues on a new connection, from the `stored` bytes that the server has."""
        if self._in_flight and self._in_flight.ending and stored > self._in_flight.offset:
            self._close(self._left_out)
        self.stored, self._in_flight = stored, None

    def take_answer(self, answer: Stored) -> None:
        sent, self._in_flight = self._in_flight, None
        took_some = answer.size != self.stored
        if sent and sent.ending and took_some:
            self._close(self._left_out)
        elif took_some:
            self._ending_refused = False
        else:
            self._not_before = time.monotonic() + _RETRY_SECONDS
            self._ending_refused = bool(sent and sent.ending)
        self._was_refused = not took_some
        self.stored, self._server_is_full = answer.size, answer.disk_full

    def next_piece(self, ended: bool, stopped: bool) -> Output | None:
        """Returns the next piece to send. None means that all is sent, unless it `is_waiting`.

        A job that was `stopped` does not wait for room on the server, since stopping it may be how
        room is made.
        """
        if self._is_closed or self.is_waiting:
            return None
        try:
            self._note_size()
            if ended and stopped and self._ending_refused:
                self._close(self._size - self._offset)
            elif self._offset < self._size:
                # After a refused ending it tries the plain piece, in case there is room again.
                is_stuck = self._server_is_full or (stopped and self._was_refused)
                cut = ended and is_stuck and not self._ending_refused
                self._in_flight = self._ending() if cut else self._next()
        except OSError as error:
            if not ended or error.errno in _TRANSIENT_ERRORS:
                self._not_before = time.monotonic() + _RETRY_SECONDS
                return None
            self.is_unreadable = self._is_closed = True
            note = f"dibs: the worker cannot read the rest of this log, and keeps it: {error}\n"
            self._in_flight = Output(self._handle, self.stored, os.fsencode(note))
        return self._in_flight

    @property
    def _offset(self) -> int:
        return self.stored - self._shift

    def _note_size(self) -> None:
        """Reads the file's size, and notices if the file was begun anew, so that all of it is new.

        That is so if it shrinks while this agent runs, or if it starts with its keeper's note. Any
        other file that is short from the start lost its end in a power cut, and holds nothing new.
        """
        size = self._files.log_size(self._handle, 1)
        is_new = size and not self._size
        if is_new and self._files.read_log(self._handle, 1, 0).startswith(BEGUN_ANEW):
            self._shift = self.stored
        # `stored` falls below the shift if someone has removed the server's copy.
        if size < self._size or self.stored < self._shift:
            self._shift = self.stored
        self._size = size

    def _next(self) -> Output | None:
        data = self._files.read_log(self._handle, 1, self._offset)
        return Output(self._handle, self.stored, data) if data else None

    def _ending(self) -> Output:
        start = max(self._offset, self._size - TAIL_BYTES)
        tail = LogTail(dropped=start - self._offset)
        tail.add(self._files.read_log(self._handle, 1, start))
        data = tail.as_ending(SERVER_DISK_FULL)
        self._left_out = tail.dropped
        return Output(self._handle, self.stored, data, ending=True)

    def _close(self, lost_bytes: int) -> None:
        self._is_closed, self.lost_bytes = True, max(0, lost_bytes)
