"""What the dashboard is told, and how a browser gets in."""

import re
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import eventually
from tests.support.team import team_lab

pytestmark = pytest.mark.both_databases

DASHBOARD = "/api/v1/dashboard"
DAY = 86400


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        lab.start()
        lab.ada, lab.bo = lab.add_user("ada", team="a"), lab.add_user("bo", team="b")
        lab.lead = lab.add_user("lee", "lead")
        yield lab


@pytest.fixture(autouse=True)
def tidy(lab):
    yield
    lab.limits(job_visibility="all")
    if unfinished := lab.get("/api/v1/jobs", status=["running", "pending", "blocked"])["jobs"]:
        lab.post("/api/v1/cancel", {"jobs": [job["job_id"] for job in unfinished]})
        for job in unfinished:
            lab.wait(job["job_id"])
    lab.post("/api/v1/purge", {})
    for person in (lab.ada, lab.bo, lab.lead):
        person.post("/api/v1/purge", {})


def waiting(person, *command, **options):
    return person.submit(*command or ["true"], target="worker", **options)


def listed(person, **query):
    rows = person.get(f"{DASHBOARD}/jobs", **query)["rows"]
    return [row["group"]["group_id"] if row["group"] else row["job"]["job_id"] for row in rows]


def test_a_search_finds_words_as_they_are_written(lab):
    plain = waiting(lab.ada, "python", "train.py", "--lr=3e-4", name="Résumé-1")
    odd = waiting(lab.ada, "echo", 'say "100%" a_b \\n !', name="odd")
    lab.ada.cancel(odd)
    config = {"config_name": "flux-lora", "config_files": {"config.json": "{}"}, "target": "worker"}
    configured = lab.bo.post("/api/v1/jobs", config)["job_id"]
    swept = waiting(lab.ada, "echo", "{lr}", "Straße", sweep={"lr": ["0.1"]}, name="Übung-{lr}")
    searches = {
        **dict.fromkeys(["lr=0.1", "übung", "U\u0308BUNG-{lr}", "STRASSE"], (f"g{swept}",)),
        "lr=0.2": [],
        "python train.py '--lr=3e-4' p y t h o n tra...": [plain],
        "TRAIN 3e-4": [plain],
        "train odd": [],
        "résumé": [plain],
        plain[:6]: [plain],
        "ada": [plain, f"g{swept}", odd],
        "flux": [configured],
        **dict.fromkeys(["%", '"100%"', "a_b", "\\n", "!", "odd\0"], (odd,)),
        **dict.fromkeys(["t_ain", "command", "cwd", "request", "preemptible"], ()),
    }
    found = {text: listed(lab.lead, q=text) for text in searches}
    assert found == {text: list(ids) for text, ids in searches.items()}
    assert [listed(lab.bo, q=text) for text in ("lr=0.1", "übung")] == [[], [f"g{swept}"]]
    lab.ada.call("PATCH", f"/api/v1/jobs/{plain}", {"name": "Ångström"})
    assert [listed(lab.ada, q=text) for text in ("résumé", "ångström")] == [[], [plain]]


def test_a_failure_is_found_by_its_error_line_but_only_by_its_readers(lab):
    lab.wait(job := lab.ada.shell("printf 'Value%s: Ärger\\n' Error; exit 1"))
    found = [listed(person, q="valueerror: ärger") for person in (lab.ada, lab.bo)]
    assert found == [[job], []]


def test_a_job_that_shares_a_card_with_a_hidden_one_learns_only_its_part(lab):
    own, other = (each.gated(gpus=0.25, devices=[0], name="n") for each in (lab.ada, lab.bo))
    (seen,) = lab.ada.get(f"{DASHBOARD}/jobs/{own}")["sharers"]
    assert (seen["job_id"], seen["holder"]["user"]) == (other, "bo")
    lab.limits(job_visibility="own")
    hidden = {"job_id": None, "fraction": 0.25, "holder": None}
    assert lab.ada.get(f"{DASHBOARD}/jobs/{own}")["sharers"] == [hidden]


