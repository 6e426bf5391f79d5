"""What the control loop needs of a place that runs attempts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dibs.model.launch import AttemptRef, CloudLaunch, Launch
from dibs.model.node import GpuUse, Node


class Files(Protocol):
    """A job's logs and snapshots. These calls may block, and any thread may make them."""

    def log_path(self, job_id: str, attempt: int) -> str: ...

    def snapshot_folder(self, job_id: str, attempt: int, for_other_account: bool) -> str: ...

    def log_size(self, job_id: str, attempt: int) -> int: ...

    def read_log(self, job_id: str, attempt: int, offset: int) -> bytes: ...

    def tail_offset(self, job_id: str, attempt: int, lines: int) -> int: ...


class Backend(Protocol):
    """No call blocks or raises. What comes of one arrives later, as a `Report`.

    Every attempt that is started or adopted is reported ended, and again after each restart
    until it is released.
    """

    @property
    def node(self) -> Node: ...

    @property
    def gpu_use(self) -> Mapping[str, GpuUse]: ...

    @property
    def files(self) -> Files: ...

    def new_handle(self) -> str: ...

    def start(self, launch: Launch) -> None: ...

    def stop(self, ref: AttemptRef) -> None: ...

    def adopt(self, running: Sequence[tuple[AttemptRef, tuple[str, ...]]]) -> None:
        """Takes up all the attempts, with their GPUs' UUIDs, that an earlier server left."""

    def release(self, ref: AttemptRef) -> None: ...

    def erase(self, jobs: Sequence[tuple[str, int]]) -> None:
        """Removes the files of deleted jobs, given each one's id and number of attempts."""


class Provider(Protocol):
    """A cloud. As with a `Backend`, only `hear` waits or raises."""

    def start(self, launch: CloudLaunch) -> None:
        """Also takes up an attempt that an earlier server left."""

    def stop(self, ref: AttemptRef) -> None: ...

    def confirm(self, ref: AttemptRef) -> None:
        """Its last `Progressed` is committed."""

    def look_for_stray(self, handle: str, asked_at: float) -> None: ...

    async def hear(self, headers: Mapping[str, str], body: bytes) -> None:
        """A webhook. Raises Unauthenticated unless the provider signed it."""


_IN_CLOUD = "cloud-"


class Backends(NamedTuple):
    """An attempt's handle says which of them has it."""

    local: Backend
    cloud: Provider | None = None

    def new_handle(self, in_cloud: bool) -> str:
        return _IN_CLOUD * in_cloud + self.local.new_handle()

    def stop(self, ref: AttemptRef) -> None:
        if holder := (self.cloud if ref.handle.startswith(_IN_CLOUD) else self.local):
            holder.stop(ref)

    def release(self, ref: AttemptRef) -> None:
        if not ref.handle.startswith(_IN_CLOUD):
            self.local.release(ref)
