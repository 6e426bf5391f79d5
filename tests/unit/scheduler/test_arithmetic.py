import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.settings import QuotaMode
from dibs.scheduler.quota import shares
from dibs.scheduler.quota.shares import WeightedShare, divide
from tests.support.paper import A100, GPU, V100, Paper, box, node, queue


def wanting(paper, **gpus):
    for name, count in gpus.items():
        paper.add(" ".join(f"{name}{n}" for n in range(count)), name)
    return paper


def test_a_ceiling_leaves_out_what_siblings_are_guaranteed():
    paper = Paper(
        box(10),
        queue("a", guarantee=3),
        queue("p", capability=6, guarantee=4),
        queue("x", parent="p", guarantee=4),
        queue("y", parent="p"),
    )
    assert paper.numbers("ceiling") == {"root": 10, "default": 3, "a": 6, "p": 6, "x": 6, "y": 2}


@pytest.mark.parametrize(
    ("mode", "deserved"),
    [
        ("capacity", {"stated": 3, "heavy": 0, "light": 1, "modest": 0, "default": 0}),
        ("proportion", {"stated": 2.2, "heavy": 6.6, "light": 2.2, "modest": 1, "default": 0}),
        ("auto", {"stated": 3, "heavy": 6, "light": 2, "modest": 1, "default": 0}),
    ],
)
def test_each_mode_works_out_what_is_deserved(mode, deserved):
    queues = [queue("stated", deserved=3), queue("heavy", weight=3), queue("light", guarantee=1)]
    paper = Paper(box(12), *queues, queue("modest", weight=9), quota_mode=QuotaMode(mode))
    wanting(paper, stated=12, heavy=12, light=12, modest=1)
    assert paper.numbers("deserved") == deserved | {"root": 12}


def test_with_no_manifests_all_is_defaults():
    assert Paper(box()).numbers("deserved") == {"root": 4, "default": 4}


def test_a_part_by_weight_follows_demand():
    paper = wanting(Paper(box(), queue("a"), queue("b")), a=4, b=4)
    assert paper.numbers("deserved")["a"] == 2
    assert paper.end("b0 b1 b2").numbers("deserved")["a"] == 3


def test_a_parent_that_states_nothing_still_gets_what_its_children_deserve():
    paper = Paper(box(), queue("p"), queue("x", parent="p", deserved=3), queue("other", weight=99))
    wanting(paper, other=4).decide()
    assert paper.add("claim", "x", gpus=3).decide() == ("", "other1 other2 other3")


def test_a_gpu_is_charged_under_every_name_and_models_are_never_divided_by_weight():
    machine = node("n", "NVIDIA A100-SXM4-80GB", "NVIDIA A10", "Tesla V100")
    paper = Paper(machine, queue("a", capability={"nvidia.com/a100-80gb": 1})).run("1 2", "a")
    numbers = paper.scheduler.queue_numbers()["a"]
    used = {name.removeprefix("nvidia.com/"): a for name, a in numbers.allocated.items() if a}
    assert used == {"gpu": 2000, "a100": 1000, "a100-80gb": 1000, "a10": 1000}
    assert (numbers.deserved[A100], numbers.deserved[GPU], numbers.share) == (0, 2000, 1)


def test_a_job_prefers_a_model_that_it_need_not_borrow():
    paper = Paper(node("n", "A100", "V100"), queue("a", deserved={V100: 1})).run("it", "a")
    assert paper.gpus_of("it") == "n1"


def test_a_capability_is_explained_with_its_numbers_and_a_way_round():
    paper = Paper(node("n", *["A100"] * 6, "V100", "V100"), queue("vision", capability={A100: 4}))
    paper.add("7c21 90be a3f9", "vision", gpus=2, request={"gpu_model": "a100"}).decide()
    reason = paper.why("a3f9")
    assert (
        "vision uses 4 of its capability of 4 nvidia.com/a100 (jobs 7c21, 90be)" in reason.message
    )
    assert (reason.code, reason.remedy) == ("capability", "--gpus v100:2 is free now")


def test_an_idle_guarantee_is_named_as_the_reason():
    paper = Paper(box(), queue("kept", guarantee=2)).add("1 2 3")
    assert paper.decide() == ("1 2", "")
    assert paper.why("3").code == "guarantee"
    assert "the guarantee of queue kept keeps 2 of 4 free" in paper.why("3").message


def test_a_job_that_may_not_be_preempted_may_not_borrow():
    paper = Paper(box(), queue("a", deserved=1)).add("1 2", "a", preemptible=False)
    assert paper.add("3", preemptible=False).decide() == ("1 3", "")
    assert paper.why("2").code == "no_preempt"


claimants = st.tuples(
    st.integers(1, 2**31 - 1) | st.integers(1, 4), st.integers(0, 9000), st.integers(0, 9000)
)


@given(
    st.integers(0, 30_000), st.lists(claimants.map(lambda c: WeightedShare(c[0], *sorted(c[1:]))))
)
def test_division_by_weight_is_complete_bounded_and_envy_free(total, claimants):
    parts = divide(total, claimants)
    target = min(max(total, sum(c.least for c in claimants)), sum(c.most for c in claimants))
    assert target - len(parts) <= sum(parts) <= target
    for one, part in zip(claimants, parts, strict=True):
        assert one.least <= part <= one.most
        for other, theirs in zip(claimants, parts, strict=True):
            if part < one.most and theirs > other.least:
                assert (part + 1) * other.weight >= theirs * one.weight


def test_what_a_child_is_not_allowed_to_use_is_divided_again_above_it():
    queues = queue("p"), queue("x", parent="p", capability=1), queue("y")
    paper = wanting(Paper(box(8), *queues, quota_mode=QuotaMode.PROPORTION), x=8, y=8)
    assert [paper.numbers("deserved")[name] for name in "pxy"] == [1, 1, 7]


def test_leaves_at_different_depths_with_equal_shares_go_by_age():
    paper = Paper(box(1), queue("p"), queue("x", parent="p"), queue("y"))
    assert paper.add("older", "x").add("newer", "y").decide() == ("older", "")


def test_a_job_that_may_not_be_preempted_is_held_only_by_what_queues_state():
    paper = Paper(box(), queue("a", deserved={GPU: 2, "cpu": 2}), queue("b", deserved=2))
    paper.add("past", "a", cpus=3, preemptible=False).add("rival", gpus=0, cpus=99)
    assert paper.add("unstated", "b", gpus=0, cpus=6, preemptible=False).decide() == (
        "unstated",
        "",
    )
    assert "it needs 3 cpu" in paper.why("past").message


def test_when_each_model_is_guaranteed_away_the_idle_guarantee_is_named():
    paper = Paper(
        node("n", "A100", "V100"), queue("g", guarantee={V100: 1}), queue("h", guarantee={A100: 1})
    )
    paper.run("own", "h").add("it").decide()
    assert "the guarantee of queue g keeps 1 of 1 free" in paper.why("it").message


def test_queues_that_have_gone_idle_take_no_part_in_a_division(monkeypatch):
    paper = Paper(box(4), *(queue(f"q{n}") for n in range(200)))
    for n in range(200):
        paper.run(f"job{n}", f"q{n}").end(f"job{n}")
    paper.decide()
    sizes = []
    monkeypatch.setattr(
        shares, "divide", lambda total, parts: sizes.append(len(parts)) or divide(total, parts)
    )
    wanting(paper, q1=4, q2=4).decide()
    deserved = {name: gpus for name, gpus in paper.numbers("deserved").items() if gpus}
    assert deserved == {"root": 4, "q1": 2, "q2": 2}
    assert max(sizes) == 2
