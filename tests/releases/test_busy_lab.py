"""A lab that is upgraded while the first release's own server and worker are busy with it."""

import sys

import pytest

from tests.releases.test_kept import as_far_as
from tests.support.counted import COUNTED, runs
from tests.support.lab import ROOT, eventually
from tests.support.team import team_lab
from tests.support.workers import Worker

_FAILS = "echo before; (" + COUNTED + '); [ "$1" = 0 ] || echo "OSError: disk $1" >&2; exit "$1"'
_KEPT = ("users", "teams", "tokens")


def _slurm(person, *words):
    return person.dibs(*words, program=[sys.executable, "-m", "dibs.slurm"]).stdout.split()


@pytest.mark.both_databases
def test_its_jobs_end_whole_and_gain_what_is_new(database_kind, released_source, request):
    on_postgres = database_kind == "postgresql"
    with team_lab(on_postgres and request.getfixturevalue("postgres").new_database()) as lab:
        _upgrade(lab, {"PYTHONPATH": released_source})


def _upgrade(lab, old):
    lab.start(env=old)
    lab.limits(local_job_max_concurrent=None)
    lab.post("/api/v1/queues", {"manifest": (ROOT / "examples/two-teams.yaml").read_text()})
    ada = lab.add_user("ada", team="lab")
    worker = Worker(lab, "box", "--persistent").start(env=old)
    (lab.work / "runs").touch()
    (lab.work / "runs").chmod(0o666)
    lab.open_gate("0")
    lab.open_gate("5")

    def submit(gate, code, **options):
        options = {"target": "local", "queue": "vision"} | options
        return ada.submit("sh", "-c", _FAILS, gate, code, **options)

    def jobs():
        return [job | {"duration_seconds": None} for job in ada.get("/api/v1/jobs")["jobs"]]

    # The values 0 and 5 end at once, 6 runs through the upgrade, and 7 waits for it.
    submit("{v}", "{v}", name="fit", sweep={"v": [0, 5, 6, 7]}, max_parallel=1, gpus=1)
    submit("{index}", 0, name="shards", array="0-2", max_parallel=1)
    remote = submit("gate", 9, name="far", target="worker", gpus=1)
    follower = submit("0", 0, after=["shards"], after_any=[remote])
    eventually(lambda: len(runs(lab)) == 6, "half of the jobs to have started")
    before = jobs()
    kept = {path: lab.get(f"/api/v1/{path}") for path in _KEPT}

    lab.stop()
    lab.start()
    assert worker.agent.wait() != 0
    assert "install that release of dibs on the worker" in worker.output
    worker.start()

    ada = lab.holding(ada.token)
    assert as_far_as(kept, {path: lab.get(f"/api/v1/{path}") for path in _KEPT}) == kept
    assert as_far_as(before, jobs()) == before
    # The groups' numbers follow those of the nine jobs.
    queued = _slurm(ada, "squeue", "-h", "-r", "-Si", "-o", "%i:%t")
    assert sorted(queued) == ["11_1:R", "11_2:PD", "3:R", "4:PD", "8:R", "9:PD"]
    for gate in ("gate", "1", "2", "6", "7"):
        lab.open_gate(gate)
    assert ada.output(follower) == "before\n"
    ada.dibs("wait", "number:10", code=None)

    codes = {"1": 0, "2": 5, "3": 6, "4": 7, "11_0": 0, "11_1": 0, "11_2": 0, "8": 9, "9": 0}
    accounts = _slurm(ada, "sacct", "-nXP", "-o", "jobid,exitcode")
    assert sorted(accounts) == sorted(f"{number}|{code}:0" for number, code in codes.items())
    for number, code in codes.items():
        job, error = ada.job(f"number:{number}"), f"OSError: disk {code}" if code else None
        assert job["error_line"] == error
        assert ada.log(job["job_id"]).decode().splitlines() == ["before", *filter(None, [error])]
    assert list(runs(lab).values()) == [1] * len(codes)
    for words, number in (("FAR", 8), ("v=5 OSError", 2)):
        (found,) = ada.get("/api/v1/dashboard/jobs", q=words)["rows"]
        assert found["job"]["job_id"] == ada.job(f"number:{number}")["job_id"]

    # One cause, whether its job ended before the upgrade, ran through it or started after it.
    cause, failed, *_ = ada.dibs("list", "fit").stdout.splitlines()[-1].split()
    assert failed == "3"
    ada.dibs("retry", "fit", "--cause", cause)
    retries = [ada.wait(f"number:{number}") for number in (12, 13, 14)]
    assert [job["exit_code"] for job in retries] == [5, 6, 7]
    assert {job["group_number"] for job in retries} == {10}
