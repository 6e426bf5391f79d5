"""Every route, called by every kind of caller, against a written table of who may."""

import re
from itertools import count

import httpx
import pytest

from tests.support.receivers import Hooks
from tests.support.team import team_lab

# The least role that may call each route. `owner` is the job's owner or an admin, `reader` is its
# owner or a lead, and `holder` is the token's or the destination's user, or an admin.
# `signature` takes no token at all.
TABLE = """
anyone     GET /healthz, GET /readyz
viewer     GET /metrics
viewer     GET /api/v1/openapi.json, GET /api/v1/server, GET /api/v1/status, GET /api/v1/settings
admin      PATCH /api/v1/settings, DELETE /api/v1/settings/{name}
researcher POST /api/v1/jobs, POST /api/v1/batches, POST /api/queue/submit
viewer     GET /api/v1/jobs, POST /api/v1/purge, POST /api/v1/release-restored
viewer     GET /api/v1/files, POST /api/v1/files/release
viewer     GET /api/v1/queue-rows
viewer     GET /api/v1/ends, GET /api/v1/unreported, POST /api/v1/reported
reader     GET /api/v1/outcome
reader     GET /api/v1/lookup, GET /api/v1/jobs/{job}, GET /api/v1/jobs/{job}/why
reader     GET /api/v1/jobs/{job}/wait, GET /api/v1/jobs/{job}/logs
reader     GET /api/v1/jobs/{job}/outputs/{name}
owner      POST /api/v1/jobs/{job}/cancel, POST /api/v1/cancel, POST /api/v1/jobs/{job}/retry
owner      POST /api/v1/jobs/{job}/hold, POST /api/v1/jobs/{job}/release, DELETE /api/v1/jobs/{job}
lead       POST /api/v1/jobs/{job}/priority, POST /api/v1/groups/{group}/priority
owner      POST /api/v1/jobs/{job}/requeue
owner      PATCH /api/v1/jobs/{job}, PATCH /api/v1/groups/{group}
viewer     GET /api/v1/jobs-and-groups, GET /api/v1/briefs, GET /api/v1/queue-choices
viewer     GET /api/v1/dashboard/viewer, POST /api/v1/dashboard/tickets
viewer     GET /api/v1/dashboard/changes, GET /api/v1/dashboard/jobs, GET /api/v1/dashboard/digest
viewer     GET /api/v1/dashboard/gpus, GET /api/v1/dashboard/quotas
viewer     POST /api/v1/dashboard/sweep-values
viewer     GET /api/v1/dashboard/timeline, GET /api/v1/dashboard/usage
reader     GET /api/v1/dashboard/jobs/{job}, GET /api/v1/dashboard/jobs/{job}/log
reader     GET /api/v1/find, GET /api/v1/groups/{group}, GET /api/v1/groups/{group}/wait
reader     GET /api/v1/groups/{group}/table, GET /api/v1/dashboard/groups/{group}/results
owner      POST /api/v1/groups/{group}/hold, POST /api/v1/groups/{group}/release
owner      POST /api/v1/groups/{group}/retry, DELETE /api/v1/groups/{group}
lead       POST /api/v1/jobs/{job}/approve, POST /api/v1/jobs/{job}/reject
lead       POST /api/v1/groups/{group}/approve, POST /api/v1/groups/{group}/reject
viewer     GET /api/v1/queues, GET /api/v1/queues/{name}, GET /api/v1/queues/{name}/manifest
admin      POST /api/v1/queues, DELETE /api/v1/queues/{name}
admin      POST /api/v1/queues/{name}/open, POST /api/v1/queues/{name}/close
lead       GET /api/v1/plan, GET /api/v1/scenario, GET /api/v1/history
viewer     GET /api/v1/me, POST /api/v1/session, DELETE /api/v1/session
viewer     GET /api/v1/tokens, POST /api/v1/tokens
holder     DELETE /api/v1/tokens/{token_id}
lead       GET /api/v1/users, GET /api/v1/teams
admin      POST /api/v1/users, PATCH /api/v1/users/{name}, POST /api/v1/user-imports
admin      POST /api/v1/teams, PUT /api/v1/teams/{name}, DELETE /api/v1/teams/{name}
viewer     GET /api/v1/budgets, GET /api/v1/usage
admin      POST /api/v1/budgets, DELETE /api/v1/budgets/{budget_id}, GET /api/v1/audit
researcher POST /api/v1/notify/destinations, POST /api/v1/notify/test
holder     DELETE /api/v1/notify/destinations/{destination_id}
viewer     GET /api/v1/notify/destinations, GET /api/v1/notify/allowed
viewer     GET /api/v1/notify/messages, DELETE /api/v1/notify/messages
viewer     POST /api/v1/notify/messages/retry
admin      POST /api/v1/notify/allowed, DELETE /api/v1/notify/allowed/{entry_id}
viewer     GET /api/v1/queue-order, GET /api/v1/load, GET /api/v1/approvals
admin      POST /api/v1/dispatch
viewer     GET /api/v1/configs/{name}, GET /api/v1/configs/{name}/check
lead       POST /api/v1/approvals/{request_id}/approve, POST /api/v1/approvals/{request_id}/reject
lead       GET /api/v1/approval-rules, GET /api/v1/approval-rules/{rule_id}
admin      POST /api/v1/approval-rules, PATCH /api/v1/approval-rules/{rule_id}
admin      DELETE /api/v1/approval-rules/{rule_id}
admin      GET /api/v1/workers, POST /api/v1/workers, DELETE /api/v1/workers/{worker_id}
admin      POST /api/v1/workers/{worker_id}/token, POST /api/v1/workers/{worker_id}/drain
admin      POST /api/v1/workers/{worker_id}/resume
admin      POST /api/v1/nodes/drain, POST /api/v1/nodes/resume
viewer     GET /api/queue, GET /api/queue/stats, GET /api/queue/me
lead       GET /api/queue/user/{user_id}, POST /api/queue/{job_id}/priority
reader     GET /api/queue/position/{job_id}
owner      POST /api/queue/{job_id}/cancel
admin      POST /api/queue/{job_id}/approve, POST /api/queue/{job_id}/reject
viewer     GET /api/queue/concurrency, GET /api/queue/polling/status
admin      POST /api/queue/concurrency, PUT /api/queue/polling/setting
admin      POST /api/queue/process, POST /api/queue/cleanup
viewer     GET /api/cloud/jobs
reader     GET /api/cloud/jobs/{job_id}, GET /api/cloud/jobs/{job_id}/logs
reader     GET /api/cloud/jobs/{job_id}/logs/stream
owner      DELETE /api/cloud/jobs/{job_id}, POST /api/cloud/jobs/{job_id}/cancel
owner      POST /api/cloud/jobs/{job_id}/retry
signature  POST /api/cloud/webhook/replicate
viewer     GET /api/configs/{name}, POST /api/configs/{name}/validate, GET /api/system/status
viewer     GET /api/approvals/me, GET /api/v1/nodes
admin      GET /api/admin/workers, POST /api/admin/workers, DELETE /api/admin/workers/{worker_id}
admin      POST /api/admin/workers/{worker_id}/token, POST /api/admin/workers/{worker_id}/drain
admin      POST /api/admin/workers/{worker_id}/resume, POST /api/v1/nodes/{node}/gpus/{index}/resume
lead       GET /api/approvals, GET /api/approvals/requests
lead       POST /api/approvals/{request_id}/approve, POST /api/approvals/{request_id}/reject
lead       POST /api/approvals/requests/{request_id}/approve
lead       POST /api/approvals/requests/{request_id}/reject
lead       GET /api/approvals/rules, GET /api/approvals/rules/{rule_id}
admin      POST /api/approvals/rules, PATCH /api/approvals/rules/{rule_id}
admin      DELETE /api/approvals/rules/{rule_id}
"""
WHO_MAY = {
    route: line.split()[0]
    for line in TABLE.strip().splitlines()
    for route in line.split(maxsplit=1)[1].split(", ")
}
# `researcher` owns the jobs and the tokens, and `colleague` is another in the same team.
ALLOWED = {
    "viewer": {"viewer", "colleague", "researcher", "lead", "admin"},
    "researcher": {"colleague", "researcher", "lead", "admin"},
    "reader": {"researcher", "lead", "admin"},
    "owner": {"researcher", "admin"},
    "holder": {"researcher", "admin"},
    "lead": {"lead", "admin"},
    "admin": {"admin"},
    "signature": set(),
}
SHUT_OUT = ("nobody", "disabled", "revoked", "worker")
ALLOWED["anyone"] = {*ALLOWED["viewer"], *SHUT_OUT}
ENVIRONMENT_SECRET = "an-environment-secret"


