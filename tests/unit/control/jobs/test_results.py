"""When the server lets a job's tree go, and where that tree keeps the job."""

import pytest
from msgspec.structs import replace

from dibs.control.jobs import actions, results
from dibs.model.errors import Forbidden, WrongState
from dibs.model.people import Level, User
from dibs.model.snapshots import TreeSurvey
from tests.support.paper import Paper, node
from tests.support.rig import ALICE, BOB, Rig

SENT = {"digest": "0" * 64, "original": "/t", "copy": "/c", "left_out": ""}
SNAPSHOT = {"cwd": "/c", "snapshot_of": "/t", "snapshot_sent": SENT}
WRITTEN = TreeSurvey("/there", files=1, written=5, size=9)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def tree_of(rig, job_id):
    (tree,) = rig.state.trees.of(rig.job(job_id))
    return tree


def survey(rig, tree, found=WRITTEN):
    rig.do(lambda state: results.note_survey(state, tree, found))


def test_only_its_owners_fetch_of_its_last_attempt_lets_a_tree_go_and_only_a_day_later(rig):
    job = rig.submit(retries=1, **SNAPSHOT)
    first = tree_of(rig, job)
    with pytest.raises(WrongState, match="cancel it first"):
        rig.run(results.discard, [rig.job(job)])
    rig.wait(1)
    rig.end(job, exit_code=1)
    survey(rig, first, TreeSurvey("/there"))  # an answer that comes after the next start
    rig.end(job)
    rig.restart()
    last = tree_of(rig, job)
    assert (last.order.folder, last.survey) == (first.order.folder, None)
    survey(rig, last)

    rig.run(results.mark_fetched, last.order.folder, first.used_at)
    rig.run(results.mark_fetched, last.order.folder, last.used_at, caller=BOB)
    rig.wait(400 * 86400)
    assert not results.is_spent(rig.state, tree_of(rig, job))
    assert rig.run(actions.purge, [rig.job(job)]) == 0
    with pytest.raises(Forbidden):
        rig.run(results.discard, [rig.job(job)], caller=User(9, "eve", Level.LEAD))

    rig.run(results.mark_fetched, last.order.folder, last.used_at, caller=ALICE)
    assert not results.is_spent(rig.state, tree_of(rig, job))
    rig.wait(results.FETCHED_KEPT_SECONDS + 1)
    assert results.is_spent(rig.state, tree_of(rig, job))


def test_a_waiting_job_is_kept_to_its_tree_unless_that_is_empty_or_discarded(rig):
    job = rig.submit(retries=1, **SNAPSHOT)
    rig.run(actions.set_priority, rig.submit(), 50)
    rig.end(job, exit_code=1)
    tree, nodes = tree_of(rig, job), lambda: rig.state.trees.nodes_for(rig.job(job))
    assert (rig.statuses(job), nodes()) == (["pending"], {"box"})
    survey(rig, tree, TreeSurvey("/there"))
    assert nodes() == set()
    survey(rig, tree)
    assert nodes() == {"box"}
    rig.run(results.discard, [rig.job(job)])
    assert nodes() == set()
    rig.end(next(iter(rig.state.scheduler.running)))
    assert rig.backend.launches[job].tree.folder != tree.order.folder


def test_a_copy_on_the_submitters_disk_is_known_while_its_job_runs_and_holds_nothing_back(rig):
    job = rig.submit(**SNAPSHOT)
    folder, shared = tree_of(rig, job).order.folder, TreeSurvey("/c", is_shared=True)
    rig.do(lambda state: results.note_place(state, folder, shared))
    rig.end(job)
    assert (tree_of(rig, job).is_shared, results.unfetched_of(rig.state, rig.job(job))) == (
        True,
        [],
    )
    assert rig.run(actions.purge, [rig.job(job)]) == 1


def test_a_gang_keeps_the_nodes_of_its_empty_trees_and_a_smaller_job_goes_to_rank_0s(rig):
    rig.end(ended := rig.submit(**SNAPSHOT))
    survey(rig, first := tree_of(rig, ended))
    other, empty = replace(first.order, folder="other"), TreeSurvey("/there")
    second = replace(first, order=other, rank=2, worker_id="w", survey=empty)
    rig.do(lambda state: state.trees.put(second))
    trees, one = rig.state.trees, rig.job(ended)
    gang = replace(one, spec=replace(one.spec, replicas=4))
    assert not results.is_spent(rig.state, second)
    assert (len(trees.nodes_for(gang)), trees.most_per_node(gang)) == (2, 2)
    assert (trees.nodes_for(one), trees.most_per_node(one)) == ({"box"}, None)
    rig.do(lambda state: state.trees.put(first, discarded=True))
    assert results.is_spent(rig.state, second)


def test_a_gang_waits_for_each_node_with_its_files_though_one_has_room_for_all():
    paper = Paper(*(node(name, "A100", "A100") for name in "ab"))
    paper.run("other", gpus=2, request={"only": frozenset("a")})
    paper.add("gang", replicas=2, request={"only": frozenset("ab"), "most_per_node": 1})
    assert paper.decide() == ("", "")
    paper.end("other")
    assert paper.decide() == ("gang", "")
    assert sorted(slot.node for slot in paper.running["gang"]) == ["a", "b"]
