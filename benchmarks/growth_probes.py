"""What `growth.py` measures, what it leaves out and why, and which probes may cost more at size.

A word in capitals stands for a thing that `growth_site.Things` gives. GET routes are not listed,
since each one that the server describes is called.
"""

import re
from collections.abc import Iterator

import click

from dibs.api import app, compat, dashboard, monitoring, v1
from dibs.cli.main import dibs
from dibs.slurm import COMMANDS as SLURM_COMMANDS


def _lines(text: str) -> list[str]:
    return re.split(" ; |\n", text.strip())


COMMANDS = _lines("""
list ; list GROUP ; list GROUP --sort index ; list GROUP --format csv ; list --status failed
status ; top --once ; show ENDED ; show GROUP ; why WAITING ; why GROUP ; logs ENDED ; logs GROUP
logs --tail 5 ENDED ; logs --grep none|0421 --tail 1 ENDED ; wait ENDED ; files ; open --no-browser
run --target local -- true ; submit --hold -- true ; submit --dry-run -- true ; retry CANCELLED
book -g 1 --for 1h --target local --detach ; exec RUNNING -- true ; requeue RUNNING
cancel WAITING
edit WAITING --retries 1 ; hold WAITING ; release HELD ; priority WAITING 20 ; delete -f CANCELLED
purge -f --older-than 300d ; slurm explain SCRIPT ; plan --live ; doctor ; usage ; audit
notify add HOOK --on evicted ; notify allow HOOK ; notify allowed ; notify clear ; notify list
notify disallow ALLOWANCE ; notify log ; notify remove DESTINATION ; notify retry
notify test DESTINATION ; limits ; limits set max_attempts=5 ; limits reset max_attempts
queue apply -f MANIFEST_FILE ; queue close QUEUE ; queue open QUEUE ; queue create NEW
queue delete QUEUE ; queue get QUEUE ; queue list ; whoami ; user add NEW ; user disable USER
user enable USER ; user import ROSTER_FILE ; user list ; user set USER --role lead ; team add NEW
team delete TEAM ; team list ; team set TEAM --queue q2 ; token create ; token list
token revoke TOKEN ; approval approve REQUEST ; approval list ; approval pending ; approval rules
approval reject REQUEST --reason no ; approval rules add provider replicate
approval rules delete RULE ; budget set --user USER --gpu-hours 9 ; budget list
budget delete BUDGET ; node add NEW ; node drain WORKER ; node resume WORKER ; node list
node remove -f WORKER ; node rotate-token WORKER ; server status ; server backup NEW
replay --history --since 1h ; user relink --all --force
""")
SLURM = _lines("""
sbatch --hold SCRIPT ; srun true ; salloc true ; squeue ; squeue -j NUMBER ; scancel NUMBER
sacct -X ; sacct -j NUMBER ; sinfo ; scontrol show job NUMBER ; scontrol hold NUMBER
sacctmgr show user ; sshare
""")
_OF_A_WORKER = """
POST {0} {{"name": "NEW"}} ; POST {0}/WORKER/token ; POST {0}/WORKER/drain
POST {0}/WORKER/resume ; DELETE {0}/WORKER"""
_OF_A_RULE = """
POST {0} {{"condition": "provider", "threshold": "replicate"}}
PATCH {0}/RULE {{"name": "NEW"}} ; DELETE {0}/RULE"""
_OF_A_REQUEST = """
POST {0}/approve ; POST {0}/reject {{"reason": "no"}}"""
# Each is made several times, on things of its own.
CHANGES = _lines(
    """
POST /api/v1/jobs SUBMISSION ; POST /api/v1/jobs DRY_RUN ; POST /api/queue/submit SUBMISSION
POST /api/v1/batches {"jobs": [SUBMISSION]} ; PATCH /api/v1/jobs/WAITING {"retries": 1}
POST /api/v1/jobs/WAITING/cancel ; POST /api/v1/jobs/RUNNING/requeue ; DELETE /api/v1/jobs/CANCELLED
POST /api/v1/jobs/CANCELLED/retry ; POST /api/v1/jobs/WAITING/hold ; POST /api/v1/jobs/HELD/release
POST /api/v1/jobs/WAITING/priority {"priority": 20} ; POST /api/v1/cancel {"jobs": ["WAITING"]}
POST /api/v1/purge {"older_than": "300d"} ; POST /api/v1/release-restored ; POST /api/v1/dispatch
POST /api/v1/files/release {"fetched": ["gone", 0]} ; POST /api/v1/reported {"through": 1}
POST /api/v1/queues {"manifest": "kind: Queue\\nmetadata: {name: NEW}"}
POST /api/v1/queues MANIFEST
POST /api/v1/queues/QUEUE/close ; POST /api/v1/queues/QUEUE/open ; DELETE /api/v1/queues/QUEUE
POST /api/v1/nodes/drain {"node": "w1"} ; POST /api/v1/nodes/resume {"node": "w1"}
POST /api/v1/nodes/NODE/gpus/INDEX/resume ; POST /api/v1/users {"name": "NEW"}
POST /api/v1/user-imports ROSTER ; PATCH /api/v1/users/USER {"disabled": true}
POST /api/v1/teams {"name": "NEW"} ; PUT /api/v1/teams/TEAM {"queue": "q2"}
DELETE /api/v1/teams/TEAM ; POST /api/v1/tokens ; DELETE /api/v1/tokens/TOKEN
POST /api/v1/session ; DELETE /api/v1/session ; POST /api/v1/dashboard/tickets
POST /api/v1/budgets {"user": "USER", "gpu_hours": 100} ; DELETE /api/v1/budgets/BUDGET
POST /api/v1/notify/destinations {"url": "HOOK", "on": ["evicted"]}
DELETE /api/v1/notify/destinations/DESTINATION ; POST /api/v1/notify/test {"url": "HOOK"}
DELETE /api/v1/notify/messages ; POST /api/v1/notify/messages/retry
POST /api/v1/notify/allowed {"pattern": "HOOK"} ; DELETE /api/v1/notify/allowed/ALLOWANCE
PATCH /api/v1/settings {"max_attempts": COUNT} ; DELETE /api/v1/settings/SETTING
POST /api/v1/dashboard/sweep-values {"lines": ["lr=1..9"]} ; POST /api/configs/CONFIG/validate
POST /api/queue/WAITING/cancel ; POST /api/queue/WAITING/priority {"priority": 20}
POST /api/queue/BLOCKED/approve ; POST /api/queue/BLOCKED/reject?reason=no
POST /api/queue/concurrency {"max_concurrent": COUNT} ; POST /api/queue/process
POST /api/queue/cleanup ; PUT /api/queue/polling/setting?enabled=true
DELETE /api/cloud/jobs/CANCELLED ; POST /api/cloud/jobs/WAITING/cancel
POST /api/cloud/jobs/CANCELLED/retry"""
    + "".join(map(_OF_A_WORKER.format, ("/api/v1/workers", "/api/admin/workers")))
    + "".join(map(_OF_A_RULE.format, ("/api/v1/approval-rules", "/api/approvals/rules")))
    + "".join(map(_OF_A_REQUEST.format, ("/api/v1/jobs/BLOCKED", "/api/v1/approvals/REQUEST")))
    + "".join(
        map(_OF_A_REQUEST.format, ("/api/approvals/REQUEST", "/api/approvals/requests/REQUEST"))
    )
)
# These are made once, in this order, after all else.
SWEEP_CHANGES = _lines("""
POST /api/v1/groups/GROUP/hold ; POST /api/v1/groups/GROUP/release
POST /api/v1/groups/GROUP/priority {"priority": 20}
PATCH /api/v1/groups/GROUP {"retries": 1, "env": {"SEED": "1"}}
POST /api/v1/cancel {"jobs": ["GROUP"]} ; POST /api/v1/groups/GROUP/retry
POST /api/v1/cancel {"jobs": ["GROUP"], "all": false} ; DELETE /api/v1/groups/GROUP
POST /api/v1/jobs ARRAY ; POST /api/v1/groups/BLOCKED_GROUP/approve
POST /api/v1/groups/BLOCKED_GROUP/reject {"reason": "no"}
""")

