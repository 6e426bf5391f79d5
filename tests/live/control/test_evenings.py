"""Snapshots, edits and bookings, on real processes."""

import json
import os
import signal
import subprocess

import pytest

import dibs
from dibs.client.checkout import head_commit
from dibs.client.snapshots import scan
from dibs.model.errors import TooLarge
from tests.support.lab import eventually
from tests.support.workers import join


def git(folder, *words):
    who = ("-c", "user.name=t", "-c", "user.email=t@localhost")
    return subprocess.check_output(["git", "-C", folder, *who, *words], text=True).strip()


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "my project"
    files = {"src/train.sh": "echo old", "gone.txt": "", ".gitignore": "data/\n*.ckpt\n"}
    for name, text in (files | {"data/big.bin": "data", "src/last.ckpt": ""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "outside").symlink_to("../elsewhere")
    git(root, "init", "-q")
    git(root, "add", ".")
    git(root, "commit", "-qm", "first")
    return root


def test_tonights_edits_reach_a_waiting_job_only_without_a_snapshot(shared, project):
    gate, here = shared.gated(name="gate"), {"cwd": project / "src"}
    (project / "src" / "new.py").write_text("untracked")
    (project / "gone.txt").unlink()
    script = "sh train.sh; cat new.py ../data/big.bin; git rev-parse HEAD > made-{index}"
    options = ("submit", "--after", gate, "--array", "0-1", "--shell", script)
    frozen, live = (
        shared.json(*options, *more, **here)["job_ids"] for more in (["--snapshot"], [])
    )
    commit = git(project, "rev-parse", "HEAD")
    (project / "src" / "train.sh").write_text("echo new")
    git(project, "commit", "-qam", "second")
    later = shared.json("submit", "--after", gate, "--", "true", **here)["job_id"]
    shared.open_gate()
    assert shared.output(frozen[0]) == "old\nuntrackeddata"
    assert shared.output(live[0]) == "new\nuntrackeddata"

    first, second = map(shared.wait, frozen)
    assert (first["cwd"], first["snapshot_of"]) == (second["cwd"], str(project / "src"))
    copy = shared.home / "trees" / first["cwd"].split("/")[-2]
    assert (copy / "src" / "made-1").read_text().strip() == commit == first["git_commit"]
    links = {name: os.readlink(copy / name) for name in ("data", "src/last.ckpt", "outside")}
    assert links["outside"] == str(project.parent / "elsewhere")
    fetched = shared.dibs("fetch", first["group_id"], "--to", project.parent / "got")
    assert sorted(path.name for path in (project.parent / "got").glob("g*/src/*")) == [
        "made-0",
        "made-1",
    ], fetched
    assert (links["data"], (copy / "gone.txt").exists()) == (str(project / "data"), False)

    eventually(lambda: None not in (shared.wait(job)["tree_changed"] for job in (*live, later)))
    assert [shared.job(job)["tree_changed"] for job in (frozen[0], later)] == [False, False]
    shown = shared.dibs("show", live[0]).stdout
    assert f"{commit} (the tree CHANGED" in shown
    assert "1 file changed before it started: src/train.sh" in shown
    shared.dibs("submit", "--snapshot", "-g", "9", "--", "true", code=1, **here)
    assert sorted(os.listdir(shared.home / "trees")) == [f".notes-{os.geteuid()}", copy.name]


def test_the_sdk_takes_a_snapshot_and_a_new_commit_is_no_new_request(shared, project, monkeypatch):
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(project.parent / "copies"))
    client, command = dibs.Client(shared.url), ["sh", "src/train.sh"]
    first = client.submit(command, cwd=project, idempotency_key="once")
    git(project, "commit", "-q", "--allow-empty", "-m", "second")
    assert client.submit(command, cwd=project, idempotency_key="once").id == first.id
    job = shared.wait(client.submit(command, cwd=project, snapshot=True).id)
    assert (job["snapshot_of"], job["status"]) == (str(project), "completed")
    assert job["git_commit"] == git(project, "rev-parse", "HEAD")