def test_nobody_learns_of_a_command_or_a_log_that_they_may_not_read(lab):
    job = lab.ada.submit("sh", "-c", "echo hunter2; exit 1", gpus=1)
    lab.wait(job)
    running = lab.ada.submit("sh", "-c", "sleep 600 # hunter2", gpus=1)
    views = ("jobs", "digest", "gpus", "timeline")
    for view in views:
        own, foreign = (str(p.get(f"{DASHBOARD}/{view}")) for p in (lab.ada, lab.bo))
        assert ("hunter2" in own, "hunter2" in foreign, "ada" in foreign) == (True, False, True)
    assert (listed(lab.ada, q="hunter2"), listed(lab.bo, q="hunter2")) == ([running, job], [])
    assert [each["name"] for each in lab.bo.get(f"{DASHBOARD}/usage")["usage"]] in ([], ["bo"])
    lab.limits(job_visibility="team")
    for view in views:
        assert not re.search(f"'ada'|{job}|{running}", str(lab.bo.get(f"{DASHBOARD}/{view}")))
    assert not any(lab.bo.get(f"{DASHBOARD}/jobs")["counts"].values())


def test_pages_of_a_listing_hold_each_job_and_each_sweep_once(lab):
    first = waiting(lab.ada)
    ended_sweep = "g" + waiting(lab.ada, "echo", "{index}", array="1-250")
    last, live_sweep = waiting(lab.ada), waiting(lab.ada, "echo", "{index}", array="1-3")
    lab.post("/api/v1/cancel", {"jobs": [first, ended_sweep, last, live_sweep]})
    queued, running = waiting(lab.ada), lab.ada.gated()
    in_order = [running, f"g{live_sweep}", queued, last, ended_sweep, first]
    assert listed(lab.ada) == in_order
    for size in (1, 4):
        pages = (listed(lab.ada, limit=size, offset=offset) for offset in range(0, 8, size))
        assert [row for page in pages for row in page] == in_order
    assert [lab.ada.get(f"{DASHBOARD}/jobs", limit=n)["more"] for n in (5, 6)] == [True, False]
    assert set(listed(lab.ada, since="1h")) == {first, ended_sweep, last, f"g{live_sweep}"}
    assert len(listed(lab.ada, group=ended_sweep, offset=240)) == 10
    none_failed = lab.ada.get(f"{DASHBOARD}/jobs", group=ended_sweep, status="failed")
    assert (none_failed["rows"], none_failed["sweep"]["group"]["size"]) == ([], 250)
    assert listed(lab.ada, group=f"g{live_sweep}", status="cancelled") == [live_sweep]


def test_the_digest_gives_a_failures_last_words_until_it_is_retried(lab):
    job = lab.ada.shell("seq 5000; echo 'out of memory'; test -e mended")
    lab.wait(job)
    (failure,) = lab.ada.get(f"{DASHBOARD}/digest")["failures"]
    assert re.fullmatch(r"(\d{4}\n)+out of memory\n", failure["last_words"])
    lab.open_gate("mended")
    lab.wait(again := lab.ada.post(f"/api/v1/jobs/{job}/retry")["job_id"])
    digest = lab.ada.get(f"{DASHBOARD}/digest")
    assert (digest["failures"], digest["completed"][0]["job"]["job_id"]) == ([], again)


def test_each_is_offered_what_they_may_do(lab):
    jobs = waiting(lab.ada), waiting(lab.lead, requires_approval=True)
    offers = {
        name: [row["actions"] for row in person.get(f"{DASHBOARD}/jobs")["rows"]]
        for name, person in {"ada": lab.ada, "bo": lab.bo, "lead": lab.lead, "admin": lab}.items()
    }
    assert listed(lab) == list(jobs)
    assert offers == {
        "ada": [["hold", "edit", "cancel"], []],
        "bo": [[], []],
        "lead": [["priority"], ["reject", "edit", "priority", "cancel"]],
        "admin": [
            ["hold", "edit", "priority", "cancel"],
            ["approve", "reject", "edit", "priority", "cancel"],
        ],
    }
    assert [p.get(f"{DASHBOARD}/viewer")["to_approve"] for p in (lab.lead, lab)] == [0, 1]


