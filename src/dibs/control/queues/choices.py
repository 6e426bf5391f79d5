"""The queues that can hold jobs, each with the limits and the nodes that a job there gets."""

from msgspec import Struct

from dibs.control.people.team_queues import queue_of_user
from dibs.control.state.view import StateView
from dibs.model.people import User
from dibs.model.queue import NODE_GROUP_LABEL, Affinity, Queue, QueueState, lineage
from dibs.model.settings import Settings


class QueueChoice(Struct, kw_only=True):
    """A leaf queue, with what it inherits from its ancestors and from the settings."""

    name: str
    default: bool  # the caller's jobs go here if they name no queue
    open: bool
    priority: int
    teams: tuple[str, ...]  # if any, the only ones that may use it
    default_time_limit: float | None
    max_time_limit: float | None
    nodes: list[str]


def queue_choices(state: StateView, caller: User) -> list[QueueChoice]:
    parents, own = {queue.parent for queue in state.queues.values()}, queue_of_user(state, caller)
    unjoined = {each.name: each.labels for each in state.workers.values() if not each.removed}
    labels = unjoined | {name: node.labels for name, node in state.scheduler.nodes.items()}
    choices = []
    for name in sorted(state.queues.keys() - parents):
        line = list(lineage(state.queues, name))
        sources: list[Queue | Settings] = [*line, state.settings]
        affinity = next((queue.affinity for queue in line if queue.affinity), Affinity())
        choice = QueueChoice(
            name=name,
            default=name == own,
            open=all(queue.state is QueueState.OPEN for queue in line),
            priority=line[0].priority,
            teams=next((queue.teams for queue in line if queue.teams), ()),
            default_time_limit=next(filter(None, (s.default_time_limit for s in sources)), None),
            max_time_limit=next(filter(None, (s.max_time_limit for s in sources)), None),
            nodes=[node for node in labels if affinity.allows(labels[node].get(NODE_GROUP_LABEL))],
        )
        choices.append(choice)
    return choices