def test_the_sdks_retry_takes_a_new_snapshot_a_width_and_todays_commit(
    shared, project, monkeypatch
):
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(project.parent / "copies"))
    client, line = dibs.Client(shared.url), "sh src/train.sh; exit 1"
    group = client.sweep(line, array=[0, 1], shell=True, cwd=project, snapshot=True).wait()
    alone = client.submit(line, shell=True, cwd=project).wait()
    (project / "src" / "train.sh").write_text("echo new")
    git(project, "commit", "-qam", "second")

    jobs = group.retry(snapshot=True, max_parallel=1).wait().jobs()
    assert [list(job.logs()) for job in jobs] == [["new\n"]] * 2
    assert shared.get(f"/api/v1/groups/{group.id}")["max_parallel"] == 1
    again = alone.retry(idempotency_key="again").wait()
    assert shared.job(again.id)["git_commit"] == git(project, "rev-parse", "HEAD")
    git(project, "commit", "-q", "--allow-empty", "-m", "third")
    assert alone.retry(idempotency_key="again") == again
    assert shared.job(again.retry(snapshot=True).wait().id)["snapshot_of"] == str(project)
    with pytest.raises(dibs.Invalid, match="no idempotency_key"):
        alone.retry(snapshot=True, idempotency_key="other")


def test_a_retry_keeps_its_snapshot_unless_it_asks_for_a_new_one(shared, project):
    script = 'sh "$PYTHONPATH/train.sh"; exit 1'
    options = ("--snapshot", "--array", "0-1", "--env", f"PYTHONPATH={project}/src")
    here = {"cwd": project, "env": {"DIBS_SNAPSHOT_ROOT": str(project.parent / "copies")}}
    first = shared.json("submit", *options, "--shell", script, **here)

    def said(job):
        return shared.log(shared.wait(job)["job_id"]).decode()

    assert [said(job) for job in first["job_ids"]] == ["old\n"] * 2
    (project / "src" / "train.sh").write_text("echo new")
    git(project, "commit", "-qam", "second")
    same = shared.json("retry", first["job_id"], **here)
    assert said(same["job_id"]) == "old\n"
    assert "same snapshot" in same["warnings"][0]
    fresh = shared.json("retry", first["group_id"], "--snapshot", "--max-parallel", "1", **here)
    assert [said(job) for job in fresh["job_ids"]] == ["new\n"] * 2
    one, other = map(shared.job, fresh["job_ids"])
    assert one["completed_at"] <= other["started_at"]
    assert one["git_commit"] == git(project, "rev-parse", "HEAD")

    forgot = shared.submit("sh", "src/train.sh", cwd=str(project), at="+1h")
    shared.dibs("edit", forgot, "--snapshot", **here)
    (project / "src" / "train.sh").write_text("echo broken")
    shared.call("PATCH", f"/api/v1/jobs/{forgot}", {"at": ""})
    assert said(forgot) == "new\n"


def test_a_snapshot_has_empty_folders_and_survives_a_tree_that_git_remembers_otherwise(
    project, monkeypatch
):
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(project.parent / "copies"))
    (project / "logs" / "today").mkdir(parents=True)
    (project / "src").rename(project.parent / "scratch")
    (project / "src").symlink_to(project.parent / "scratch")
    (project / "gone.txt").unlink()
    (project / "gone.txt").mkdir()
    for name in ("kept", "a.ckpt"):
        (project / "gone.txt" / name).touch()
    manifest = scan.take_snapshot(str(project)).manifest
    assert "logs/today" in manifest.folders
    assert [each.path for each in manifest.left_out] == [
        "data",
        "gone.txt/a.ckpt",
        "outside",
        "src",
    ]
    assert [file.path for file in manifest.files] == [".gitignore", "gone.txt/kept"]


def test_the_commit_is_found_however_git_keeps_it(project, tmp_path):
    commit = git(project, "rev-parse", "HEAD")
    git(project, "worktree", "add", "-q", tmp_path / "other")
    git(project, "pack-refs", "--all")
    assert [head_commit(str(root)) for root in (project, tmp_path / "other")] == [commit] * 2
    git(tmp_path / "other", "checkout", "-q", "--detach")
    git(project, "checkout", "-q", "--orphan", "unborn")
    assert [head_commit(str(root)) for root in (project, tmp_path / "other")] == [None, commit]


