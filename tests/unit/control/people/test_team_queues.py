"""Which queue takes a team's jobs."""

import pytest

from dibs.control.people import users
from dibs.control.people.team_queues import queue_of_team, queue_of_user
from dibs.control.queues import apply
from dibs.manifests.queues import read_manifests
from dibs.model.people import Team
from dibs.model.queue import BUILT_IN, Queue
from tests.support.rig import Rig

VISION = Queue(name="vision")


@pytest.mark.parametrize(
    ("team", "queues", "expected"),
    [
        (Team("vision"), [VISION], "vision"),
        (Team("Vision"), [VISION], "vision"),
        (Team("vision"), [Queue(name="vision", teams=("vision", "nlp"))], "vision"),
        (Team("vision", "default"), [VISION], "default"),
        (Team("vision", "lab"), [VISION, Queue(name="lab")], "lab"),
        (Team("vision"), [Queue(name="speech")], "default"),
        (Team("vision"), [VISION, Queue(name="urgent", parent="vision")], "default"),
        (Team("vision"), [Queue(name="vision", teams=("nlp",))], "default"),
        (Team("a"), [Queue(name="lab", teams=("nlp",)), Queue(name="a", parent="lab")], "default"),
        (Team("root"), [], "default"),
    ],
)
def test_a_team_has_its_chosen_queue_or_else_a_namesake_that_can_hold_jobs(team, queues, expected):
    assert queue_of_team(BUILT_IN | {queue.name: queue for queue in queues}, team) == expected


def test_a_new_queue_says_whose_jobs_it_takes_and_whose_pass_it_by(tmp_path):
    rig = Rig(tmp_path)
    ada, bo = rig.add_user("ada", team="team-a"), rig.add_user("bo", team="team-b")
    text = (
        "kind: Queue\nmetadata: {name: team-a}\n---\n"
        "kind: Queue\nmetadata: {name: other, annotations: {dibs/teams: team-b}}"
    )
    assert rig.run(apply.apply, read_manifests(text, "f"), False).warnings == [
        "the jobs of team team-a now go to queue team-a, unless they name another",
        "queue other: the jobs of team team-b still go to default; `dibs team set team-b --queue` "
        "names a leaf for them",
    ]
    assert [queue_of_user(rig.state, user) for user in (ada, bo)] == ["team-a", "default"]
    assert [team.effective_queue for team in rig.run(users.list_teams)] == ["team-a", "default"]
