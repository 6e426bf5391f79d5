"""How replies show a tree that a job with a snapshot has on a node."""

from typing import Literal

from msgspec import Struct

from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.people import User
from dibs.model.snapshots import HeldTree

TreeState = Literal["in_use", "unknown", "unfetched", "fetched", "unchanged", "discarded"]


class TreeView(Struct, kw_only=True):
    """A tree on a node's own disk. What is measured is null until its attempt has ended."""

    job_id: str
    user: str
    node: str
    is_away: bool  # its node cannot be reached
    state: TreeState
    path: str | None
    written_files: int | None
    written_bytes: int | None
    bytes: int | None  # with the snapshot's own


def tree_view(state: StateView, _: User, tree: HeldTree) -> TreeView:
    survey = tree.survey
    return TreeView(
        job_id=tree.job_id,
        user=state.directory.user(tree.order.user_id).name,
        node=state.trees.node_of(tree) or tree.node,
        is_away=state.trees.route_to(tree) is None,
        state=_state_of(state, tree),
        path=tree.path,
        written_files=survey.files if survey else None,
        written_bytes=survey.written if survey else None,
        bytes=survey.size if survey else None,
    )


def tree_views(state: StateView, caller: User, job: JobRecord) -> list[TreeView]:
    return [tree_view(state, caller, tree) for tree in state.trees.of(job) if not tree.is_shared]


def directory_of(state: StateView, _: User, job: JobRecord) -> str:
    """Returns the directory to show. A snapshot's copy stays empty unless its disk is shared."""
    spec = job.spec
    if spec.snapshot is None or any(tree.is_shared for tree in state.trees.of(job)):
        return spec.cwd
    return spec.snapshot_of or spec.cwd


def _state_of(state: StateView, tree: HeldTree) -> TreeState:
    if tree.discarded:
        return "discarded"
    if state.trees.is_running(tree):
        return "in_use"
    if tree.fetched_at:
        return "fetched"
    if tree.survey is None:
        return "unknown"
    return "unfetched" if tree.survey.files else "unchanged"
