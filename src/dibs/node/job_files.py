"""The files that a job leaves on this machine: each attempt's log, config snapshot and outputs."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile

from dibs.model.backend_messages import AttemptRef
from dibs.node.keeper.logs.disk_room import require_room, room_for_log
from dibs.node.keeper.logs.log import open_log
from dibs.node.log_tails import start_of_last

CHUNK_BYTES = 256 * 1024

# A progress bar can make one line of gigabytes, so a tail looks back only so far.
TAIL_REACH_BYTES = 16 * 2**20
_TAIL_REACH_PER_LINE = 4096


def content_folder_in(logs: str, installation: str) -> str:
    """Returns the store of snapshots. It is among the logs, which a server's standbys share."""
    return os.path.join(logs, "content", installation)


class JobFiles:
    def __init__(
        self, logs: str, snapshots: str, shared_snapshots: str, installation: str = ""
    ) -> None:
        self._logs, self._snapshots, self._shared_snapshots = logs, snapshots, shared_snapshots
        self.log_folder = logs
        self.content_folder = content_folder_in(logs, installation)

    def trees_folder(self, for_other_account: bool) -> str:
        """Returns the folder of the trees that jobs with a snapshot run in."""
        parent = self._shared_snapshots if for_other_account else self._snapshots
        return os.path.join(parent, "trees")

    def has_tree(self, folder: str, for_other_account: bool) -> bool:
        return os.path.isdir(os.path.join(self.trees_folder(for_other_account), folder))

    def has_content(self) -> bool:
        return os.path.isdir(self.content_folder)

    def log_path(self, job_id: str, attempt: int, rank: int = 0) -> str:
        name = f"{job_id}.{attempt}.ranks/{rank}.log" if rank else f"{job_id}.{attempt}.log"
        return f"{self._logs}/{name}"

    def outputs_folder(self, job_id: str, attempt: int) -> str:
        """Returns the folder for the files that a cloud attempt returned."""
        return os.path.join(self._logs, f"{job_id}.{attempt}.outputs")

    def snapshot_folder(
        self, job_id: str, attempt: int, for_other_account: bool, nth: int = 0
    ) -> str:
        """Returns the folder for the config files of an attempt's `nth` replica on this machine."""
        parent = self._shared_snapshots if for_other_account else self._snapshots
        return os.path.join(parent, f"{job_id}.{attempt}" + (f".{nth}" if nth else ""))

    def has_room_for_a_log(self) -> bool:
        with suppress(OSError):  # a folder that has gone is made again when it is needed
            return room_for_log(self._logs, 0) > 0
        return True

    def log_size(self, job_id: str, attempt: int, rank: int = 0) -> int:
        try:
            return os.path.getsize(self.log_path(job_id, attempt, rank))
        except FileNotFoundError:
            return 0

    def read_log(
        self, job_id: str, attempt: int, offset: int, rank: int = 0, size: int = CHUNK_BYTES
    ) -> bytes:
        try:
            with open(self.log_path(job_id, attempt, rank), "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            return b""

    def write_log(self, ref: AttemptRef, offset: int, data: bytes, ending: bool = False) -> int:
        """Appends output from another machine, and returns the log's size.

        Data that would leave a gap, or that the log already has, is skipped. Only a log's `ending`
        may take the room that logs leave free.
        """
        path = self.log_path(ref.job_id, ref.number, ref.rank)
        fd = open_log(path)
        try:
            size = os.fstat(fd).st_size
            if offset > size or not (news := data[size - offset :]):
                return size
            if not ending:
                require_room(fd, size, len(news))
            return size + os.write(fd, news)
        finally:
            os.close(fd)

    def set_aside_log(self, ref: AttemptRef) -> None:
        """Renames an old log before a launch, since a restored database gives out ids again."""
        path = self.log_path(ref.job_id, ref.number, ref.rank)
        with suppress(OSError):
            if os.access(path, os.F_OK) and os.path.getsize(path):
                os.replace(path, f"{path}.old")

    def tail_offset(self, job_id: str, attempt: int, lines: int, rank: int = 0) -> int:
        """Returns the offset at which a log's last `lines` lines begin."""
        reach = TAIL_REACH_BYTES + lines * _TAIL_REACH_PER_LINE
        size = self.log_size(job_id, attempt, rank)
        return start_of_last(self.log_reader(job_id, attempt, rank), size, lines, reach)

    def log_reader(self, job_id: str, attempt: int, rank: int) -> Callable[[int, int], bytes]:
        """Returns a function that reads from a log, given an offset and a size."""
        return lambda offset, size: self.read_log(job_id, attempt, offset, rank, size)

    def note_gpu_use(self, job_id: str, attempt: int, line: bytes) -> None:
        with open(self._gpu_use_path(job_id, attempt), "ab") as file:
            file.write(line)

    def read_gpu_use(self, job_id: str, attempt: int) -> bytes:
        with suppress(FileNotFoundError), open(self._gpu_use_path(job_id, attempt), "rb") as file:
            return file.read()
        return b""

    def erase(self, job_id: str, attempts: int) -> None:
        """Removes a job's files, and those of any attempt past `attempts` that never began."""
        for attempt in count(1):
            paths = self._paths_of(job_id, attempt)
            if attempt > attempts and not paths:
                return
            for path in paths:
                if os.path.isdir(path):
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    with suppress(OSError):
                        os.unlink(path)

    def _paths_of(self, job_id: str, attempt: int) -> list[str]:
        """The attempt's files and folders that exist."""
        log = self.log_path(job_id, attempt)
        paths = [log, f"{log}.old", f"{log}.mark", self._gpu_use_path(job_id, attempt)]
        paths += [os.path.dirname(self.log_path(job_id, attempt, 1))]
        paths += [self.outputs_folder(job_id, attempt)]
        for shared in (False, True):
            if not shared or self._owns_shared_snapshots():
                folders = (self.snapshot_folder(job_id, attempt, shared, nth) for nth in count())
                paths += takewhile(os.path.lexists, folders)
        return [path for path in paths if os.path.lexists(path)]

    def _gpu_use_path(self, job_id: str, attempt: int) -> str:
        return os.path.join(self._logs, f"{job_id}.{attempt}.gpus")

    def _owns_shared_snapshots(self) -> bool:
        with suppress(OSError):
            return os.lstat(self._shared_snapshots).st_uid == os.geteuid()
        return False
