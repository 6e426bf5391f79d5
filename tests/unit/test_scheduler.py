from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dibs.model.node import Device, Node
from dibs.model.resources import AMD, Request, Target
from dibs.model.settings import Settings
from dibs.scheduler import Enqueue, Occupy, Remove, Scheduler, SetNode, SetSettings, Ticket

HOUR = 3600
OPEN = Settings(local_job_max_concurrent=None)


def machine(*models, cpus=8, **changed):
    devices = tuple(
        Device(uuid=f"u{n}", index=n, name=model, memory=(80 if model == "A100" else 32) * 2**30)
        for n, model in enumerate(models)
    )
    devices = tuple(replace(d, **changed.get(d.uuid, {})) for d in devices)
    resources = {"cpu": cpus * 1000, "memory": 64 * 2**30 * 1000}
    return Node(name="box", devices=devices, resources=resources, local=True)


class Queue:
    def __init__(self, node=None, settings=OPEN):
        self.scheduler = Scheduler(settings)
        self.scheduler.apply(SetNode(node or machine(*["A100"] * 4)))
        self.tickets = {}

    def add(self, name, priority=10, since=0.0, waited=0.0, **request):
        self.tickets[name] = Ticket(
            id=name,
            order=len(self.tickets),
            request=Request(**request),
            priority=priority,
            waiting_since=since,
            waited=waited,
        )
        self.scheduler.apply(Enqueue(self.tickets[name]))

    def decide(self, now=0):
        return {s.job_id: s.placement.gpus for s in self.scheduler.decide(now).starts}

    def order(self, now):
        self.scheduler.backlog.advance(now)
        return list(self.scheduler.backlog)

    def why(self, name):
        return self.scheduler.explain(self.tickets[name])


def test_higher_priority_goes_first_and_then_submission_order():
    queue = Queue()
    for name, priority in [("a", 10), ("b", 20), ("c", 10), ("d", 20), ("e", 0)]:
        queue.add(name, priority, gpus=1)
    assert list(queue.decide()) == ["b", "d", "a", "c"]


def test_a_job_that_does_not_fit_keeps_its_place_while_the_next_starts():
    queue = Queue(machine("H100", "A100"))
    queue.add("holder", gpus=1, gpu_model="h100")
    queue.add("first", gpus=1, gpu_model="h100")
    queue.add("second", gpus=1, gpu_model="a100")
    assert queue.decide() == {"holder": ("u0",), "second": ("u1",)}
    assert queue.scheduler.backlog.position("first") == 1


def test_each_full_threshold_adds_ten_up_to_thirty():
    queue = Queue()
    queue.add("old", priority=0)
    ranks = []
    for now in (HOUR - 1, HOUR, 2 * HOUR, 3 * HOUR, 99 * HOUR):
        queue.order(now)
        ranks.append(queue.scheduler.backlog.rank("old"))
    assert ranks == [0, 10, 20, 30, 30]


def test_a_starved_job_passes_newer_ones_but_not_an_override_above_thirty():
    queue = Queue()
    queue.add("starved", priority=5)
    queue.add("urgent", priority=30, since=50 * HOUR)
    queue.add("override", priority=31, since=50 * HOUR)
    assert queue.order(50 * HOUR) == ["override", "starved", "urgent"]


def test_a_held_job_keeps_its_boost_and_earns_no_more():
    queue = Queue()
    queue.add("held", priority=0, since=None, waited=1.5 * HOUR)
    assert queue.decide(99 * HOUR) == {}
    assert queue.scheduler.backlog.rank("held") == 10
    assert queue.why("held").remedy == "dibs release held"


def test_a_new_threshold_ranks_the_backlog_again():
    queue = Queue()
    queue.add("old", priority=0)
    queue.add("new", priority=10, since=600)
    assert queue.order(600) == ["new", "old"]
    queue.scheduler.apply(SetSettings(replace(OPEN, starvation_threshold_minutes=5)))
    assert queue.order(600) == ["old", "new"]


def test_one_model_is_preferred_and_vendors_are_never_mixed():
    queue = Queue(machine("V100", "A100", "A100", "MI300X", u3={"vendor": AMD}))
    assert queue.scheduler.place(Request(gpus=2)).gpus == ("u1", "u2")
    assert queue.scheduler.place(Request(gpus=3)).gpus == ("u0", "u1", "u2")
    assert queue.scheduler.place(Request(gpus=4)) is None


