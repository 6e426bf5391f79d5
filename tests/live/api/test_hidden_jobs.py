"""Under `job_visibility=own`, no route that a researcher can call tells of another's job."""

import re

import pytest

from tests.live.api.test_permissions import WHO_MAY, send
from tests.support.lab import eventually
from tests.support.team import team_lab
from tests.support.workers import join

OTHERS = "someone else's job"
# They would end the session, or the jobs, that the other routes are asked about.
LAST = ("DELETE", "/cancel", "/purge")


@pytest.fixture(scope="module")
def lab(new_shared_database):
    """Bob's jobs have drained a worker and evicted Ada's, and now one keeps hers waiting."""
    with team_lab(new_shared_database()) as lab:
        lab.start().limits(preemption=True)
        ada, bob = lab.add_user("ada"), lab.add_user("bob")
        lab.ada, lab.newcomer, secret = ada, lab.add_user("cy"), {"name": "hidden-name"}
        join(lab, "flaky", gpus=None)
        lab.hidden = [
            bob.submit("hidden-command", cwd="/not/mounted", target="worker", **secret)
            for _ in range(3)
        ]
        for job in lab.hidden:
            lab.wait(job)
        lab.wait(evicted := ada.gated(gpus=4, grace=0), "running")
        holder = bob.gated("hidden-command", gpus=4, time_limit="1h", **secret)
        lab.post(f"/api/v1/jobs/{holder}/priority", {"priority": 50})
        lab.wait(holder, "running")
        lab.hidden += [holder, bob.submit("hidden-command", array="0-1", requires_approval=True)]
        lab.evicted, lab.group = evicted, "g" + ada.submit("true", array="0-1", gpus=1)
        lab.limits(job_visibility="own")
        yield lab


def test_reasons_stories_forecasts_and_errors_say_that_it_is_someone_elses(lab):
    ada = lab.ada
    eventually(lambda: f"when {OTHERS} reaches its time" in ada.dibs("why", lab.evicted).stdout)
    wide = {"env": {"COLUMNS": 300}}
    for words, code, said in [
        (("why", lab.evicted), 0, f"held by {OTHERS}"),
        (("show", lab.evicted), 0, f"evicted for {OTHERS}:"),
        (("submit", "-g", 1, "--no-wait", "--", "true"), 1, f"held by {OTHERS}"),
        (("status",), 0, OTHERS),
        (("top",), 0, "someone else's"),
    ]:
        done = ada.dibs(*words, code=code, **wide)
        assert said in done.stdout + done.stderr, words
        assert not re.search("|".join(["bob", *lab.hidden]), done.stdout + done.stderr), words
    assert "someone else's" in lab.newcomer.dibs("list").stdout
    assert lab.hidden[3] in lab.dibs("why", lab.evicted).stdout
    runs = lab.newcomer.get("/api/v1/dashboard/timeline")["runs"]
    assert [run["title"] for run in runs] == ["Someone else's job"] * 2


def test_no_reply_holds_a_hidden_jobs_id_name_or_command(lab):
    paths = lab.get("/api/v1/openapi.json")["paths"]
    submission = {"command": ["true"], "gpus": 1}
    bodies = [{}, submission, submission | {"dry_run": True}, submission | {"no_wait": True}]
    bodies += [{"jobs": [submission]}, {"jobs": [lab.evicted]}, {"retries": 1}]
    secrets, answered = "|".join([*lab.hidden, "hidden-name", "hidden-command"]), set()
    for route in sorted(WHO_MAY, key=lambda route: any(mark in route for mark in LAST)):
        method, path = route.split()
        if path.endswith("/stream") or "webhook" in path:  # a log without end; no user's route
            continue
        own = {"job": lab.evicted, "job_id": lab.evicted, "group": lab.group, "name": "default"}
        url = re.sub(r"{(\w+)}", lambda key, own=own: own.get(key[1], "1"), path)
        known = {"job": lab.evicted, "name": lab.evicted, "timeout": 0}
        known |= {"include_completed": True, "include_allocation": True}
        taken = {each["name"] for each in paths[path][method.lower()].get("parameters", [])}
        query = {k: v for k, v in known.items() if k in taken and f"{{{k}}}" not in path}
        for body in [None] if method in ("GET", "DELETE") else bodies:
            request = {"method": method, "url": url, "json": body, "params": query}
            reply = send(lab.ada.http, request)
            assert not re.search(secrets, reply.text), (route, reply.text)
            if OTHERS in reply.text:
                answered.add(route)
    assert {"GET /api/v1/nodes", "POST /api/queue/submit", "GET /api/queue/me"} <= answered
