"""Which choices the dashboard's forms offer, and which actions on queues, users and settings.

Each is offered only if it would not be refused outright, and is tried by the check that would.
"""

from collections.abc import Callable

from dibs.control.people import trust_checks
from dibs.control.queues import apply
from dibs.control.services.dashboard.cluster import leaf_queues
from dibs.control.state.view import StateView
from dibs.model.errors import DibsError
from dibs.model.people import Level, User
from dibs.model.queue import QueueState, lineage
from dibs.model.resources import Target
from dibs.model.settings import Settings


def may_change_queues(state: StateView, caller: User) -> bool:
    return caller.level is Level.ADMIN and state.queue_sync.source is None


def actions_on_queue(state: StateView, caller: User, name: str) -> list[str]:
    if not may_change_queues(state, caller):
        return []
    queue, closed = state.queues[name], apply.closed_by(state.queues, name)
    offered = {
        # Only once it is closed, so that no job can arrive while someone confirms.
        "delete": closed and passes(lambda: apply.check_delete(state, name)),
        "close": queue.parent and not closed,
        "open": queue.state is not QueueState.OPEN
        and not apply.closed_by(state.queues, queue.parent),
        "edit": True,
    }
    return [action for action, applies in offered.items() if applies]


def open_queues(state: StateView, caller: User) -> list[str]:
    """Returns the names of the queues that would take a job of the caller's."""

    def admits(name: str) -> bool:
        reserved = (queue.teams for queue in lineage(state.queues, name) if queue.teams)
        is_welcome = caller.level is Level.ADMIN or all(caller.team in each for each in reserved)
        return is_welcome and not apply.closed_by(state.queues, name)

    return list(filter(admits, leaf_queues(state, caller)))


def targets(state: StateView, _: User) -> list[Target]:
    """Returns where this server can send a job. A worker may yet join, so that is always one."""
    backends = state.backends
    present = {
        Target.AUTO: True,
        Target.LOCAL: backends.local_jobs,
        Target.WORKER: True,
        Target.KUBERNETES: backends.cluster is not None,
        Target.CLOUD: backends.cloud is not None,
    }
    return [target for target, is_there in present.items() if is_there]


def settings_to_change(state: StateView, caller: User) -> dict[str, bool]:
    """Returns the settings that the caller may change, each with whether it can be reset."""

    def is_allowed(name: str) -> bool:
        return passes(lambda: trust_checks.check_settings(state, caller, {name: None}))

    if caller.level is not Level.ADMIN:
        return {}
    names = filter(is_allowed, Settings.__struct_fields__)
    return {name: name in state.stored_settings for name in names}


def out_of_reach(state: StateView, caller: User) -> list[str]:
    """Returns the users for whom an admin may make no token, since a node trusts only those."""

    def is_refused(user: User) -> bool:
        return not passes(lambda: trust_checks.refuse_acting_as(state, caller, user, "act"))

    nodes = state.scheduler.nodes.values()
    if caller.level is not Level.ADMIN or all(node.trusted is None for node in nodes):
        return []
    return [user.name for user in state.directory.everyone() if is_refused(user)]


def passes(check: Callable[[], object]) -> bool:
    """Whether a check raises no refusal."""
    try:
        check()
    except DibsError:
        return False
    return True