def test_the_gpus_that_are_marked_borrowed_are_those_that_get_taken_back(lab):
    manifest = "{kind: Queue, metadata: {name: %s}, spec: {deserved: {nvidia.com/gpu: %d}}}"
    lab.post("/api/v1/queues", {"manifest": f"{manifest % ('a', 3)}\n---\n{manifest % ('b', 1)}"})
    _, newer = (lab.ada.shell("echo up; sleep 600", queue="a", gpus=2, grace=0) for _ in range(2))
    eventually(lambda: lab.log(newer))  # evicted any sooner, it would have made no attempt
    found = lab.get(f"{DASHBOARD}/gpus")
    holders = {gpu["uuid"]: gpu["job_id"] for gpu in found["nodes"][0]["devices"]}
    assert [holders[uuid] for uuid in found["borrowed"]] == [newer]
    lab.wait(lab.bo.gated(queue="b", gpus=1), "running")
    assert lab.get(f"{DASHBOARD}/gpus")["borrowed"] == []
    evicted = [run for run in lab.get(f"{DASHBOARD}/timeline")["runs"] if run["evicted"]]
    assert [(run["job_id"], len(run["seats"][0][1])) for run in evicted] == [(newer, 2)]


def test_use_past_midnight_is_split_between_its_days_and_adds_up_to_the_report(lab):
    lab.wait(job := lab.lead.submit("true", gpus=2))
    midnight = time.time() // DAY * DAY - DAY
    times = f"started_at = {midnight - 3600}, ended_at = {midnight + 3 * 3600}"
    lab.sql(f"UPDATE usage SET {times} WHERE job_id = '{job}'")
    report = lab.lead.get(f"{DASHBOARD}/usage", days=5)
    own = next(each for each in report["usage"] if each["name"] == "lee")
    hours = {day: used for day, used in zip(report["days"], own["gpu_hours"], strict=True) if used}
    assert (hours, own["jobs"]) == ({midnight - DAY: 2, midnight: 6}, 1)
    totals = {each["name"]: each["gpu_hours"] for each in lab.get("/api/v1/usage")["usage"]}
    assert totals["lee"] == 8


def test_the_pieces_of_a_log_join_up(lab):
    whole = lab.output(job := lab.submit("seq", 30000)).encode()
    pieces, before = [], len(whole)
    while before:
        reply = lab.http.get(f"{DASHBOARD}/jobs/{job}/log", params={"before": before})
        pieces, before = [reply.content, *pieces], int(reply.headers["dibs-offset"])
    assert (b"".join(pieces), len(pieces)) == (whole, 3)
    assert all(piece.endswith(b"\n") for piece in pieces)


@pytest.mark.parametrize(
    ("view", "query", "complaint"),
    [
        ("jobs", {"status": "done"}, "no status"),
        ("jobs", {"q": "a" * 4097}, "4,096 characters"),
        ("jobs", {"offset": 10**9}, "narrow it"),
        ("digest", {"since": "yesterday"}, "yesterday"),
        ("usage", {"days": 0}, "from 1 to 366"),
    ],
)
def test_a_wrong_query_is_told_what_is_wrong(lab, view, query, complaint):
    assert complaint in lab.get(f"{DASHBOARD}/{view}", expect=400, **query)["detail"]


