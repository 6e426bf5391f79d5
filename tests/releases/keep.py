"""Keeps a small database as this version makes it, and what a server answers about it.

.venv/bin/python -m tests.releases.keep
"""

import json
import shutil
import tempfile
from pathlib import Path

from dibs.control.jobs import actions, approvals
from dibs.control.nodes import worker_admin
from dibs.control.people import users
from dibs.control.policy import approval_rules, budgets, server_settings
from dibs.control.queues import apply
from dibs.manifests.queues import read_manifests
from dibs.model.backend_messages import ErrorLine
from dibs.model.notifications import Destination
from dibs.store.schema import REVISION
from dibs.store.sqlite.files import copy_database
from tests.support.rig import Rig
from tests.support.team import team_lab

HERE = Path(__file__).parent
_PATHS = ("users", "teams", "budgets", "usage", "audit", "queues/vision/manifest", "settings")
_OTHER_PATHS = ("/api/approvals", "/api/approvals/rules", "/api/admin/workers")
# These follow from the day or the machine on which it is opened.
_NOT_STORED = {
    *("log_path", "hardware_type", "estimated_wait_seconds", "rank", "expires_at", "since"),
    *("until", "period_start", "period_end", "used", "left", "cpu_job_max_concurrent"),
}
_MANIFEST = "kind: Queue\nmetadata: {name: vision}\nspec: {deserved: {nvidia.com/gpu: 2}}"


def answers(lab, ids):
    paths = [*(f"/api/v1/{path}" for path in _PATHS), *_OTHER_PATHS]
    paths += ["/api/v1/notify/destinations?everyone=true", *(f"/api/v1/jobs/{job}" for job in ids)]
    replies = {path: lab.http.get(path).raise_for_status() for path in paths}
    return {
        path: reply.text if "manifest" in path else json.loads(reply.text, object_hook=_stored)
        for path, reply in replies.items()
    }


def _stored(fields):
    if fields.get("id") == 1 and "role" in fields:  # the owner is whoever runs the server
        return {}
    return {name: value for name, value in fields.items() if name not in _NOT_STORED}


def open_copy(lab, database):
    lab.home.mkdir(mode=0o700)
    shutil.copy(database, lab.home / "dibs.db")
    return start(lab)


def start(lab):
    return lab.start(gpus="a100:2", env={"DIBS_LOCAL_JOB_MAX_CONCURRENT": "none"})


def _fill(rig):
    """Returns the token of the user whose jobs these are, and their ids."""
    rig.run(apply.apply, read_manifests(_MANIFEST, "-"), False)
    rig.run(server_settings.change_settings, {"max_attempts": 5, "cancel_settle_seconds": 0})
    user, token, _ = rig.run(users.add_user, users.NewUser("researcher-1", "researcher", "lab"))
    rig.run(budgets.set_budget, budgets.BudgetForm(team="lab", gpu_hours=500))
    rig.run(
        approval_rules.add_rule,
        approval_rules.RuleForm(condition="provider", threshold="replicate"),
    )
    rig.run(worker_admin.add, worker_admin.NewWorker(name="worker-1"))
    options = {"cwd": "/", "queue": "vision", "env": {"GREETING": "grüß {lr}"}}
    command = ["sh", "-c", 'echo "$GREETING"']
    group, ids = rig.sweep(user, command, sweep={"lr": [1, 2]}, gpus=1, max_parallel=1, **options)
    ends = [{"result": b'{"loss": 0.25, "val": {"top": NaN}}'}]
    ends += [{"exit_code": 3, "error_line": ErrorLine("KeyError: 'größe'", is_fatal=True)}]
    for job, facts in zip(ids, ends, strict=True):
        rig.wait(600)
        rig.end(job, **facts)
    ids.append(rig.submit(user, gpus=0.25, **options))
    rig.wait(600)
    rig.end(ids[-1])
    batch = {"script": "echo grüß\n", "annotations": {"slurm.account": "lab"}, "hold": True}
    batch |= {"output": "{name}-{group_number}_{index}.out", "after_failed": [ids[1]]}
    batch |= {"time_limit": "1h", "warn_signal": "USR1", "warn_before": "2m", "name": "batch"}
    ids += rig.sweep(user, ["sh", "{script}"], array="4,9", cwd="/", **batch)[1]
    ids.append(rig.submit(user, after=[group], **options))
    ids.append(rig.submit(user, requires_approval=True, **options))
    rig.run(approvals.reject, rig.job(ids[-1]).approval_id, "not now")
    ids.append(rig.submit(user, window="22:00-07:00", timezone="Europe/Paris", at="+1h", **options))
    rig.run(actions.set_held, ids[-1], True)
    _, held = rig.sweep(user, command, sweep={"lr": [3]}, gpus=1, at="+1s", name="held", **options)
    rig.run(actions.set_held, held[0], True)
    url = "json://localhost:1/hook"
    destination = Destination(id=1, url=url, shown="json://localhost", user_id=2)
    rig.do(lambda state: state.outbox.destinations.put(1, destination))
    return token, ids + held


def keep():
    database = HERE / f"{REVISION}.db"
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), "a100:2", db=f"{folder}/dibs.db")
        rig.clock.wall_time = 1_790_000_000.0
        token, ids = _fill(rig)
        copy_database(rig.db, str(database), overwrite=False)
    with team_lab(None) as lab:
        kept = {"token": token, "ids": ids, "answers": answers(open_copy(lab, database), ids)}
    database.chmod(0o644)
    database.with_suffix(".json").write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    keep()
