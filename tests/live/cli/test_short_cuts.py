"""`last`, names that are used again, ranges, `--since`, and sweeps that would share a folder."""

import signal

import pytest

from dibs import Client, Invalid
from tests.support.lab import ROOT

HYDRA_SCRIPT = """
import datetime, time, hydra

# As if every job had started in the same second.
class Frozen(datetime.datetime):
    now = classmethod(lambda cls: cls(2027, 1, 31, 2, 0, 0))
hydra.core.utils.datetime = Frozen

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    open(f"{folder}/model.txt", "w").write(str(cfg.seed))

main()
"""


def test_last_and_a_reused_name_mean_the_newest_but_not_to_a_command_that_destroys(shared):
    old, new = (shared.submit("echo", word, name="again") for word in ("old", "new"))
    assert [shared.output(job) for job in (old, new)] == ["old\n", "new\n"]
    assert shared.dibs("logs", "again").stdout == "new\n"
    assert f"{new} (completed), {old}" in shared.dibs("delete", "again", code=1).stderr
    for method, path, body in (
        ("DELETE", "jobs/again", None),
        ("POST", "jobs/again/cancel", None),
        ("POST", "jobs/again/requeue", None),
        ("POST", "cancel", {"jobs": ["again"]}),
        ("POST", "files/release", {"discard": "again"}),
    ):
        assert "ambiguous" in shared.call(method, f"/api/v1/{path}", body, expect=400)["detail"]
    assert shared.dibs("delete", "last").stdout == f"{new} is deleted.\n"
    assert f"{new} was deleted" in shared.get("/api/v1/jobs/last", expect=404)["detail"]


def test_the_sdk_destroys_nothing_by_a_name_that_was_ambiguous_when_it_was_looked_up(shared):
    client = Client(f"unix://{shared.home}/dibs.sock")
    client.submit(["true"], name="twice", hold=True)
    client.sweep(["true"], array="1-2", name="swept twice", hold=True)
    first_job, first_group = client.job("twice"), client.group("swept twice")
    second_job = client.submit(["true"], name="twice", hold=True)
    second_group = client.sweep(["true"], array="1-2", name="swept twice", hold=True)
    job, group = client.job("twice"), client.group("swept twice")
    assert (job, group) == (second_job, second_group)
    for destroy in (job.cancel, job.requeue, group.cancel):
        with pytest.raises(Invalid, match="is ambiguous; give an id"):
            destroy()
    assert (job.status, group.status) == ("pending", "pending")
    for handle in (first_job, first_group, second_job, second_group):
        handle.cancel()
        assert handle.status == "cancelled"


def test_the_sdk_retries_a_completed_job_with_its_own_environment(shared, monkeypatch):
    first = shared.shell("echo $WHOSE", inherited_env={"WHOSE": "the first's"})
    assert shared.output(first) == "the first's\n"
    monkeypatch.setenv("WHOSE", "the caller's")
    again = Client(f"unix://{shared.home}/dibs.sock").job("last").retry()
    assert shared.output(again.id) == "the caller's\n"


def test_since_leaves_out_what_ended_before(shared):
    old, recent, waiting = shared.submit("true"), shared.submit("true"), shared.gated("since")
    for job, hours in ((old, 50), (recent, 3), (waiting, 50)):
        shared.wait(job, "running" if job == waiting else "completed")
        moved = (
            f"{column} = {column} - {hours * 3600}" for column in ("queued_at", "completed_at")
        )
        shared.sql(f"UPDATE jobs SET {', '.join(moved)} WHERE id = '{job}'")
    for since in ("4h", "yesterday"):
        listed = {job["job_id"] for job in shared.json("list", "--since", since)}
        assert listed & {old, recent, waiting} == {recent, waiting}
    for since in ("soon", "9pm", "2 days"):
        assert "is not a date" in shared.get("/api/v1/jobs", expect=400, since=since)["detail"]
    shared.open_gate("since")
    shared.wait(waiting)


def test_real_hydra_jobs_that_start_in_one_second_each_keep_their_files(shared):
    (shared.work / "conf").mkdir()
    (shared.work / "conf" / "config.yaml").write_text("seed: 0\n")
    (shared.work / "train.py").write_text(HYDRA_SCRIPT)
    tools = shared.dibs("which", "python", program=[ROOT / "tests/tools/slurm-tools"])
    command = (tools.stdout.strip(), "train.py", "seed={seed}")
    made = shared.json("submit", "--sweep", "seed=1..2", "--", *command)
    for seed, job in enumerate(made["job_ids"], 1):
        shared.output(job)
        model = shared.work / f"outputs/2027-01-31/02-00-00-{job}/model.txt"
        assert model.read_text() == str(seed)
    assert made["count"] == 2


def test_a_command_says_that_its_server_has_stopped_answering_and_then_goes_on(shared):
    shared.server.send_signal(signal.SIGSTOP)
    try:
        listing = shared.popen("list")
        assert "waiting for the server at unix://" in listing.stderr.readline()
    finally:
        shared.server.send_signal(signal.SIGCONT)
    assert (listing.communicate()[1], listing.returncode) == ("", 0)
