"""A home that the first release's own program made, under this one."""

import shutil

import psutil
import pytest

from dibs.store.schema import REVISION
from tests.support.counted import COUNTED, main_pid, runs
from tests.support.homes import files_with
from tests.support.lab import Lab, eventually

pytestmark = pytest.mark.sqlite_only

_SCRIPT = f"echo before; trap 'echo after >&2' EXIT; {COUNTED}"


def test_it_opens_whole_with_a_job_still_running_under_its_old_keeper(idle, released_source):
    lab, old = idle, {"PYTHONPATH": released_source}

    def submit(*options, code, secret):
        command = ["sh", "-c", _SCRIPT, "gate", code]
        return lab.json("submit", *options, "--", *command, env=old | {"KEY": secret})["job_id"]

    lab.dibs("run", "--name", "done", "--", "echo", "kept", env=old | {"KEY": "of-the-completed"})
    running = submit(code=7, secret="of-the-running")
    waiting = submit("--after-any", running, code=0, secret="of-the-waiting")
    keeper = psutil.Process(main_pid(lab, running)).parent()
    assert str(released_source) in " ".join(keeper.cmdline())
    before = lab.json("list", env=old)

    for command in (["status"], ["node", "list"], ["node", "drain", "--all"]):
        assert "run `dibs server restart`" in lab.dibs(*command, code=1).stderr
    lab.dibs("server", "restart")
    copy = shutil.copy(lab.home / f"dibs.db.before-{REVISION}", lab.folder / "kept.db")
    shown = ("job_id", "status", "held", "command", "exit_code", "queued_at", "started_at")
    assert [[job[key] for key in shown] for job in lab.json("list")] == [
        [job[key] for key in shown] for job in before
    ]
    eventually(lambda: not files_with("of-the-completed", lab.home), "the secret to be erased")
    assert psutil.Process(main_pid(lab, running)).parent() == keeper
    lab.open_gate()
    lab.dibs("wait", waiting)
    assert lab.json("show", running)["exit_code"] == 7
    assert [lab.dibs("logs", job).stdout for job in ("done", running)] == [
        "kept\n",
        "before\nafter\n",
    ]

    lab.dibs("purge", "--all", "--force")
    eventually(lambda: not files_with("of-the-", lab.home), "every secret to be erased")

    # The copy is for going back, so the release too must hold what has run since.
    back = Lab(lab.folder / "back")
    try:
        back.home.mkdir()
        shutil.copy(copy, back.db)
        assert back.json("why", waiting, env=old)["reason"] == "held"
        back.dibs("server", "restart")
        assert "restored from a copy" in back.json("why", waiting)["message"]
        assert runs(lab) == {running: 1, waiting: 1}
    finally:
        back.close()
