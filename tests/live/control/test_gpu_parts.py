"""Real jobs share cards, on the server's machine and on a worker."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import GATED, eventually
from tests.support.workers import join

pytestmark = pytest.mark.sqlite_only

_NOTING = 'echo "$DIBS_JOB_ID $CUDA_VISIBLE_DEVICES $DIBS_GPU_FRACTION" >> runs; ' + GATED


def runs(lab):
    path = lab.work / "runs"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("target", ["local", "worker"])
def test_sixteen_halves_run_two_to_a_card_also_across_a_kill_of_the_server(idle_team, target):
    lab, own_gpus = idle_team, "a100:8" if target == "local" else "t4:1"
    lab.start(gpus=own_gpus)
    if target == "worker":
        join(lab, "w", "--shared-fs", gpus="a100:8")

    def submit(gate):
        return lab.submit("sh", "-c", _NOTING, gate, 0, gpus=0.5, target=target)

    with ThreadPoolExecutor(16) as threads:
        jobs = list(threads.map(submit, ["first", *["gate"] * 15]))
    eventually(lambda: len(runs(lab)) == 16, "all sixteen to run")
    assert Counter((card, part) for _, card, part in runs(lab)) == {
        (str(card), "0.5"): 2 for card in range(8)
    }
    late = submit("gate")

    lab.restart(gpus=own_gpus)  # with SIGKILL
    assert [lab.status(job) for job in (*jobs, late)] == ["running"] * 16 + ["pending"]
    lab.open_gate("first")
    assert lab.wait(late, "running")["allocated_gpus"] == lab.job(jobs[0])["allocated_gpus"]
    lab.open_gate()
    assert {lab.wait(job)["status"] for job in (*jobs, late)} == {"completed"}
    assert sorted(job for job, *_ in runs(lab)) == sorted([*jobs, late])


def test_the_commands_and_the_routes_show_who_has_which_part(idle):
    lab = idle.start(gpus="h100:2")
    said = lab.dibs("submit", "-g", ".25", "--", "sh", "-c", GATED, "gate", "0").stdout
    assert "is running on 0.25 of GPU 0" in said
    quarter, share, whole = said.split()[0], lab.gated(gpu_share="8Gi"), lab.gated(gpus=1.0)
    waiting = lab.gated(gpus="h100:0.75")

    status, top, listed = (lab.dibs(*a).stdout for a in (["status"], ["top", "--once"], ["list"]))
    assert "0.65 of 2 free" in status
    assert f"{quarter} (0.25), {share} (0.1)" in status
    assert "0.65 of 2 GPUs free" in top
    assert ["0.1", share] in [line.split()[:2] for line in top.splitlines()]
    assert "wants 0.75" in listed
    shown = lab.dibs("show", share).stdout
    assert "8Gi of one GPU" in shown
    assert "0.1 of GPU 0: " in shown

    text = lab.http.get(f"/api/v1/jobs/{whole}").text
    assert '"gpu_fraction":1,' in text
    assert '"request":{"gpus":1,' in text
    assert (lab.job(waiting)["request"]["gpus"], lab.job(waiting)["gpu_fraction"]) == (0.75, None)
    assert {entry["request"]["gpus"] for entry in lab.get("/api/queue")["entries"]} == {1}

    booked = lab.json("book", "--gpus", "0.5", "--for", "1h")["env"]
    assert (booked["DIBS_GPU_FRACTION"], booked["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == (
        "0.5",
        "0.4875",
    )