class Walk:
    """Makes a request that would succeed, on things of its own, for whoever may make it."""

    def __init__(self, lab, hooks):
        self.lab, self._names = lab, (f"n{n}" for n in count())
        roles = {role: role for role in ("viewer", "researcher", "lead", "admin")}
        roles |= {"colleague": "researcher", "disabled": "admin", "revoked": "admin"}
        self.people = {name: lab.add_user(name, role, team="t") for name, role in roles.items()}
        self.people["nobody"] = lab.holding(None)
        self.people["worker"] = lab.holding(lab.post("/api/admin/workers", {"name": "w"})["token"])
        lab.call("PATCH", "/api/v1/users/disabled", {"disabled": True})
        (token,) = lab.get("/api/v1/tokens", user="revoked")["tokens"]
        lab.call("DELETE", f"/api/v1/tokens/{token['id']}")
        lab.write_config("c", dict.fromkeys(("hf_token", "token", "wandb_key"), ENVIRONMENT_SECRET))
        self.owner = self.people["researcher"]
        self.paths = lab.get("/api/v1/openapi.json")["paths"]
        self._hook = {"url": hooks.url(ENVIRONMENT_SECRET), "on": ["evicted"]}
        self._allowance = {"pattern": hooks.url()}
        lab.post("/api/v1/notify/allowed", self._allowance)

    def request(self, route):
        method, path = route.split()
        name, job = next(self._names), self._job(route) if re.search("{job|{group", path) else None
        values = {"job": job, "job_id": job, "group": f"g{job}", "user_id": self.owner.id}
        for key in set(re.findall(r"{(\w+)}", path)) - values.keys():
            values[key] = self._thing(key, path, name)
        if path in ("/api/v1/lookup", "/api/v1/find", "/api/v1/outcome", "/api/v1/cancel"):
            job = self._job(route)
        submission = {"command": ["true"], "cwd": "/", "env": {"KEY": ENVIRONMENT_SECRET}}
        bodies = {
            "{job}": {"retries": 1},
            "{group}": {"retries": 1},
            "/priority": {"priority": 40},
            "/v1/cancel": {"jobs": [job]},
            "/reported": {"through": 0},
            "/files/release": {"fetched": ["no-such-tree", 0]},
            "/v1/jobs": submission,
            "/submit": submission,
            "/batches": {"jobs": [submission]},
            "/queues": {"manifest": f"kind: Queue\nmetadata: {{name: {name}}}"},
            "/users": {"name": name},
            "/user-imports": {"csv": f"name\n{name}"},
            "/teams": {"name": name},
            "/workers": {"name": name},
            "/nodes/drain": {"node": "w"},
            "/nodes/resume": {"node": "w"},
            "/destinations": self._hook,
            "/notify/test": {"url": self._hook["url"]},
            "/allowed": self._allowance,
            "/budgets": {"user": "viewer", "usd": 1},
            "rules": {"condition": "provider", "threshold": "replicate"},
        }
        body = next((body for end, body in bodies.items() if path.endswith(end)), {})
        known = {"job": job, "name": job, "timeout": 0, "reason": "no", "enabled": "true"}
        if path == "/api/v1/ends":
            known["jobs"] = "00000000"
        taken = self.paths[path][method.lower()].get("parameters", [])
        names = {each["name"] for each in taken if each["in"] == "query"}
        query = {name: value for name, value in known.items() if name in names}
        return {"method": method, "url": path.format(**values), "json": body, "params": query}

    def _job(self, route):
        blocked = route.endswith(("approve", "reject"))
        options = {"env": {"KEY": ENVIRONMENT_SECRET}, "requires_approval": blocked}
        options["array"] = "0" if "{group}" in route else None
        job = self.owner.submit("true", target="worker", **options)
        if route.startswith("DELETE") or route.endswith(("retry", "stream")):
            self.owner.cancel(job)
        return job

    def _thing(self, key, path, name):
        lab = self.lab
        if key == "token_id":
            return self.owner.post("/api/v1/tokens")["id"]
        if key == "destination_id":
            return self.owner.post("/api/v1/notify/destinations", self._hook)["id"]
        if key == "entry_id":
            return lab.post("/api/v1/notify/allowed", {"pattern": "json://127.0.0.1"})["id"]
        if key == "worker_id":
            return lab.post("/api/admin/workers", {"name": name})["worker_id"]
        if key == "node":
            return lab.get("/api/v1/nodes")["nodes"][0]["name"]
        if key == "index":
            return 0
        if key == "budget_id":
            return lab.budget(user="viewer", usd=1)["id"]
        if key == "rule_id":
            return lab.rule("provider", "replicate")["id"]
        if key == "request_id":
            return lab.job(self._job("approve"))["approval_id"]
        if "/queues" in path:
            lab.post("/api/v1/queues", {"manifest": f"kind: Queue\nmetadata: {{name: {name}}}"})
        elif "/users" in path or "/teams" in path:
            lab.post(path.removesuffix("/{name}"), {"name": name})
        return "c" if "/configs" in path else "preemption" if "/settings" in path else name