_NO_SIZE = "reads nothing of the server's"
_STREAM = "a stream, which costs by its bytes; see interactive.py"
UNPROBED = {
    "GET /api/v1/dashboard/changes": "never ends; see watching.py",
    "GET /api/v1/jobs/{job}/outputs/{name}": "sends one file of a cloud job",
    "POST /api/cloud/webhook/replicate": "needs Replicate's signature, and concerns one attempt",
    **dict.fromkeys(("dibs attach", "dibs forward", "dibs fetch"), _STREAM),
    "dibs discard": "needs a snapshot's files on a node; its route is probed",
    **dict.fromkeys(("dibs login", "dibs logout"), "writes the client's own file"),
    **dict.fromkeys(("dibs slurm install", "dibs completion", "dibs server unit"), _NO_SIZE),
    "dibs server certificate": _NO_SIZE,
    "dibs worker": "never ends; see workers.py",
    **dict.fromkeys(
        ("dibs server run", "dibs server start", "dibs server restart", "dibs server stop"),
        "measured as the server's start",
    ),
    "dibs server copy-db": "needs PostgreSQL, and copies every row once",
}

# Probes whose answer does not grow, but whose work must go through what grew: for each dimension,
# a pattern and why.
_START = {"^the server's start$": "loads it"}
_ALL_OF_THE_DATABASE = {"server backup": "copies it"}
GOES_THROUGH = {
    "jobs": {
        r"usage|timeline|digest|page /(queues)?$": "adds up or ranks the jobs of a period",
        r"\bq=": "a search for text inside words has no index",
        "replay": "replays them",
        **_START,
        **_ALL_OF_THE_DATABASE,
    },
    "sweep": {
        r"^(POST|PATCH|DELETE).*(GROUP|ARRAY)": "changes each of its jobs",
        r"^(squeue|sacct -X)$": "an array's one line has the indices of its jobs that stand alike",
        r"--sort|results|page /jobs/GROUP": "sorts it, or finds its table's columns",
        r"\bq=": "a search for text inside words has no index",
        **_START,
        **_ALL_OF_THE_DATABASE,
    },
    "ended_sweep": {
        r"usage|timeline|page /queues$": "adds up the jobs of a period",
        "budget set": "the first budget of a period adds up what has been used in it",
        "replay": "replays them",
        **_ALL_OF_THE_DATABASE,
    },
    "environment": {},
    "queues": {
        "MANIFEST": "reads each of them",
        r"^(POST|DELETE) /api/v1/queues|queue (close|open|create|delete)": "shares all anew",
        **_START,
    },
    "users": {r"ROSTER": "reads each of them", **_START},
    "nodes": _START,
    "log": {"--grep": "searches it"},
}


