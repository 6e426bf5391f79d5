"""Which job goes when memory runs short, and how much memory counts as spare."""

import itertools
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from dibs.node.keeper.memory import oom_killer
from dibs.node.keeper.memory.headroom import Headroom, measure_headroom
from dibs.node.keeper.memory.kernel_files import MemoryCgroup
from dibs.node.keeper.memory.oom_killer import KillDetector, KillPreference
from dibs.node.keeper.memory.shortage import Growth, StopLock, choose_victim
from dibs.node.keeper.memory.tree import read_use

GIB = 2**30
DAY = 86400


def first_victim(jobs, seconds, step=0.25, outside=lambda t: 0):
    """Plays a machine of 64 GiB until a job is chosen, and returns that and the spare GiB.

    Each job is what it asked for, and a function from the time to what it holds, both in GiB.
    """
    growths = {name: Growth(asked and asked * GIB) for name, (asked, _) in jobs.items()}
    for tick in range(int(seconds / step)):
        now = tick * step
        held = {name: int(holds(now) * GIB) for name, (_, holds) in jobs.items() if holds(now) > 0}
        spare = int((64 - outside(now)) * GIB) - sum(held.values())
        if spare < 0:
            return "the kernel's choice", 0
        room = Headroom(spare, 64 * GIB)
        standings = {name: growths[name].standing(held[name], room, now) for name in held}
        if victim := choose_victim(standings, room, now):
            return victim, spare / GIB
    return None, spare / GIB


def steady(gib):
    return lambda t: min(gib, t * 10)


def leak(gib_per_second, since=60, most=1000):
    return lambda t: min(most, (t - since) * gib_per_second)


@pytest.mark.parametrize("held", [30, 50, 59, 61.5, 62.5])
@pytest.mark.parametrize("asked", [None, 1])
def test_a_leaking_newcomer_goes_before_a_steady_run_that_asked_for_nothing(held, asked):
    jobs = {"old": (None, steady(held)), "new": (asked, leak(0.25))}
    assert first_victim(jobs, 300)[0] == "new"


def test_a_slow_leak_goes_though_a_neighbours_usual_spike_takes_the_last_memory():
    def spiking(t):
        return 40 + (6 if t % 600 < 60 else 0)

    jobs = {"old": (None, spiking), "new": (None, leak(1 / 3600, since=3600))}
    assert first_victim(jobs, DAY, step=20)[0] == "new"


def test_an_old_job_that_begins_to_leak_goes_before_a_steady_newcomer():
    jobs = {"old": (None, lambda t: 5 + max(0, t - 100)), "new": (None, leak(5, most=40))}
    assert first_victim(jobs, 300)[0] == "old"


def test_the_job_furthest_over_its_request_goes_and_not_the_largest():
    jobs = {"large": (40, steady(42)), "far": (2, steady(12)), "within": (16, leak(1, most=15))}
    assert first_victim(jobs, 300)[0] == "far"


def test_a_job_that_asked_for_nothing_yields_at_the_last_to_one_that_was_promised_the_memory():
    victim, spare = first_victim({"old": (None, steady(50)), "new": (30, leak(1))}, 300)
    assert (victim, spare < 1) == ("old", True)
    assert (
        first_victim({"old": (None, steady(50)), "new": (30, leak(1, most=12.5))}, 300)[0] is None
    )


def test_jobs_that_all_leak_alike_lose_one_of_them_in_time():
    jobs = {f"job{n:02}": (None, leak(0.05, since=n / 100)) for n in range(16)}
    assert first_victim(jobs, 300)[0] in jobs


def test_an_outside_program_costs_no_job_that_is_steady_small_or_within_its_request():
    jobs = {
        "steady": (None, steady(20)),
        "small": (None, leak(0.005)),
        "barely over": (4, steady(4.5)),
        "within": (16, leak(0.1)),
    }
    assert first_victim(jobs, 300, outside=leak(1))[0] == "the kernel's choice"


def test_a_lone_job_may_fill_the_machine_unless_it_grows_past_its_request():
    assert first_victim({"alone": (None, leak(1, most=63.9))}, 300)[0] is None
    assert first_victim({"alone": (8, steady(50))}, 300, outside=leak(1, most=13))[0] is None
    assert first_victim({"alone": (8, leak(1))}, 300)[0] == "alone"


def test_one_keeper_at_a_time_may_stop_its_job(tmp_path):
    first, second = StopLock(str(tmp_path)), StopLock(str(tmp_path))
    assert (first.acquire(), second.acquire()) == (True, False)
    first.release_after(1000)
    assert not second.acquire()
    first.release_after(0)
    assert second.acquire()
    second.release()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


def meminfo(available, swap):
    sizes = {"MemTotal": 64, "MemAvailable": available, "SwapFree": swap}
    return "".join(f"{name}:   {gib * 2**20} kB\n" for name, gib in sizes.items())


def test_swap_and_the_cache_of_zfs_count_as_spare(tmp_path):
    arc = f"c_min    4    {2 * GIB}\nhdr_size 4    5\nsize     4    {10 * GIB}\n"
    write(tmp_path, {"meminfo": meminfo(1, 4), "spl/kstat/zfs/arcstats": arc})
    assert measure_headroom(None, str(tmp_path)) == Headroom(13 * GIB, 64 * GIB)


@pytest.mark.parametrize(("swap_limit", "spare"), [(0, 2), (3 * GIB, 4), ("max", 6)])
def test_an_ancestors_limit_counts_without_its_cache_and_with_its_swap(tmp_path, swap_limit, spare):
    files = {
        "memory.max": 8 * GIB,
        "memory.stat": f"anon {5 * GIB}\nfile {3 * GIB}\nshmem {GIB}\nanon_thp {GIB}\n",
        "memory.swap.max": swap_limit,
        "memory.swap.current": GIB,
        "unit/memory.max": "max",
    }
    write(tmp_path, {"meminfo": meminfo(60, 4)} | files)
    own = MemoryCgroup(f"{tmp_path}/unit", str(tmp_path), is_v1=False)
    assert measure_headroom(own, str(tmp_path)) == Headroom(spare * GIB, 8 * GIB, of_cgroup=True)


def test_a_job_is_the_kernels_first_choice_only_while_it_is_next_to_go():
    def score():
        return int(Path(f"/proc/{child.pid}/oom_score_adj").read_text())

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("950")
        preference, uses = KillPreference(), [read_use(child.pid)]
        preference.set(uses, is_first_choice=True)
        assert score() == 1000
        preference.set(uses, is_first_choice=False)
        assert score() == 950


@pytest.mark.parametrize(("samples_until_it_goes", "blamed"), [(0, True), (1, True), (2, False)])
def test_a_kill_is_a_jobs_only_if_it_lost_a_process_by_the_next_sample(
    monkeypatch, samples_until_it_goes, blamed
):
    seconds = itertools.count()
    monkeypatch.setattr(oom_killer, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(oom_killer, "_logged_victims", lambda: None)
    detector, uses = KillDetector(None), [read_use(os.getpid())._replace(private=GIB)]
    detector.update(uses, b"oom_kill 4\n", GIB)
    for _ in range(samples_until_it_goes):
        detector.update(uses, b"oom_kill 5\n", GIB)
    detector.update([], b"oom_kill 5\n", GIB)
    assert detector.has_struck is blamed
