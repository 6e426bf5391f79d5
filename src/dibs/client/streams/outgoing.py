"""The input on its way to a job or a command, kept until the other end is known to have it."""

import threading
from contextlib import suppress

from dibs.client.streams.stream import ClientStream
from dibs.model.errors import DibsError
from dibs.model.frames import Channel

PIECE_BYTES = 128 * 1024
_WINDOW_BYTES = 2 * 2**20


class OutgoingInput:
    """Any thread may add to it. A thread of its own sends it, so that nobody waits for the job."""

    def __init__(self, size: tuple[int, int] | None = None) -> None:
        self.size = size  # of the terminal, if the input is one
        self._changed = threading.Condition()
        self._kept = bytearray()
        self._start = self.sent = 0  # the offsets of the first byte kept, and of the next to send
        self._has_ended = self._is_dropped = self.end_was_sent = False
        self._stream: ClientStream | None = None
        self._is_sending = self.has_begun = False

    @property
    def is_whole(self) -> bool:
        """Whether all of it is still kept, and so can be sent again from its start."""
        return self._start == 0

    def add(self, data: bytes, wait: bool = True) -> None:
        """Adds input. With `wait`, it first waits until little enough is on its way."""
        with self._changed:
            while wait and len(self._kept) >= _WINDOW_BYTES:
                self._changed.wait()
            self._kept += data
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def resize(self, size: tuple[int, int]) -> None:
        with self._changed:
            self.size = size
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Waits until all input so far has been sent, but no longer than that."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._stream and (self._is_sending or self._has_news(self.size))),
                seconds,
            )

    def drop(self) -> None:
        """Sends nothing more, not even an end of file that comes later."""
        with self._changed:
            self._is_dropped = True
            self._changed.notify_all()

    def acknowledge(self, offset: int) -> None:
        """Forgets the input before that offset, which has reached the job."""
        with self._changed:
            del self._kept[: max(0, offset - self._start)]
            self._start = max(offset, self._start)
            self._changed.notify_all()

    def send_on(self, stream: ClientStream, offset: int | None) -> None:
        """Begins to send from `offset`. Given None, it expects no acknowledgements."""
        self.acknowledge(offset or 0)
        with self._changed:
            self._stream, self.sent, self.end_was_sent = stream, self._start, False
            self.has_begun = True
        threading.Thread(target=self._send, args=(stream, offset is None), daemon=True).start()

    def stop_sending(self) -> None:
        with self._changed:
            self._stream = None
            self._changed.notify_all()

    def _send(self, stream: ClientStream, forgets: bool) -> None:
        told_size = None
        with suppress(DibsError):  # whoever receives from the stream meets it too
            while True:
                with self._changed:
                    self._is_sending = False
                    self._changed.notify_all()
                    while self._stream is stream and not self._has_news(told_size):
                        self._changed.wait()
                    if self._stream is not stream:
                        return
                    at, size = self.sent - self._start, self.size
                    piece = bytes(self._kept[at : at + PIECE_BYTES])
                    self.sent += len(piece)
                    self._is_sending = True
                    is_last = self.end_was_sent = self._has_ended and not piece
                    if forgets and len(self._kept) >= _WINDOW_BYTES:
                        self.acknowledge(self.sent)
                if size != told_size:
                    stream.send_json(told_size := size, Channel.RESIZE)
                if piece:
                    stream.send(Channel.INPUT, piece)
                if is_last:
                    stream.send(Channel.EOF)
                    return

    def _has_news(self, told_size: tuple[int, int] | None) -> bool:
        has_more = self.sent < self._start + len(self._kept)
        return not self._is_dropped and (has_more or self._has_ended or self.size != told_size)