@pytest.mark.parametrize("how", ["revoked", "signed out", "disabled", "demoted"])
def test_streams_end_with_the_right_to_read_them(lab, how):
    name = how.replace(" ", "-")
    person = browser = lab.add_user(name, "lead")
    if how == "signed out":
        browser.http.headers["x-csrf-token"] = person.post("/api/v1/session")["csrf_token"]
        del browser.http.headers["authorization"]
    job = lab.ada.shell(
        f"echo early; until [ -e {name} ]; do sleep 0.1; done; echo late; sleep 600"
    )
    with (
        browser.http.stream("GET", f"{DASHBOARD}/changes") as changes,
        browser.http.stream("GET", f"/api/v1/jobs/{job}/logs?follow=true") as log,
        ThreadPoolExecutor() as threads,
    ):
        lines, rest_of_changes = log.iter_lines(), threads.submit(changes.read)
        assert next(lines) == "early"
        if how == "revoked":
            (token,) = person.get("/api/v1/tokens")["tokens"]
            lab.call("DELETE", f"/api/v1/tokens/{token['id']}")
        elif how == "signed out":
            browser.call("DELETE", "/api/v1/session")
        else:
            change = {"disabled": True} if how == "disabled" else {"role": "viewer"}
            lab.call("PATCH", f"/api/v1/users/{name}", change)
        lab.open_gate(name)
        assert list(lines) == []
        assert rest_of_changes.result(30).startswith(b"data: ")


def ticket_in(url):
    return re.fullmatch(r"http://[^#]*/#/[^#]*[?&]ticket=([\w-]+)", url)[1]


def test_a_ticket_signs_in_once_and_its_session_ends_with_its_token(lab):
    person = lab.add_user("opener")
    ticket = ticket_in(person.json("open")["url"])
    browser, bearer = lab.holding(None), {"authorization": f"Bearer {ticket}"}
    opened = browser.post("/api/v1/session", headers=bearer)
    browser.http.headers["x-csrf-token"] = opened["csrf_token"]
    assert browser.get("/api/v1/dashboard/signed-in")["signed_in"]
    assert "has been used" in browser.post("/api/v1/session", headers=bearer, expect=401)["detail"]
    browser.post(f"{DASHBOARD}/tickets", expect=400)
    unspent = person.post(f"{DASHBOARD}/tickets")["ticket"]
    (token,) = person.get("/api/v1/tokens")["tokens"]
    lab.call("DELETE", f"/api/v1/tokens/{token['id']}")
    assert "revoked" in browser.get("/api/v1/dashboard/signed-in")["why"]
    lab.holding(unspent).post("/api/v1/session", expect=401)
    assert ticket not in lab.server_output + str(lab.get("/api/v1/audit"))


def test_open_hands_the_browser_a_private_file_and_no_secret(lab):
    program, noted = lab.work / "browser", lab.work / "arguments"
    program.write_text(f'#!/bin/sh\necho "$@" > {noted}\n')
    program.chmod(0o755)
    job = waiting(lab, name="mine")
    url = lab.dibs("open", "mine", env={"BROWSER": program}).stdout.strip()
    assert url.startswith(f"{lab.url}/#/jobs/{job}?ticket=")
    page = lab.home / "open.html"
    assert eventually(noted.read_text).strip() == page.as_uri()
    assert (url in page.read_text(), stat.S_IMODE(page.stat().st_mode)) == (True, 0o600)
    assert lab.holding(ticket_in(url)).post("/api/v1/session")["owner"]
    lab.post(f"{DASHBOARD}/tickets")
    own = lab.get("/api/v1/tokens", user=lab.get("/api/v1/me")["name"])["tokens"]
    assert [token["name"] for token in own] == ["dibs open"]


def test_the_files_are_anyones_and_nothing_else_is(lab):
    stranger = lab.holding(None)
    page = stranger.http.get("/")
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|http|data:", policy)
    script = re.search(r'src="(static/\w+)/main.js"', page.text)[1]
    assert (
        stranger.http.get(f"/{script}/main.js")
        .headers["content-type"]
        .startswith("text/javascript")
    )
    for path in (f"/{script}/%2e%2e/%2e%2e/site.py", "/static/index.html"):
        stranger.get(path, expect=404)
    assert stranger.get("/api/v1/dashboard/signed-in") == {"signed_in": False, "why": None}