def test_a_snapshot_holds_inner_repositories_but_not_itself_nor_too_much(project, monkeypatch):
    top = project.parent
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(top / "kept"))
    scan.take_snapshot(str(top))
    manifest = scan.take_snapshot(str(top)).manifest
    assert manifest.folders == ["my project", "my project/src"]
    assert "my project/data" in [each.path for each in manifest.left_out]
    with open(project / "weights.bin", "wb") as file:
        file.truncate(scan.MOST_BYTES + 1)
    with pytest.raises(TooLarge, match=r"such as weights\.bin"):
        scan.take_snapshot(str(project))


def test_a_running_jobs_time_limit_moves_here_and_on_a_worker(roomy):
    outlasting = roomy.shell("sleep 10", time_limit=9, target="local")
    roomy.call("PATCH", f"/api/v1/jobs/{outlasting}", {"time_limit": 60})
    join(roomy, "w")
    for target in ("local", "worker"):
        job = roomy.submit("sleep", 600, time_limit="1h", target=target, cwd="/")
        roomy.wait(job, "running")
        limit = roomy.job(job)["duration_seconds"] + 5
        roomy.call("PATCH", f"/api/v1/jobs/{job}", {"time_limit": limit})
        assert "reached its time limit" in roomy.wait(job)["error_message"]
    assert "time limit of 2m" in roomy.dibs("edit", roomy.gated(), "--time-limit", "2m").stdout
    assert roomy.wait(outlasting)["status"] == "completed"


def test_a_booking_waits_its_turn_and_completes_when_its_time_is_up(shared):
    holder = shared.gated("holder", gpus="v100:2")
    book = shared.popen("book", "-g", "v100:2", "--for", "1h", "--format", "json")
    assert "waits at position 1" in book.stderr.readline()
    shared.open_gate("holder")
    booked = json.loads(book.communicate()[0])
    assert (booked["env"]["CUDA_VISIBLE_DEVICES"], booked["host"]) == ("2,3", os.uname().nodename)
    job = shared.job(booked["job_id"])
    assert (job["status"], job["preemptible"], shared.status(holder)) == (
        "running",
        False,
        "completed",
    )
    shared.call(
        "PATCH", f"/api/v1/jobs/{job['job_id']}", {"time_limit": job["duration_seconds"] + 5}
    )
    assert shared.wait(job["job_id"])["status"] == "completed"


def test_a_shell_can_eval_a_booking(shared):
    said = shared.dibs("book", "--devices", "1", "--for", "1h", "-n", "evaled").stdout
    script = 'eval "$0"; echo $CUDA_VISIBLE_DEVICES; unset CUDA_VISIBLE_DEVICES; eval $0; env'
    ran = subprocess.run(["/bin/sh", "-c", script, said], capture_output=True, text=True, env={})
    assert (ran.stdout[:2], "CUDA_VISIBLE_DEVICES=1" in ran.stdout, ran.stderr) == ("1\n", True, "")
    shared.cancel(said.splitlines()[1].split()[1])


def test_a_booking_that_nobody_can_enter_any_more_leaves_the_queue(shared):
    book = shared.popen("book", "--for", "1h", "--at", "+1h", "--enter", env={"SHELL": "sh"})
    job = book.stderr.readline().split()[1]
    book.send_signal(signal.SIGHUP)
    book.communicate()
    assert shared.status(job) == "cancelled"


def test_a_booking_and_its_shell_end_together(shared):
    enter, env = ("book", "--devices", "1", "--for", "1h", "--enter"), {"SHELL": "sh"}
    script = 'echo "$DIBS_JOB_ID $CUDA_VISIBLE_DEVICES"\n'
    job, devices = shared.dibs(*enter, input=script + "exit 3", code=3, env=env).stdout.split()[-2:]
    assert (devices, shared.wait(job)["status"]) == ("1", "cancelled")

    book = shared.popen(*enter, stdin=subprocess.PIPE, env=env)
    job = book.stdout.readline().split()[0]
    shared.cancel(job)
    assert book.wait(30) == 129
    assert "its shell ends with it" in book.communicate()[1]
