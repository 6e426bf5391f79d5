"""schemathesis on every route of a private server that can start no job.

No reply may be a 5xx or differ from the OpenAPI document, and the server may log no traceback.
Run it only through its confinement:

    tests/checks/fuzz-routes [--examples 50] [--seed 0] [--only REGEX]
"""

import argparse
import os
import random
import re
import sys
from collections import Counter
from contextlib import suppress

import hypothesis
import requests
import schemathesis
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.support.lab import ROOT
from tests.support.team import team_lab

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
MANIFEST = (ROOT / "examples/two-teams.yaml").read_text()
WAITS = {"command": ["true"], "target": "worker"}  # and no worker ever joins
# What a body needs beside whatever is made up, by the end of its path.
NEEDED = {
    "/jobs": WAITS,
    "/submit": WAITS,
    "/budgets": {"user": "ada", "gpu_hours": 1, "per": "day", "action": "warn"},
    "/reject": {"reason": "no"},
    "/rules": {"name": "fresh", "condition": "daily_jobs_exceed", "threshold": 10**6},
    "-rules": {"name": "fresh", "condition": "daily_jobs_exceed", "threshold": 10**6},
    "/v1/cancel": {"all": True},
    "/nodes/drain": {"all": True},
    "/nodes/resume": {"all": True},
    "/files/release": {"discard": "last"},
    "/user-imports": {"csv": "name,role,team\neve,lead,lab\n"},
    "/jobs/{job}": {"name": "fresh"},
    "/groups/{group}": {"max_parallel": 2},
}
# Made-up values seldom get past a route's first check, so these are mixed in, by the field's name.
LIKELY = {
    "name": ["vision", "ada", "lab", "spare", "train", "fresh", "max_attempts"],
    "queue": ["vision", "speech"],
    "user": ["ada"],
    "team": ["lab"],
    "role": ["viewer", "lead"],
    "manifest": [MANIFEST],
    "status": ["pending", "cancelled"],
    "timezone": ["Europe/Paris"],
    "gpus": [1, "a100:2"],
    "time_limit": ["2h"],
    "priority": [30],
    "at": ["22:00", "+1h"],
    "window": ["22:00-07:00"],
    "memory": ["1Gi"],
    "max_parallel": [2],
    "threshold": [5],
    "pattern": ["json://127.0.0.1:9"],
    "config_name": ["train"],
    "action": ["warn", "approve"],
    "condition": ["daily_jobs_exceed", "cost_exceeds"],
    "since": ["1d", "2026-01-01"],
    "url": ["json://127.0.0.1:9/"],
    "worker_type": ["persistent"],
    "duration": ["2h"],
    "gpu": [0],
    "index": [0],
    "one_at_a_time": [True],
    "warn_signal": ["USR1"],
    "output": ["{number}.out"],
    "script": ["#!/bin/sh\n"],
    "gpu_share": ["5GB"],
    "sort": ["index", "-result.loss"],
}
ODD = [0, -1, 2**31, 2**63, 10**30, 1e308, 1e-9, "", "\0", "9" * 400, "1e999", "nan", "²", "0s"]
ODD += ["9999-12-31T23:59:59-23:59", "0001-01-01", "3650d", "{a}", "\U0010ff80", "\x1b[2J"]