def send(client, request):
    """Of the stream that never ends, only the start."""
    with client.stream(**request) as reply:
        if request["url"].endswith("/changes"):
            return httpx.Response(reply.status_code, content=next(reply.iter_bytes()))
        reply.read()
        return reply


@pytest.fixture(scope="module")
def walk(new_shared_database):
    with team_lab(new_shared_database()) as lab, Hooks() as hooks:
        yield Walk(lab.start(), hooks)


def test_every_route_lets_in_exactly_those_whom_the_table_names(walk):
    routes = {f"{method.upper()} {path}" for path in walk.paths for method in walk.paths[path]}
    assert routes == WHO_MAY.keys()
    secrets = [ENVIRONMENT_SECRET, *filter(None, (p.token for p in walk.people.values()))]
    wrong = []
    for route in sorted(routes):
        rule, request = WHO_MAY[route], walk.request(route)
        # Those who are refused come first, and share one request: they must leave it as it was.
        for name in sorted(walk.people, key=ALLOWED[rule].__contains__):
            reply = send(walk.people[name].http, request)
            expected = (401,) if name in SHUT_OUT or rule == "signature" else (403,)
            if name in ALLOWED[rule]:
                expected, request = (200, 201), walk.request(route)
                if "has no output file" in reply.text:  # only a cloud job has any
                    continue
                if "only a running job" in reply.text:  # these jobs wait for a worker
                    continue
            if reply.status_code not in expected or '"success":false' in reply.text:
                wrong.append((route, name, reply.status_code, reply.text[:200]))
            assert not [secret for secret in secrets if secret in reply.text], (route, name)
    assert wrong == []
    trail = str(walk.lab.get("/api/v1/audit", limit=1000)) + walk.lab.server_output
    assert not [secret for secret in secrets if secret in trail]


def test_the_role_is_checked_before_the_request_is_read(walk):
    reply = walk.people["lead"].http.post("/api/v1/users", content=b"not json")
    assert (reply.status_code, "takes an admin" in reply.text) == (403, True)


def test_a_batch_of_cancels_with_one_foreign_job_cancels_none(walk):
    lead = walk.people["lead"]
    own, foreign = (person.submit("true", target="worker") for person in (lead, walk.owner))
    lead.post("/api/v1/cancel", {"jobs": [own, foreign]}, expect=403)
    assert (lead.status(own), lead.status(foreign)) == ("pending", "pending")
