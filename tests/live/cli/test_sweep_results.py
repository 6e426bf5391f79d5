"""Which run of a real sweep won, and why the others failed."""

import csv
import io
import os
import re

import pytest

import dibs
from tests.support.sweeps import CAUSES, run_sweep

pytestmark = pytest.mark.sqlite_only  # test_error_lines_and_results.py has the queries


@pytest.fixture(scope="module")
def scan(shared):
    shared.limits(cpu_job_max_concurrent=None)
    return run_sweep(shared)


def cells(text):
    return [re.split(" {2,}", line) for line in text.splitlines()]


def test_one_command_shows_the_three_causes(shared, scan):
    for command in (["show", "scan"], ["list", "scan"], ["wait", "scan"]):
        table = cells(shared.dibs(*command, code=None).stdout.partition("\nCAUSE")[2])[1:4]
        assert [row[1] for row in table] == ["2", "2", "1"]
        assert all(row[3].startswith(cause) for row, cause in zip(table, CAUSES, strict=True))
    assert f"5 failed; 3 causes, the commonest: {CAUSES[0]}" in shared.dibs("list").stdout
    job_id = table[2][2]
    assert f"failed: exit code 1: {CAUSES[2]}\n" in shared.dibs("wait", job_id, code=1).stdout
    assert ["Error", CAUSES[2]] in cells(shared.dibs("show", job_id).stdout)


def test_one_command_shows_the_best_run(shared, scan):
    heading, best, *rest = cells(shared.dibs("list", "scan", "--sort", "loss").stdout)[:13]
    assert heading[2:8] == ["lr", "width", "loss", "val.acc", "seed", "tag"]
    assert best[2:8] == ["0.01", "128", "-0.128", "0.128", str(2**70), "=1+1"]
    assert [row[4] for row in rest[-7:]] == ["0.936", *"------"]
    assert rest[-1][-1] == "result: kept as null: 'loss' is NaN"
    worst = shared.dibs("list", "scan", "--sort=-loss", "-l", 1, "-o", "lr,loss,result.val.acc")
    assert cells(worst.stdout)[1] == ["0.001", str(1 - 0.064), "0.064"]
    assert "did you mean 'loss'" in shared.dibs("list", "scan", "--sort", "los", code=1).stderr
    assert "name it" in shared.dibs("list", "--sort", "loss", code=2).stderr
    assert ["", "val.acc = 0.128"] in cells(shared.dibs("show", best[0]).stdout)


def test_the_csv_is_the_same_from_the_server_and_from_the_client(shared, scan):
    whole = shared.dibs("list", "scan", "--sort", "loss", "--format", "csv").stdout
    assert whole == shared.dibs("list", "scan", "--sort", "loss", "-f", "csv", "--mine").stdout
    best, *rest = csv.DictReader(io.StringIO(whole))
    assert (best["lr"], best["loss"], best["tag"], len(rest)) == ("0.01", "-0.128", "'=1+1", 11)
    assert CAUSES[2] in [row["error_line"] for row in rest]


def test_logs_go_through_a_group_and_a_progress_bar_is_one_line(shared, scan):
    lines = shared.dibs("logs", "scan", "--tail", 2, "-s", "completed", text=False).stdout
    assert re.match(
        rb"==> \w{8} lr=0.001 width=64 \(completed\) <==\nstep 2\nval_loss=0.064\n\n", lines
    )
    assert lines.count(b"==> ") == 7
    found = shared.dibs("logs", "scan", "--grep", "^(val_loss|Key)", "--tail", 1).stdout
    assert len(found.splitlines()) == 12
    assert f" lr=0.1 width=64: {CAUSES[2]}\n" in found
    assert shared.dibs("logs", found[:8], "--grep", "step 1", code=1).stdout == ""
    assert (
        shared.dibs("logs", found[:8], "--tail", 2, text=False).stdout
        == b"step 2\nval_loss=0.064\n"
    )
    assert "regular expression" in shared.dibs("logs", "scan", "--grep", "(", code=2).stderr


def test_each_cause_can_be_run_again_and_the_sdk_has_results(shared, scan, monkeypatch):
    monkeypatch.setenv("DIBS_HOME", str(shared.home))
    group = dibs.Client().group(run_sweep(shared, "again"))
    memory, missing, key = group.causes
    assert [job.error_line for job in group.jobs(cause=key.id)] == [CAUSES[2]]
    (shared.work / "mended").touch()
    shared.dibs("retry", "again", "--cause", memory.id)
    group.retry(cause=key.id)
    shared.get(f"/api/v1/groups/{group.id}/wait")
    assert group.causes == [missing]
    best = group.jobs(sort="loss")[0]
    assert (best.values["width"], best.result["val"], best.result_error) == (
        "512",
        {"acc": 0.512},
        None,
    )
    assert "has the cause" in shared.dibs("retry", "again", "--cause", key.id, code=1).stderr


@pytest.mark.parametrize(
    ("script", "trouble"),
    [
        ("echo nope > $DIBS_RESULT", "it is not valid JSON"),
        ("truncate -s 9G $DIBS_RESULT", "it has 9,663,676,416 bytes, and the limit is 65,536"),
        ("mkfifo $DIBS_RESULT", "it is not a regular file"),
        ("mkdir $DIBS_RESULT", "it is not a regular file"),
        ("echo {} > mine; ln -s $PWD/mine $DIBS_RESULT", "it is a symbolic link"),
    ],
)
def test_a_bad_result_fails_no_job_and_leaves_no_file(shared, script, trouble):
    job = shared.wait(shared.shell(f"{script}; printf $DIBS_RESULT"))
    assert (job["status"], job["result"]) == ("completed", None)
    assert trouble in job["result_error"]
    assert not os.path.lexists(shared.log(job["job_id"]))


def test_a_sort_says_what_was_wrong_if_every_result_was_bad(shared):
    shared.dibs("submit", "-n", "reprs", "--array", "1-2", "--shell", "echo {index} > $DIBS_RESULT")
    shared.dibs("wait", "reprs")
    said = shared.dibs("list", "reprs", "--sort", "loss", code=1).stderr
    assert "it is a number, and must be an object" in said


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (["trian"], "could not start: command not found: trian"),
        (["sh", "-c", "echo 'cannot cache'; kill -SEGV $$"], "killed by signal 11 (SIGSEGV)"),
        (["false"], "exit code 1"),
    ],
)
def test_where_the_output_does_not_say_why_the_error_line_is_how_the_job_ended(
    shared, command, line
):
    assert shared.wait(shared.submit(*command))["error_line"] == line


def test_a_failure_with_only_last_words_names_its_exit_code_once(shared, monkeypatch):
    monkeypatch.setenv("DIBS_HOME", str(shared.home))
    job = shared.submit("sh", "-c", "echo step 1; exit 7")
    cause = "exit code 7, after: step 1"
    assert shared.dibs("wait", job, code=None).stdout == f"{job} failed: {cause}\n"
    with pytest.raises(dibs.JobFailed, match=f"did not complete: {cause}$"):
        dibs.Client().job(job).wait(check=True)