class Fuzzer:
    def __init__(self, lab, seed):
        self.lab, self.chance, self.likely = lab, random.Random(seed), dict(LIKELY)
        self.session, self.tokens = requests.Session(), []
        self.statuses, self.failures = Counter(), {}
        lab.add_user("ada", team="lab")
        lab.write_config("train", {"--output_dir": "out"})
        self.node = lab.get("/api/v1/status")["local"]["node"]
        self.settings = lab.get("/api/v1/settings")

    def furnish(self):
        """Before each route, since the last may have removed or forbidden anything."""
        lab = self.lab

        def attempt(method, path, body=None):
            return lab.http.request(method, path, json=body).json()

        for name, value in lab.get("/api/v1/settings").items():
            if value != self.settings[name]:
                attempt("DELETE", f"/api/v1/settings/{name}")
        for path in ("/api/v1/tokens", "/api/v1/budgets", "/api/approvals/rules"):
            for each in lab.get(path)[path.rpartition("/")[2]]:
                if not each.get("revoked_at"):
                    attempt("DELETE", f"{path}/{each['id']}")
        rule = lab.rule("daily_jobs_exceed", 10**6)
        budget = lab.budget(user="ada", gpu_hours=100, per="day", action="warn")
        self.likely |= {"rule_id": [rule["id"]], "budget_id": [budget["id"]]}
        attempt("POST", "/api/v1/nodes/resume", {"all": True})
        attempt("POST", "/api/v1/teams", {"name": "spare"})
        attempt("PATCH", "/api/v1/users/ada", {"disabled": False, "role": "researcher"})
        attempt("POST", "/api/v1/queues", {"manifest": MANIFEST})
        worker = attempt("POST", "/api/admin/workers", {"name": f"box{self.chance.random()}"[:12]})
        extras = [{}, {}, {"requires_approval": True}, {"array": "1-3"}, {"array": "1-3"}]
        extras += [{"array": "1-2", "requires_approval": True}]
        jobs = [lab.post("/api/v1/jobs", WAITS | extra) for extra in extras]
        lab.post("/api/v1/cancel", {"jobs": [jobs[0]["job_id"], jobs[3]["group_id"]]})
        ids = [job["job_id"] for job in jobs]
        self.likely |= dict.fromkeys(("job", "job_id", "before"), ids)
        self.likely |= dict.fromkeys(("jobs", "after", "after_any"), (ids[:2], ids[2:]))
        self.likely["group"] = [job["group_id"] for job in jobs if job["group_id"]]
        self.likely["request_id"] = [jobs[2]["approval_id"]]
        self.likely["name"] = [*LIKELY["name"], ids[1]]
        self.likely |= {"node": [self.node], "discard": ids, "after_failed": [ids[:1]]}
        self.likely["worker_id"] = [worker.get("worker_id", "none")]
        self.tokens = [lab.post("/api/v1/tokens", form)["token"] for form in ({}, {"user": "ada"})]

    def steer(self, fields):
        for name, value in fields.items():
            luck = self.chance.random()
            if luck < 0.6 and (name in self.likely or name.endswith("_id")):
                fields[name] = self.chance.choice(self.likely.get(name, [1, 2, 3]))
            elif luck > 0.85 and not isinstance(value, dict | list | bool):
                fields[name] = self.chance.choice(ODD)

    def send(self, case):
        for fields in (case.path_parameters, case.query, case.body):
            if isinstance(fields, dict):
                self.steer(fields)
        if "" in (case.path_parameters or {}).values():  # that would be another route
            return None
        if isinstance(case.body, dict) and len(case.body) > 4 and self.chance.random() < 0.7:
            case.body = dict(self.chance.sample(list(case.body.items()), self.chance.randint(1, 4)))
        for ending, needed in NEEDED.items():
            if isinstance(case.body, dict) and case.path.endswith(ending):
                kept = self.chance.sample(list(case.body.items()), min(len(case.body), 1))
                case.body = needed | self.chance.choice([case.body, dict(kept)])
        if isinstance(case.body, dict) and case.path.endswith("/batches"):
            jobs = case.body.get("jobs")
            some = jobs[:3] if isinstance(jobs, list) else []
            case.body = {"jobs": [WAITS | job if isinstance(job, dict) else WAITS for job in some]}
        if case.path.endswith("/wait") and self.chance.random() < 0.9:
            case.query = {**(case.query or {}), "timeout": 0}
        token = self.tokens[self.chance.random() < 0.2]
        request = case.as_transport_kwargs(self.lab.url)
        request["headers"] = {
            name: value
            for name, value in request["headers"].items()
            if name.lower() not in ("authorization", "x-api-key")
        } | {"authorization": f"Bearer {token}"}
        may_wait = case.path.endswith(("/wait", "/logs", "/stream", "/changes"))
        try:
            reply = self.session.request(
                **request, stream=True, allow_redirects=False, timeout=1 if may_wait else 60
            )
        except requests.Timeout:
            return None if may_wait else self.fail(case, "no answer in a minute")
        except (ValueError, UnicodeError):  # HTTP cannot carry it
            return None
        except requests.ConnectionError as error:
            return self.fail(case, f"the connection broke: {error}")
        with reply:
            self.statuses[case.operation.label, reply.status_code] += 1
            if not (may_wait and reply.ok and "content-length" not in reply.headers):
                self.judge(case, reply)
        return self.furnish() if reply.status_code == 401 and "webhook" not in case.path else None

    def judge(self, case, reply):
        try:
            case.validate_response(reply, checks=CHECKS)
        except BaseExceptionGroup as failures:
            self.fail(case, "; ".join(str(each)[:400] for each in failures.exceptions))

    def fail(self, case, why):
        if self.failures.setdefault((case.operation.label, why), case) is case:
            sent = ascii((case.path_parameters, case.query, case.body))[:600]
            print(f"{case.operation.label}: {why}\n    sent {sent}", flush=True)

    def fuzz(self, operation, mode, examples):
        @hypothesis.seed(self.chance.random())
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def each(case):
            self.send(case)

        # A route that takes nothing has no wrong input.
        with suppress(hypothesis.errors.Unsatisfiable, schemathesis.core.control.SkipTest):
            each()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", type=int, default=50, help="of right and of wrong input each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for routes")
    options = parser.parse_args()
    if os.getpid() != 1 or os.geteuid() == 0 or not os.statvfs("/").f_flag & os.ST_RDONLY:
        sys.exit("run it through tests/checks/fuzz-routes, which confines it")
    with team_lab(None) as lab:
        fuzzer = Fuzzer(lab.start("--no-local-jobs", gpus="a100:1"), options.seed)
        document = lab.get("/api/v1/openapi.json")
        routes = [
            each.ok() for each in schemathesis.openapi.from_dict(document).get_all_operations()
        ]
        routes = [route for route in routes if re.search(options.only, route.label)]
        for route in routes:
            fuzzer.furnish()
            for mode in GenerationMode:
                fuzzer.fuzz(route, mode, options.examples)
        assert lab.get("/api/v1/status")["by_status"]["running"] == 0
        answered = {label for label, status in fuzzer.statuses if status < 400}
        print(f"{fuzzer.statuses.total()} requests to {len(routes)} routes")
        print("never accepted:", *sorted({route.label for route in routes} - answered), sep="\n  ")
    sys.exit(bool(fuzzer.failures))


if __name__ == "__main__":
    main()
