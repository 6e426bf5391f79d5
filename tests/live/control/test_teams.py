"""Users, tokens and sessions, and what team mode changes."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.lab import eventually


def test_the_first_user_turns_on_team_mode_and_the_owner_keeps_the_socket_and_their_jobs(team):
    tokenless = team.holding(None)
    earlier = team.submit("true")
    added = team.json("user", "add", "ada", "--role", "lead", "--team", "vision")
    assert (added["id"], added["name"], added["priority"]) == (2, "ada", 20)
    assert "needs a token" in tokenless.get("/api/queue", expect=401)["detail"]
    assert team.json("whoami")["role"] == "admin"
    assert [job["job_id"] for job in team.json("list", "--mine")] == [earlier]
    by_key = tokenless.call("GET", "/api/v1/me", headers={"X-API-Key": added["token"]})
    assert (by_key["name"], by_key["team"]) == ("ada", "vision")
    assert team.json("whoami", env={"DIBS_TOKEN": added["token"]})["name"] == "ada"


def test_a_proxy_in_front_of_the_socket_lends_nobody_its_account(team):
    team.add_user("ada")
    team.call("GET", "/api/v1/me", headers={"X-Forwarded-For": "10.0.0.1"}, expect=401)


def test_users_tokens_and_teams_survive_a_kill_and_no_token_is_stored(team):
    ada = team.add_user("ada", team="vision")
    second = ada.json("token", "create", "--name", "laptop")
    assert ada.token not in ada.dibs("run", "--", "env").stdout
    team.dibs("user", "set", "ada", "--role", "lead", "--team", "none")
    team.restart()
    assert team.holding(second["token"]).get("/api/v1/me")["role"] == "lead"
    ada.dibs("token", "revoke", second["id"])
    assert "revoked" in team.holding(second["token"]).get("/api/v1/me", expect=401)["detail"]
    assert "revoked" in ada.dibs("token", "list").stdout
    emptied = {"name": "vision", "queue": None, "members": [], "effective_queue": "default"}
    assert team.json("team", "list") == [emptied]
    stored = b"".join(path.read_bytes() for path in team.home.rglob("*") if path.is_file())
    assert ada.token.encode() not in stored
    assert second["token"].encode() not in stored


def test_a_token_expires(team):
    made = team.add_user("ada").post("/api/v1/tokens", {"expires_in": 0.001})
    eventually(lambda: "expired" in team.holding(made["token"]).http.get("/api/v1/me").text)


def test_what_makes_no_sense_is_refused_with_the_cause(team):
    team.add_user("ada", team="vision")
    for words, cause in [
        ("user add Ada", "exists"),
        ("user add bob --team Vision", "did you mean 'vision'"),
        ("audit --user nobdy", "no user"),
        ("user add =cmd", "must begin with a letter"),
        ("user add bob --unix-user no-such-account", "no Unix account"),
        ("user add bob --unix-user root", "only root's own jobs"),
        ("user set adda --role lead", "did you mean 'ada'"),
        (f"user disable {team.json('whoami')['name']}", "stays an admin"),
        ("team set vision --queue nope", "no queue"),
        ("team delete vision", "still has ada"),
        ("limits set default_unix_user=root", "only root's own jobs"),
        ("budget set --team visoin --usd 5", "did you mean 'vision'"),
        ("usage --since soon", "not a date"),
    ]:
        assert cause in team.dibs(*words.split(), code=1).stderr, words
    assert [user["name"] for user in team.json("user", "list")][1:] == ["ada"]


def test_a_disabled_users_waiting_jobs_wait_until_they_are_enabled(team):
    ada = team.add_user("ada")
    first, second = ada.gated(gpus=4), ada.submit("true", gpus=1)
    team.dibs("user", "disable", "ada")
    assert "disabled" in ada.dibs("list", code=1).stderr
    assert team.reason(second) == "owner_disabled"
    team.open_gate()
    assert team.wait(first)["status"] == "completed"
    assert team.reason(second) == "owner_disabled"
    team.dibs("user", "enable", "ada")
    assert ada.wait(second)["status"] == "completed"


def test_login_stores_a_token_privately_and_sends_it_nowhere_else(team):
    ada = team.add_user("ada")
    laptop = {"DIBS_HOME": None, "XDG_CONFIG_HOME": team.folder / "laptop"}
    assert (
        "does not know" in team.dibs("login", team.url, input="dibs_x\n", env=laptop, code=1).stderr
    )
    assert "as ada (researcher)" in team.dibs("login", team.url, input=ada.token, env=laptop).stdout
    stored = team.folder / "laptop" / "dibs" / "login.json"
    assert stored.stat().st_mode & 0o777 == 0o600
    assert team.json("whoami", env=laptop)["name"] == "ada"
    elsewhere = laptop | {"DIBS_URL": team.url.replace("127.0.0.1", "localhost")}
    assert "needs a token" in team.dibs("whoami", env=elsewhere, code=1).stderr
    team.dibs("logout", env=laptop)
    assert not stored.exists()


def test_tls_beyond_loopback_once_there_are_users(team):
    cert, key = team.folder / "cert.pem", team.folder / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    token, port = team.add_user("ada").token, httpx.URL(team.url).port
    assert (
        "its own key"
        in team.dibs("server", "run", "--tls-cert", cert, "--tls-key", cert, code=1).stderr
    )
    team.restart("--host", "0.0.0.0", "--tls-cert", cert, "--tls-key", key)
    assert team.url == f"https://0.0.0.0:{port}"
    team.url, laptop = f"https://127.0.0.1:{port}", {"DIBS_HOME": team.folder / "laptop"}
    login = ("login", team.url, "--token", token)
    assert "is not trusted" in team.dibs(*login, env=laptop, code=1).stderr
    team.dibs(*login, "--ca-cert", cert, env=laptop)
    assert team.dibs("run", "--", "echo", "hi", env=laptop).stdout == "hi\n"
    assert (
        "secure" in team.holding(token).http.post("/api/v1/session").headers["set-cookie"].lower()
    )
    assert team.json("whoami")["owner"]


def test_a_browser_trades_a_token_for_a_cookie_that_is_no_use_without_its_csrf_token(team):
    ada, browser = team.add_user("ada"), team.holding(None)
    opened = browser.http.post("/api/v1/session", headers={"X-API-Key": ada.token})
    cookie = opened.headers["set-cookie"].lower()
    assert ("httponly" in cookie, "samesite=strict" in cookie, ada.token in cookie) == (
        True,
        True,
        False,
    )
    proof = {"X-CSRF-Token": opened.json()["csrf_token"]}
    ((name, session),) = browser.http.cookies.items()
    for path in ("/api/v1/me", "/api/v1/dashboard/viewer", "/api/v1/dashboard/changes"):
        assert "not enough" in browser.get(path, expect=401)["detail"]
    assert browser.get("/api/v1/dashboard/signed-in") == {"signed_in": False, "why": None}
    for path in ("/api/v1/me", "/api/v1/dashboard/viewer"):
        assert proof["X-CSRF-Token"] not in str(browser.call("GET", path, headers=proof))
    team.holding(None).call("GET", "/api/v1/me", headers=proof, expect=401)
    anothers = team.holding(ada.token).post("/api/v1/session")["csrf_token"]
    job = {"command": ["true"], "cwd": "/"}
    browser.post("/api/v1/jobs", job, expect=401)
    browser.post("/api/v1/jobs", job, headers={"X-CSRF-Token": anothers}, expect=401)
    browser.post("/api/v1/jobs", job, headers=proof | {"Sec-Fetch-Site": "cross-site"}, expect=403)
    browser.post("/api/v1/jobs", job, headers=proof)
    team.holding(session).get("/api/v1/me", expect=401)
    browser.call("DELETE", "/api/v1/session", headers=proof)
    both = proof | {"Cookie": f"{name}={session}"}
    assert "has ended" in browser.call("GET", "/api/v1/me", headers=both, expect=401)["detail"]

    opened = browser.post("/api/v1/session", headers={"X-API-Key": ada.token})
    browser.http.headers["X-CSRF-Token"] = opened["csrf_token"]
    team.call("DELETE", "/api/v1/tokens/1")
    assert "revoked" in browser.get("/api/v1/me", expect=401)["detail"]


def test_a_flood_of_bad_tokens_is_slowed_and_turned_away_while_a_good_one_gets_in(team):
    ada, guesser = team.add_user("ada"), team.holding("dibs_guess")
    with ThreadPoolExecutor(40) as pool:
        guesses = [pool.submit(guesser.http.get, "/api/v1/me") for _ in range(40)]
        eventually(lambda: any(g.done() and g.result().status_code == 429 for g in guesses))
        assert ada.get("/api/v1/me")["name"] == "ada"
    assert {guess.result().status_code for guess in guesses} == {401, 429}
    assert "keeps sending unknown tokens" in team.server_output
    assert "dibs_guess" not in team.server_output


def test_priority_follows_the_role_and_only_leads_override_it(team):
    team.limits(viewers_can_submit=True)
    roles = ("viewer", "researcher", "lead", "admin")
    people = [team.add_user(role, role) for role in roles]
    jobs = [person.submit("true", target="worker") for person in people]
    shown = [(j["priority"], j["priority_name"], j["position"]) for j in map(team.job, jobs)]
    assert shown == [(0, "low", 4), (10, "normal", 3), (20, "high", 2), (30, "urgent", 1)]
    refusal = people[1].dibs("submit", "--priority", 50, "--", "true", code=1).stderr
    assert "takes a lead or an admin" in refusal
    people[2].post(f"/api/queue/{jobs[1]}/priority", {"priority": 50})
    assert people[1].get("/api/queue/me")["best_position"] == 1
    people[1].cancel(jobs[1])
    assert team.job(people[1].json("retry", jobs[1])["job_id"])["effective_priority"] == 10


@pytest.mark.parametrize(
    ("visibility", "seen"), [("all", "ada bob eve"), ("team", "ada bob"), ("own", "ada")]
)
def test_job_visibility_says_whose_jobs_are_listed_and_never_shows_their_commands(
    team, visibility, seen
):
    people = [team.add_user(n, team=t) for n, t in (("ada", "v"), ("bob", "v"), ("eve", "n"))]
    for person in people:
        person.wait(person.submit(f"/no/such/{person.name}-command"))
        person.gated(f"{person.name}-command", gpus=1)
    team.limits(job_visibility=visibility)
    ada, lead = people[0], team.add_user("lead", "lead")
    for path, key, query in [
        ("/api/v1/jobs", "jobs", {}),
        ("/api/cloud/jobs", "jobs", {}),
        ("/api/queue", "entries", {"include_completed": True}),
    ]:
        jobs = ada.get(path, **query)[key]
        assert sorted(job["user"] for job in jobs) == sorted(seen.split() * 2)
        assert [f"{n}-command" in json.dumps(jobs) for n in ("ada", "bob", "eve")] == [
            True,
            False,
            False,
        ]
        assert "eve-command" in json.dumps(lead.get(path))
    stats = ada.get("/api/queue/stats")
    assert len(stats["local"]["allocated_gpus"]) == 3
    holders = [gpu["job_id"] for gpu in stats["local"]["devices"] if gpu["job_id"]]
    assert len(holders) == len(stats["by_user"]) == len(seen.split())
    assert "USER" in ada.dibs("list").stdout


def test_a_name_means_ones_own_job_first(team):
    ada, bob = team.add_user("ada", "lead"), team.add_user("bob")
    own, _ = (person.submit("true", name="train") for person in (ada, bob))
    ada.submit("true", name="secret")
    assert ada.job("train")["job_id"] == own
    bob.get("/api/v1/jobs/secret", expect=403)
    team.limits(job_visibility="own")
    bob.get("/api/v1/jobs/secret", expect=404)


def test_a_queue_can_be_limited_to_teams_and_be_a_teams_default(team):
    ada, eve = team.add_user("ada", team="vision"), team.add_user("eve", team="nlp")
    team.dibs("queue", "create", "lab", "--team", "vision")
    team.dibs("queue", "create", "small", "--parent", "lab")
    team.dibs("team", "set", "vision", "--queue", "small")
    assert [team.job(p.submit("true"))["queue"] for p in (ada, eve)] == ["small", "default"]
    refusal = eve.dibs("submit", "-q", "small", "--", "true", code=1).stderr
    assert "'lab' is only for the teams vision, and eve is in nlp" in refusal
    failed = eve.wait(eve.submit("false"))["job_id"]
    eve.dibs("retry", failed, "-q", "small", code=1)
    team.wait(ada.json("list", "--mine")[0]["job_id"])
    assert "team vision" in team.dibs("queue", "delete", "small", code=1).stderr
    split = team.dibs("queue", "create", "smaller", "--parent", "small").stderr
    assert "`dibs team set vision --queue` names a leaf" in split


def test_an_admins_retry_stays_the_owners_job(team):
    ada = team.add_user("ada")
    failed = ada.wait(ada.submit("false"))["job_id"]
    again = ada.job(team.json("retry", failed)["job_id"])
    assert (again["user"], again["priority"]) == ("ada", 10)


def test_naming_one_job_of_a_sweep_shows_nobody_the_sweeps_command(team):
    team.limits(job_visibility="all")
    ada, bob = team.add_user("ada"), team.add_user("bob")
    first = ada.submit("echo", "hunter2", array="0-1", at="+1h")
    ada.submit("true", array="0-1", at="+1h", name="part-{index}")
    ada.call("PATCH", f"/api/v1/jobs/{first}", {"name": "mine"})
    listed = bob.get("/api/v1/jobs-and-groups")["entries"]
    assert [entry["group"]["name"] for entry in listed] == ["mine", "part-{index}"]
    copy = {"cwd": "/copy", "snapshot_of": "/tree"}
    team.call("PATCH", f"/api/v1/jobs/{first}", copy, expect=403)


def test_a_sweep_of_500_does_not_shut_out_a_colleagues_single_job(team):
    team.limits(enable_fair_share=True)
    ada, bob = team.add_user("ada"), team.add_user("bob")
    first = ada.gated(gpus=4)
    sweep = {"command": ["sleep", "600"], "gpus": 4, "cwd": str(team.work)}
    ada.post("/api/v1/batches", {"jobs": [sweep] * 500})
    single = bob.gated("other", gpus=4)
    assert bob.job(single)["position"] == 1
    team.restart()
    team.open_gate()
    team.wait(first)
    assert team.wait(single, "running")


def test_user_max_gpus_caps_one_person_and_leaves_the_rest_to_others(team):
    team.limits(user_max_gpus=2)
    ada, bob = team.add_user("ada"), team.add_user("bob")
    jobs = [person.gated(gpus=1) for person in (ada, ada, ada, bob)]
    assert [team.status(job) for job in jobs] == ["running", "running", "pending", "running"]
    assert "user_max_gpus is 2" in ada.dibs("why", jobs[2]).stdout
    assert "lets one person hold 2" in ada.dibs("submit", "-g", 3, "--", "true", code=1).stderr


def test_the_audit_says_who_changed_what(team):
    boss, ada = team.add_user("boss", "admin"), team.add_user("ada")
    job = ada.submit("true", target="worker")
    boss.dibs("limits", "set", "max_concurrent=7")
    boss.dibs("queue", "create", "vision")
    boss.dibs("cancel", job)
    boss.dibs("delete", job)
    boss.dibs("limits", "set", "max_concurrent=0", code=1)
    trail = [(e["action"], e["target"]) for e in team.json("audit", "--user", "boss")]
    assert trail == [
        ("job.delete", f"job {job}"),
        ("job.cancel", f"job {job}"),
        ("queue.add", "vision"),
        ("setting.set", "max_concurrent"),
    ]
    assert "5 -> 7" in team.dibs("audit", "--action", "setting", "--since", "1h").stdout


def test_cleanup_erases_everyones_old_jobs_with_their_logs_and_keeps_their_usage(team):
    ada = team.add_user("ada", team="vision")
    old, recent = (ada.wait(ada.shell("echo hi", gpus=2))["job_id"] for _ in range(2))
    team.sql(f"UPDATE jobs SET completed_at = completed_at - 3e6 WHERE id = '{old}'")
    assert team.post("/api/queue/cleanup")["deleted"] == 1
    eventually(lambda: [log.name for log in (team.home / "logs").iterdir()] == [f"{recent}.1.log"])
    header, row = team.dibs("usage", "--by", "team", "--format", "csv").stdout.splitlines()
    assert header == "team,jobs,gpu_hours,mean_wait_seconds,max_wait_seconds,usd,idle_gpu_hours"
    assert row.startswith("vision,2,")
    assert team.add_user("bob").json("usage") == []
    assert team.json("usage", "--since", "2999-01-01") == []
