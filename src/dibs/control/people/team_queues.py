"""Says which queue takes a team's jobs that name none."""

from dibs.control.state.view import StateView
from dibs.model.people import Team, User
from dibs.model.queue import DEFAULT_QUEUE, Tree, lineage


def queue_of_team(tree: Tree, team: Team) -> str:
    """Returns the queue that was set for the team, or else its namesake, or else `default`.

    A namesake counts only if it could hold the team's jobs: a leaf that is not kept for others.
    """
    if team.queue:
        return team.queue
    name = team.name if team.name in tree else team.name.lower()
    if name not in tree or any(queue.parent == name for queue in tree.values()):
        return DEFAULT_QUEUE
    is_for_others = any(each.teams and team.name not in each.teams for each in lineage(tree, name))
    return DEFAULT_QUEUE if is_for_others else name


def queue_of_user(state: StateView, user: User) -> str:
    team = state.directory.teams.get(user.team or "")
    return queue_of_team(state.queues, team) if team else DEFAULT_QUEUE
