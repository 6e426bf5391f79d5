"""Rank, placement and reasons within one queue."""

import pytest
from msgspec.structs import replace

from dibs.model.queue import NODE_GROUP_LABEL, Affinity
from dibs.model.resources import AMD, Target
from dibs.scheduler.messages import SetSettings
from tests.support.paper import HOUR, Paper, box, node, queue


def order(paper, after):
    paper.decide(after)
    return " ".join(paper.scheduler.waiting)


def test_higher_priority_goes_first_and_then_submission_order():
    paper = Paper(box(3)).add("a", priority=10).add("b", priority=20).add("c", priority=10)
    assert paper.add("d", priority=20).add("e").decide() == ("a b d", "")


def test_a_job_that_waits_for_one_model_keeps_its_place_and_holds_up_no_other():
    paper = Paper(node("n", "H100", "A100"))
    paper.add("holder first", priority=50, request={"gpu_model": "h100"})
    assert paper.add("second", request={"gpu_model": "a100"}).decide() == ("holder second", "")
    assert paper.scheduler.position("first") == 1


def test_each_full_threshold_adds_ten_up_to_thirty():
    paper, ranks = Paper().add("old"), []
    for after in (HOUR - 1, 1, HOUR, HOUR, 99 * HOUR):
        paper.decide(after)
        ranks.append(paper.scheduler.rank("old"))
    assert ranks == [0, 10, 20, 30, 30]


def test_a_starved_job_passes_newer_ones_but_not_an_override_above_thirty():
    paper = Paper(box(1)).run("holder").add("starved", priority=5)
    paper.decide(50 * HOUR)
    paper.add("urgent", priority=30).add("override", priority=31)
    assert order(paper, 0) == "override starved urgent"
    assert paper.end("holder").decide() == ("override", "")


def test_a_held_job_keeps_its_boost_and_earns_no_more():
    paper = Paper(box()).add("held", waiting_since=None, waited=1.5 * HOUR)
    assert paper.decide(99 * HOUR) == ("", "")
    assert paper.scheduler.rank("held") == 10
    assert paper.why("held").remedy == "dibs release held"


def test_a_new_threshold_ranks_the_backlog_again():
    paper = Paper().add("old").add("new", priority=10, waiting_since=600)
    assert order(paper, 600) == "new old"
    paper.scheduler.apply(SetSettings(replace(paper.settings, starvation_threshold_minutes=5)))
    assert order(paper, 0) == "old new"


@pytest.mark.parametrize(("gpus", "granted"), [(2, "n1 n2"), (3, "n0 n1 n2"), (4, None)])
def test_one_model_is_preferred_and_vendors_are_never_mixed(gpus, granted):
    paper = Paper(node("n", "V100", "A100", "A100", "MI300X", gpu3={"vendor": AMD}))
    started, _ = paper.add("it", gpus=gpus).decide()
    assert (paper.gpus_of("it") if started else None) == granted


@pytest.mark.parametrize(
    ("settings", "holder", "waiter", "code", "numbers"),
    [
        ({"local_job_max_concurrent": 1}, {}, {}, "local_job_limit", {"limit": 1, "free": 3}),
        ({"local_job_max_concurrent": 1}, {"gpus": 3}, {"gpus": 2}, "gpus_busy", {"free": 1}),
        ({"local_gpu_max_concurrent": 2}, {}, {"gpus": 2}, "local_gpu_limit", {"used": 1}),
        ({"cpu_job_max_concurrent": 1}, {"gpus": 0}, {"gpus": 0}, "cpu_job_limit", {"limit": 1}),
        ({}, {}, {"request": {"devices": (0,)}}, "gpus_busy", {"free": 0, "total": 1}),
        ({}, {"cpus": 7.5}, {"cpus": 1}, "resources_busy", {"needed": 1, "free": 0.5, "total": 8}),
        ({}, {}, {"gpus": 2, "replicas": 2}, "gpus_busy", {"needed": 2, "free": 1}),
    ],
)
def test_a_waiting_job_has_a_typed_reason(settings, holder, waiter, code, numbers):
    paper = Paper(box(), **settings).run("holder", **holder).add("waiter", **waiter)
    assert paper.decide() == ("", "")
    reason = paper.why("waiter")
    assert (reason.code, reason.blockers) == (code, ("holder",))
    assert numbers.items() <= reason.numbers.items()


def test_jobs_without_requests_are_capped_at_the_core_count_and_others_are_not():
    paper = Paper(box(1, cpus=2), cpu_job_max_concurrent=-1).add("a b c", gpus=0)
    assert paper.add("cpus", gpus=0, cpus=0.1).add("gpu").decide() == ("a b cpus gpu", "")


def test_a_broken_or_borrowed_gpu_is_skipped_and_named():
    paper = Paper(box(3, gpu0={"fault": "GPU is lost"}, gpu1={"outsider": "process 7"}))
    paper.add("two", gpus=2, priority=9).add("one").decide()
    assert (paper.gpus_of("one"), paper.why("two").code) == ("n2", "gpus_unavailable")
    assert "GPU 0: GPU is lost; GPU 1: in use by process 7" in paper.why("two").message


def test_a_job_for_a_worker_waits_for_one():
    paper = Paper(box()).add("remote", request={"target": Target.WORKER})
    assert (paper.decide(), paper.why("remote").code) == (("", ""), "no_worker")


def test_affinity_is_inherited_and_preference_comes_before_a_tight_fit():
    groups = {"a": 1, "b": 2, "c": 2, "d": 1, "e": 1}
    nodes = [node(g, *["A100"] * n, labels={NODE_GROUP_LABEL: g}) for g, n in groups.items()]
    rules = Affinity(required=tuple("abcd"), preferred=("c",), forbidden=("d",), avoided=("a",))
    paper = Paper(*nodes, queue("parent", affinity=rules), queue("leaf", parent="parent"))
    paper.add("1 2 3 4 5 6", "leaf").decide()
    assert [paper.gpus_of(name)[0] for name in paper.running] == list("ccbba")
    paper.set_queues(queue("leaf", affinity=Affinity(required=("nowhere",))))
    assert paper.why("6").code == "affinity"
