"""The end of some output that has no room on disk, and the line that stands for its middle."""

TAIL_BYTES = 128 * 1024
_LONGEST_LINE = 4096


class LogTail:
    def __init__(self, dropped: int = 0) -> None:
        self._kept = bytearray()
        self.dropped = dropped  # bytes that came before those that are kept

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, output: bytes | bytearray | memoryview) -> None:
        self._kept += output[-TAIL_BYTES:]
        self.dropped += max(0, len(output) - TAIL_BYTES)
        self._drop(max(0, len(self._kept) - TAIL_BYTES))

    def as_ending(self, cause: str = "the disk was nearly full") -> bytes:
        """What to append to the log: a line about what is missing, and then whole lines."""
        if not self.dropped:
            return bytes(self._kept)
        self._drop(self._kept.find(b"\n", 0, _LONGEST_LINE) + 1)
        note = f"\ndibs: {self.dropped:,} bytes of output are missing here, since {cause}\n"
        return note.encode() + self._kept

    def _drop(self, count: int) -> None:
        del self._kept[:count]
        self.dropped += count
