"""Snapshots of a working tree, and the trees that jobs run in."""

from msgspec import Struct


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """A job's snapshot, which the server stores by content."""

    digest: str
    # An empty folder that its submitter made. A node that finds it shares their disk, and makes
    # the tree there. Paths in the job's command and variables are written as if all nodes did.
    copy: str
    original: str  # the top of the tree that it was taken of
    line: str | None = None  # the first job of the retries that this is one of
    follows: str | None = None  # the `line` of the earlier step whose files it starts with


class TreeOrder(Struct, frozen=True, kw_only=True):
    """Names one tree to the node that has it, or is to make it."""

    folder: str  # its name among the node's trees
    copy: str
    user_id: int
    account: str | None  # as in a launch
    digest: str = ""
    earlier: str | None = None  # the folder of a tree whose results it starts with
    resumes: bool = False  # the tree, or else the earlier one, is known to have held results
    awaits_delivery: bool = False  # the server is about to send what the node lacks of it
    # The variables that come from the submitter's machine, and go only where its disk is.
    personal: tuple[str, ...] = ()


class TreeSurvey(Struct, frozen=True):
    """What a node finds in a tree."""

    path: str | None = None  # None if there is no tree
    is_shared: bool = False  # it is on the submitter's disk, and not the node's to remove
    files: int = 0  # that were written
    unfetchable: int = 0  # of those, such as a repository's own folder
    written: int = 0  # bytes
    size: int = 0  # bytes, with the snapshot's own


class HeldTree(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the server knows of a tree on a node."""

    order: TreeOrder
    line: str
    job_id: str  # that ran there last
    worker_id: str | None  # None for the server's machine
    machine: str  # the worker's instance, or the server's host name
    node: str  # its name at the time
    rank: int
    used_at: float  # when that job's attempt began
    path: str | None = None  # once its node has said
    # None until it is looked at after that attempt, or is found to be on the submitter's disk.
    survey: TreeSurvey | None = None
    fetched_at: float | None = None
    discarded: bool = False

    @property
    def is_shared(self) -> bool:
        return bool(self.survey and self.survey.is_shared)

    @property
    def may_have_results(self) -> bool:
        return not self.discarded and (self.survey is None or self.survey.files > 0)

    @property
    def is_unfetched(self) -> bool:
        return self.may_have_results and self.fetched_at is None