def unaccounted() -> list[str]:
    """Returns the routes and commands that have neither a probe nor a reason, and stale reasons."""
    every = {*_routes(), *_commands(dibs, "dibs"), *SLURM_COMMANDS}
    probed = {route for route in every if route.startswith("GET ")}
    probed |= {line.split()[0] for line in SLURM}
    for line in COMMANDS:
        probed.add(max((c for c in every if f"dibs {line} ".startswith(f"{c} ")), key=len))
    shapes = {
        re.sub(r"/[A-Z_]+\b", "/{}", re.match(r"\S+ [^ ?]+", line)[0])
        for line in CHANGES + SWEEP_CHANGES
    }
    probed |= {route for route in every if re.sub(r"{\w+}", "{}", route) in shapes}
    return sorted((every - probed - UNPROBED.keys()) | (UNPROBED.keys() - every))


def _routes() -> Iterator[str]:
    for routes in (app.routes, monitoring.routes, *v1.ROUTES, *dashboard.ROUTES, *compat.ROUTES):
        for handler in routes.handlers:
            for path in handler.paths:
                shown = re.sub(r":\w+}", "}", path)
                yield from (f"{method} {shown}" for method in handler.http_methods)


def _commands(command: click.Command, name: str) -> Iterator[str]:
    if not isinstance(command, click.Group) or command.invoke_without_command:
        yield name
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from _commands(command.get_command(context, word), f"{name} {word}")
