"""What the control loop and a back end say to each other."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.node import Device, Node


class AttemptRef(Struct, frozen=True):
    job_id: str
    number: int
    handle: str


class Launch(Struct, frozen=True, kw_only=True):
    """An order to start an attempt."""

    ref: AttemptRef
    command: tuple[str, ...]
    cwd: str
    env: dict[str, str]
    umask: int
    devices: tuple[Device, ...]
    files: dict[str, str]  # to write before the command starts, by absolute path
    time_limit: float | None
    grace: float
    stop_signal: str


class Ending(StrEnum):
    EXITED = "exited"
    LAUNCH_FAILED = "launch_failed"
    LOST = "lost"
    # Its command did not run and now never will, through no fault of the job.
    UNSTARTED = "unstarted"


class AttemptEnded(Struct, frozen=True, kw_only=True):
    """All of an attempt's processes are gone."""

    ref: AttemptRef
    ending: Ending
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    ended_by_itself: bool = False  # before any stop reached it
    detail: str | None = None
    started_at: float | None = None
    ended_at: float | None = None


class NodeChanged(Struct, frozen=True):
    node: Node


class FilesErased(Struct, frozen=True):
    job_ids: tuple[str, ...]


Report = AttemptEnded | NodeChanged | FilesErased