@pytest.mark.parametrize(
    ("settings", "holder", "waiter", "code", "numbers"),
    [
        (Settings(), {"gpus": 1}, {"gpus": 1}, "local_job_limit", {"limit": 1, "free": 3}),
        (Settings(), {"gpus": 3}, {"gpus": 2}, "gpus_busy", {"needed": 2, "free": 1, "total": 4}),
        (
            replace(OPEN, local_gpu_max_concurrent=2),
            {"gpus": 1},
            {"gpus": 2},
            "local_gpu_limit",
            {"limit": 2, "used": 1},
        ),
        (replace(OPEN, cpu_job_max_concurrent=1), {}, {}, "cpu_job_limit", {"limit": 1}),
        (OPEN, {"gpus": 1}, {"gpus": 1, "devices": (0,)}, "gpus_busy", {"free": 0, "total": 1}),
        (
            OPEN,
            {"resources": (("cpu", 7500),)},
            {"resources": (("cpu", 1000),)},
            "resources_busy",
            {"needed": 1, "free": 0.5, "total": 8},
        ),
    ],
)
def test_a_waiting_job_has_a_typed_reason(settings, holder, waiter, code, numbers):
    queue = Queue(settings=settings)
    queue.add("holder", **holder)
    queue.add("waiter", **waiter)
    assert list(queue.decide()) == ["holder"]
    reason = queue.why("waiter")
    assert (reason.code, reason.blockers) == (code, ("holder",))
    assert numbers.items() <= reason.numbers.items()


def test_jobs_without_requests_are_capped_at_the_core_count_and_others_are_not():
    queue = Queue(machine("A100", cpus=2))
    for name in "abc":
        queue.add(name)
    queue.add("with cpus", resources=(("cpu", 100),))
    queue.add("with a gpu", gpus=1)
    assert list(queue.decide()) == ["a", "b", "with cpus", "with a gpu"]


def test_a_broken_or_borrowed_gpu_is_skipped_and_named():
    node = machine(
        "A100", "A100", "A100", u0={"fault": "GPU is lost"}, u1={"outsider": "process 7"}
    )
    queue = Queue(node)
    queue.add("two", gpus=2)
    queue.add("one", gpus=1)
    assert queue.decide() == {"one": ("u2",)}
    assert queue.why("two").code == "gpus_unavailable"
    assert "GPU 0: GPU is lost; GPU 1: in use by process 7" in queue.why("two").message


def test_a_job_for_a_worker_waits_for_one():
    queue = Queue()
    queue.add("remote", target=Target.WORKER)
    assert queue.decide() == {}
    assert queue.why("remote").code == "no_worker"


requests = st.builds(
    Request,
    gpus=st.integers(0, 3),
    gpu_model=st.sampled_from([None, "a100", "v100"]),
    resources=st.sampled_from([(), (("cpu", 3000),), (("memory", 40 * 2**30 * 1000),)]),
)
steps = st.one_of(
    st.tuples(st.just("submit"), requests, st.sampled_from([0, 10, 30, 40]), st.booleans()),
    st.tuples(st.just("remove"), st.integers(0, 99)),
    st.tuples(st.just("wait"), st.integers(0, 2 * HOUR)),
    st.tuples(st.just("cap"), st.sampled_from([None, 1, 2]), st.sampled_from([None, 2, 3])),
)


@given(st.lists(steps, min_size=10, max_size=60))
def test_a_scheduler_that_is_kept_up_agrees_with_one_built_afresh(script):
    node, settings, now = machine("A100", "A100", "V100", "V100"), OPEN, 0
    kept = Queue(node).scheduler
    waiting, running = {}, {}
    for order, (step, *values) in enumerate(script):
        if step == "submit":
            request, priority, held = values
            waiting[str(order)] = Ticket(
                id=str(order),
                order=order,
                request=request,
                priority=priority,
                waiting_since=None if held else now,
            )
            kept.apply(Enqueue(waiting[str(order)]))
        elif step == "remove" and (everyone := [*running, *waiting]):
            gone = everyone[values[0] % len(everyone)]
            (running if gone in running else waiting).pop(gone)
            kept.apply(Remove(gone))
        elif step == "wait":
            now += values[0]
        elif step == "cap":
            settings = Settings(
                local_job_max_concurrent=values[0], local_gpu_max_concurrent=values[1]
            )
            kept.apply(SetSettings(settings))

        fresh = Queue(node, settings).scheduler
        for change in [*running.values(), *map(Enqueue, reversed(waiting.values()))]:
            fresh.apply(change)
        plan = kept.decide(now)
        assert plan == fresh.decide(now)
        assert list(kept.backlog) == list(fresh.backlog)

        for start in plan.starts:
            running[start.job_id] = Occupy(waiting.pop(start.job_id), start.placement)
        held = [uuid for job in running.values() for uuid in job.placement.gpus]
        assert len(held) == len(set(held))
        used = sum(
            (Counter(dict(job.ticket.request.resources)) for job in running.values()), Counter()
        )
        assert all(amount <= node.resources[name] for name, amount in used.items())
        assert all(kept.explain(ticket) for ticket in waiting.values())
        assert not kept.decide(now).starts
