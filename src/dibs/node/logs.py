"""The files that a job leaves on this machine: a log and a config snapshot for each attempt."""

import os
import shutil
from contextlib import suppress

CHUNK_BYTES = 256 * 1024

# A progress bar can make one line of gigabytes, so a tail looks back only so far.
_TAIL_REACH_BYTES = 16 * 2**20
_TAIL_REACH_PER_LINE = 4096


class JobFiles:
    def __init__(self, logs: str, snapshots: str, shared_snapshots: str) -> None:
        self._logs, self._snapshots, self._shared_snapshots = logs, snapshots, shared_snapshots

    def log_path(self, job_id: str, attempt: int) -> str:
        return os.path.join(self._logs, f"{job_id}.{attempt}.log")

    def snapshot_folder(self, job_id: str, attempt: int, for_other_account: bool) -> str:
        parent = self._shared_snapshots if for_other_account else self._snapshots
        return os.path.join(parent, f"{job_id}.{attempt}")

    def log_size(self, job_id: str, attempt: int) -> int:
        try:
            return os.path.getsize(self.log_path(job_id, attempt))
        except FileNotFoundError:
            return 0

    def read_log(self, job_id: str, attempt: int, offset: int, size: int = CHUNK_BYTES) -> bytes:
        try:
            with open(self.log_path(job_id, attempt), "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            return b""

    def tail_offset(self, job_id: str, attempt: int, lines: int) -> int:
        """Where the last `lines` lines begin."""
        size = self.log_size(job_id, attempt)
        if lines == 0:
            return size
        floor = max(0, size - _TAIL_REACH_BYTES - lines * _TAIL_REACH_PER_LINE)
        end = size - 1  # the last byte ends the last line, newline or not
        while end > floor:
            start = max(floor, end - CHUNK_BYTES)
            block = self.read_log(job_id, attempt, start, end - start)
            if (newlines := block.count(b"\n")) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            lines, end = lines - newlines, start
        return floor

    def erase(self, job_id: str, attempts: int) -> None:
        for attempt in range(1, attempts + 1):
            with suppress(OSError):
                os.unlink(self.log_path(job_id, attempt))
            for shared in (False, True) if self._owns_shared_snapshots() else (False,):
                shutil.rmtree(self.snapshot_folder(job_id, attempt, shared), ignore_errors=True)

    def _owns_shared_snapshots(self) -> bool:
        with suppress(OSError):
            return os.lstat(self._shared_snapshots).st_uid == os.geteuid()
        return False
