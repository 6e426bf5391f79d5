"""The dashboard in real Chromium. Every test also fails on a console error or a foreign request."""

import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.lab import eventually
from tests.support.screens import SCREEN_OF, SCREENS
from tests.support.web.browser import PAGES, visit_another_port
from tests.support.web.pages import audit, press, row, send_form, shows
from tests.support.workers import join

pytestmark = pytest.mark.sqlite_only  # test_dashboard_routes.py has the queries

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
NARROW_AND_DARK = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}


def test_a_researcher_signs_in_submits_watches_and_cancels(lab, new_tab):
    blocker, tab = lab.gated("first", gpus=2, time_limit="1h"), new_tab()
    page = tab.page
    page.goto(lab.url)
    page.get_by_label("Token").fill("dibs_wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("does not know that token")
    tab.forgive("status of 401")
    audit(page)
    tab.sign_in(lab.ada.token)
    readable = "[document.cookie, Object.keys(localStorage), sessionStorage.length]"
    assert page.evaluate(readable) == ["", ["dibs-csrf-token"], 0]

    page.keyboard.press("n")
    script = "echo one; until [ -e more ]; do sleep 0.1; done; echo two; sleep 600"
    page.get_by_label("Command").fill(script)
    page.get_by_label("Directory").fill(str(lab.work))
    page.get_by_label("GPUs").fill("3")
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("3 GPUs")
    tab.forgive("status of 400")
    page.get_by_label("GPUs").fill("1")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_contain_text("Escape again to discard")
    press(page, "Dry run")
    expect(page.get_by_role("dialog")).to_contain_text("It would wait")
    audit(page)
    page.keyboard.press("Control+Enter")
    page.get_by_role("link", name="Open").click()
    shows(page, re.compile(f"Starts in about (5.m|1h).*In its way: {blocker}"))

    lab.open_gate("first")
    expect(page.get_by_role("log")).to_have_text("one")
    lab.open_gate("more")
    expect(page.get_by_role("log")).to_have_text("onetwo")
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.path().read_text() == "one\ntwo\n"
    expect(page.get_by_role("img", name="GPU use over time: 90% busy")).to_be_visible()
    audit(page)
    page.get_by_role("button", name=re.compile("^Cancel")).click()
    press(page, "Yes, cancel")
    expect(page.locator(".heading .badge")).to_have_text("Cancelled")

    job = page.url.rpartition("/")[2]
    assert len(list((lab.home / "logs").glob(f"{job}*"))) == 2
    page.get_by_role("button", name=re.compile("^Delete")).click()
    press(page, "Yes, delete")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    eventually(lambda: not list((lab.home / "logs").glob(f"{job}*")), "its files to go")


def test_what_a_page_on_another_port_is_sent_does_not_sign_it_in(lab, new_tab):
    other = new_tab(lab.ada).context.new_page()
    sent = visit_another_port(other)
    assert other.evaluate("localStorage.length") == 0
    assert "dibs_session_" in sent["Cookie"]
    lab.holding(None).call("GET", "/api/v1/me", headers={"Cookie": sent["Cookie"]}, expect=401)
    other.goto(lab.url)  # a new tab of the dashboard itself needs no sign-in
    expect(other.get_by_role("button", name="Sign out")).to_be_visible()


def test_a_jobs_page_gives_its_owner_its_port_and_the_commands_that_reach_it(lab, new_tab):
    job = lab.ada.gated(port=True, interactive=True, terminal=[24, 80])
    port = lab.ada.wait(job, "running")["port"]
    card = new_tab(lab.ada).go(f"jobs/{job}").locator(".card", has_text="Reach it")
    lines = [f"dibs {command} {job}" for command in ("attach", "exec -i", "forward")]
    assert card.locator("code").all_inner_texts() == lines
    assert str(port) in card.inner_text()


def test_a_sweep_is_one_row_whose_failures_can_be_retried(lab, new_tab):
    page = new_tab(lab.ada).go("jobs")
    press(page, "Submit a job")
    page.get_by_label("Command").fill("echo {word} fell over; test {word} = fine -o -e mended")
    page.get_by_label("Name", exact=True).fill("scan")
    page.get_by_label("Directory").fill(str(lab.work))
    page.get_by_text("Sweep or array").click()
    page.get_by_label("Sweep", exact=True).fill("word = fine, it's\\, odd")
    press(page, "Submit")
    expect(row(page, "scan")).to_contain_text("1 completed · 1 failed")
    press(page, "scan")
    expect(row(page, "word=it's, odd")).to_contain_text("exit code 1", ignore_case=True)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".last-words")).to_have_text("it's, odd fell over")
    lab.open_gate("mended")
    press(page, "Retry failures scan")
    shows(page, "Each has been retried")
    expect(page.locator(".digest .progress")).to_have_text("2 completed · 1 failed before")
    lab.wait(lab.ada.submit("false"))
    shows(page, "Not listed: 1 failure that was retried.")


def test_filters_live_in_the_address_and_actions_work_in_bulk(lab, new_tab):
    jobs = [lab.ada.submit("true", target="worker", name=n) for n in ("red-1", "red-2", "blue")]
    page = new_tab(lab.admin).go("jobs?status=pending")
    page.keyboard.press("/")
    page.keyboard.type("red")
    expect(page.locator("tbody tr")).to_have_count(2)
    assert page.url.endswith("#/jobs?status=pending&q=red")
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("red")
    page.get_by_label("Select all").check()
    press(page, "Hold 2")
    press(page, "Priority 2")
    page.get_by_label("Priority", exact=True).fill("45")
    press(page, "Set the priority")
    shows(page, "Set the priority of 2 jobs")
    expect(page.get_by_role("button", name="Release 2")).to_be_visible()
    states = [(job["held"], job["effective_priority"]) for job in map(lab.job, jobs)]
    assert states == [(True, 45), (True, 45), (False, 10)]
    press(page, "Cancel 2")
    press(page, "Yes, cancel")
    shows(page, "No job matches")
    assert list(map(lab.status, jobs)) == ["cancelled", "cancelled", "pending"]

    page.get_by_role("searchbox").fill("blue")
    page.get_by_role("link", name="blue").click()
    press(page, "Edit blue")
    page.get_by_label("Time limit").fill("90m")
    press(page, "Save")
    shows(page, "Time limit1h 30m")


def test_a_double_click_acts_once_and_the_keyboard_keeps_its_place(lab, new_tab):
    lab.ada.cancel(job := lab.ada.submit("true", target="worker", name="twice"))
    page = (tab := new_tab(lab.ada)).go(f"jobs/{job}")
    page.get_by_role("button", name="Retry twice").dblclick()
    page.get_by_role("link", name="Open").click()
    page.get_by_role("button", name="Hold twice").press("Enter")
    expect(page.get_by_role("button", name="Release twice")).to_be_focused()
    assert len([url for url in tab.requests if "/retry?" in url]) == 1
    shows(page, "“Release” lets it start")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()


def never_settle(page):
    """Drops the timers that turn a moved control on again, so that a slow machine is in time."""
    page.evaluate("""() => {
        const schedule = window.setTimeout;
        window.setTimeout = (run, wait) => (wait > 900 && wait <= 1000 ? 0 : schedule(run, wait));
    }""")


@pytest.mark.parametrize(
    ("path", "action", "options"),
    [
        ("admin/approvals", "Approve", {"requires_approval": True}),
        ("jobs?status=pending", "Hold", {"target": "worker"}),
    ],
)
def test_a_click_does_not_act_on_a_row_that_just_moved_there(lab, new_tab, path, action, options):
    first, *rest = (lab.ada.submit("true", name=f"row-{n}", **options) for n in range(3))
    page = (tab := new_tab(lab.admin)).go(path)
    top, middle, last = (page.get_by_role("button", name=f"{action} row-{n}") for n in range(3))
    expect(top).to_be_enabled()
    aim = top.bounding_box()
    never_settle(page)
    lab.cancel(first)
    expect(top).to_have_count(0)
    assert middle.bounding_box()["y"] == aim["y"]
    page.mouse.click(aim["x"] + aim["width"] / 2, aim["y"] + aim["height"] / 2)
    shows(page, "nothing was done")
    last.focus()
    page.keyboard.press("Enter")  # the focus says which row is meant, wherever that is
    shows(page, re.compile("(Approved|Held) “row-2”"))
    assert len([url for url in tab.requests if url.endswith(action.lower())]) == 1
    untouched = lab.job(rest[0])
    assert (untouched["held"], untouched["started_at"]) == (False, None)


def test_the_keyboards_focus_stays_with_a_row_that_changes_places(lab, new_tab):
    _, second = (lab.ada.submit("true", name=f"turn-{n}", target="worker") for n in range(2))
    page = new_tab(lab.admin).go("jobs?status=pending")
    (button := page.get_by_role("button", name="Hold turn-1")).focus()
    lab.post(f"/api/v1/jobs/{second}/priority", {"priority": 50})
    expect(page.locator("tbody tr").first).to_contain_text("turn-1")
    expect(button).to_be_focused()


def test_a_request_that_changes_is_shown_again_and_approved_only_as_shown(lab, new_tab):
    small = {"gpus": 1, "time_limit": "10m", "at": "+1h", "requires_approval": True}
    group = "g" + lab.ada.submit("true", name="grown", array="0-2", **small)
    page = (tab := new_tab(lab.admin)).go("admin/approvals")
    expect(row(page, "grown").locator("[data-label=GPU-hours]")).to_have_text("0.5")
    lab.ada.call("PATCH", f"/api/v1/groups/{group}", {"time_limit": "1h"})
    shows(page, "(3 GPU-hours in all)")
    press(page, "Approve grown")
    expect(dialog := page.get_by_role("dialog")).to_contain_text("the job asked for 1 GPU")
    lab.ada.call("PATCH", f"/api/v1/groups/{group}", {"time_limit": "30d"})
    press(page, "Yes, approve")
    expect(dialog.get_by_role("alert")).to_contain_text("2,160 GPU-hours")
    tab.forgive("status of 400")
    press(page, "Go back")
    expect(page.locator("[data-label=GPU-hours]")).to_have_text("2,160")
    send_form(page, "Approve grown", "Yes, approve")
    assert lab.get(f"/api/v1/groups/{group}")["counts"]["pending"] == 3


def test_editing_a_budget_into_anothers_place_asks_first(lab, new_tab):
    def limits():
        return [each["limit"] for each in lab.get("/api/v1/budgets")["budgets"]]

    weekly = lab.budget(user="ada", gpu_hours=10, per="week")
    lab.budget(user="ada", gpu_hours=500)
    press(row(page := new_tab(lab.admin).go("admin/budgets"), "a week"), "Edit")
    page.get_by_label("Each").select_option("month")
    press(page, "Set")
    shows(page, "would replace ada's budget of 500 GPU-hours a month")
    assert limits() == [10, 500]
    press(page, "Set")
    shows(page, "Set ada's budget of 10 GPU-hours a month")
    assert limits() == [10]
    lab.call("DELETE", f"/api/v1/budgets/{weekly['id']}")


def test_a_server_that_hangs_is_missed_too(lab, new_tab):
    (tab := new_tab()).page.clock.install()
    banner = tab.sign_in(lab.ada.token).get_by_text("The server is away")
    lab.server.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: tab.page.clock.fast_forward(15_000) or banner.count(), "the banner")
    finally:
        lab.server.send_signal(signal.SIGCONT)
    expect(banner).to_have_count(0)


def test_an_admin_approves_and_changes_a_limit_and_a_quota(lab, new_tab):
    borrower = lab.ada.gated(gpus=2, name="borrower", requires_approval=True, grace=0)
    tab = new_tab(lab.admin)
    page = tab.page
    page.get_by_role("link", name="Admin 1 to approve").click()
    press(page, "Approve borrower")
    lab.wait(borrower, "running")

    tab.go("admin/limits")
    limit = page.get_by_label("user_max_gpus")
    limit.fill("0")
    limit.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("at least 1")
    tab.forgive("status of 400")
    limit.fill("7")
    page.get_by_role("switch", name="Fair share").check()
    shows(page, "Set enable_fair_share to true")
    limit.press("Enter")  # what was typed has outlasted that change
    shows(page, "Set user_max_gpus to 7")
    settings = lab.get("/api/v1/settings")
    assert (settings["user_max_gpus"], settings["enable_fair_share"]) == (7, True)

    manifest = "kind: Queue\nmetadata: {name: vision}\nspec: {deserved: {nvidia.com/gpu: %d}}"
    lab.post("/api/v1/queues", {"manifest": manifest % 0})
    claimant = lab.gated(gpus=2, queue="vision", name="claimant")
    tab.go("queues")
    press(page, "Edit vision")
    expect(page.get_by_label("Manifest")).to_have_value(re.compile("name: vision"))
    page.get_by_label("Manifest").fill(manifest % 2)
    press(page, "Apply")
    shows(page, re.compile("Would evict 1borrower of ada.*Would start 1claimant"))
    assert lab.status(claimant) == "pending"
    audit(page)
    press(page, "Apply")
    expect(row(page, "vision")).to_contain_text("2 used · deserves 2")
    shows(page, "1 eviction")


def test_an_admin_runs_the_lab_from_its_forms(lab, new_tab):
    job = lab.ada.submit("true", name="doubtful", requires_approval=True)
    page = (tab := new_tab(lab.admin)).go("admin/approvals")
    send_form(page, "Reject doubtful", "Reject", reason="too big")
    assert "too big" in lab.job(job)["error_message"]
    send_form(page, "Add a rule", "Add", name="dear", threshold="900")
    press(row(page, "dear"), "Turn off")
    expect(row(page, "dear").locator(".badge")).to_have_text("Off")

    tab.go("admin/nodes")
    send_form(page, "Add a worker", "Add", name="attic")
    expect(page.get_by_label("Shown only now")).to_have_value(re.compile("^dibs worker "))
    press(page, "Done")
    send_form(page, "Drain attic", "Drain", reason="dusty")
    press(page, "Resume attic")
    expect(row(page, "attic")).to_contain_text("Connecting")
    send_form(page, "Remove attic", "Yes, remove")
    expect(row(page, "attic")).to_have_count(0)

    lab.add_user("temp", team="old")
    send_form(tab.go("admin/users"), "Edit temp", "Save", team="new")
    send_form(tab.go("admin/budgets"), "Set a budget", "Set", name="new", limit="2.5")
    expect(row(page, "new")).to_contain_text("2.5 GPU-hours left")
    press(row(page, "new"), "Edit")
    page.get_by_label("Each").select_option("week")
    press(page, "Set")
    shows(page, "2.5 GPU-hours a week")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert [each["per"] for each in lab.get("/api/v1/budgets")["budgets"]] == ["week"]

    tab.go("queues")
    press(page, "New queue")
    press(page, "Preview")
    shows(page, "Queue my-team would be created")
    press(page, "Apply")
    send_form(page, "Close my-team", "Yes, close")
    send_form(page, "Delete my-team", "Yes, delete")
    expect(row(page, "my-team")).to_have_count(0)

    press(page, "Use the dark theme")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_node_that_is_drained_of_some_jobs_says_why_and_can_be_resumed(lab, new_tab):
    worker, page = join(lab, "flaky", gpus=None), new_tab(lab.admin).go("admin/nodes")
    lab.wait(busy := lab.gated("never", target="worker"), "running")
    for _ in range(3):
        lab.wait(lab.submit("true", cwd="/not/mounted", target="worker"))
    expect(row(page, "flaky")).to_contain_text(re.compile("Busy.*could not start.*still takes"))
    press(page, "Resume flaky")
    expect(row(page, "flaky")).not_to_contain_text("could not start")
    lab.cancel(busy)
    lab.wait(busy)
    worker.agent.terminate()
    worker.agent.wait()
    expect(row(page, "flaky").locator("[data-label=Status]")).to_have_text("Offline")
    expect(page.get_by_role("button", name="Resume flaky")).to_have_count(0)
    send_form(page, "Drain flaky", "Drain", reason="dusty")
    expect(row(page, "flaky")).to_contain_text("dusty")
    send_form(page, "Drain flaky", "Drain", at="+2h", duration="1h", reason="new fans")
    expect(row(page, "new fans")).to_contain_text("Maintenance")
    page.get_by_role("button", name="Call off drain").click()
    expect(page.get_by_text("new fans")).to_have_count(0)
    send_form(page, "Remove flaky", "Yes, remove")


def test_markup_and_escape_sequences_show_as_text(lab, new_tab):
    output = f"{MARKUP}\\033]0;title\\007\\033]8;;http://x/\\033\\\\\\033[31mred\\033[0m\\033[2J\\033[6n\\n"
    name = f"{MARKUP}\x1b[31m\u202e"
    lab.wait(job := lab.ada.shell(f"printf '{output}'; exit 1", name=name, gpus=1))
    lab.ada.gated(name=name, gpus=1)
    lab.ada.gated(name=name, requires_approval=True)
    tab = new_tab(lab.admin)
    for path in ("", "jobs", "queues", "admin/approvals", f"jobs/{job}"):
        page = tab.go(path)
        shows(page, f"{MARKUP}␛[31m\\u202e")
        assert page.locator("body img, body b").count() == 0
    expect(page.get_by_role("log")).to_have_text(f"{MARKUP}red")
    red = page.get_by_role("log").get_by_text("red", exact=True)
    expect(red).to_have_css("color", "rgb(255, 131, 137)")
    # The policy holds even if some code were to try.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    tab.forgive("TrustedHTML")


def test_a_log_reads_as_in_a_terminal_however_it_is_cut_up(lab, new_tab):
    page = (tab := new_tab(lab.ada)).page
    for text, screen in SCREENS.items():
        assert page.evaluate(SCREEN_OF, [text]) == page.evaluate(SCREEN_OF, list(text)) == screen

    script = "seq 100000; until [ -e flood ]; do sleep 0.1; done; seq 1000000; sleep 600"
    lab.wait(job := lab.ada.shell(script), "running")
    eventually(lambda: lab.log(job, tail=1) == b"100000\n")
    lines = tab.go(f"jobs/{job}").locator(".lines > div")
    expect(lines.nth(-2)).to_have_text("100000")
    expect(lines.nth(-2)).to_be_in_viewport()
    page.get_by_role("button", name="Show earlier output").click()
    expect(lines.first).to_have_text("99002")
    press(page, "Go to the end")
    lab.open_gate("flood")
    expect(lines.nth(-2)).to_have_text("1000000")
    assert lines.count() <= 1000


def test_each_role_is_offered_only_its_own_and_a_revoked_token_signs_it_out(lab, new_tab):
    lab.ada.submit("secret-program", target="worker")
    onlooker, tab = lab.add_user("onlooker", "viewer"), new_tab()
    page = tab.page
    page.goto(onlooker.json("open")["url"].replace("#/?", "#/jobs?q=kept&"))
    shows(page, "Signed in as onlooker")
    assert page.url == f"{lab.url}/#/jobs?q=kept"
    for path in sorted(set(PAGES) - {"admin/users", "admin/audit", "admin/tokens"}):
        main = tab.go(path).locator("main")
        assert main.locator("button:not(.opener), input:not([type=search])").count() == 0, path
        assert not re.search("secret-program|Users|Audit", main.inner_text()), path
    (token,) = onlooker.get("/api/v1/tokens")["tokens"]
    lab.call("DELETE", f"/api/v1/tokens/{token['id']}")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    assert "onlooker" not in page.content()
    tab.forgive("status of 401")  # of a request that was under way


def test_every_page_is_accessible_on_a_phone_and_on_a_desk(lab, new_tab):
    lab.wait(lab.ada.shell("echo it fell over; exit 1", gpus=1))
    lab.ada.gated(gpus=1, name="a-very-long-name-" * 8)
    lab.ada.submit("echo", "{index}", array="1-3", requires_approval=True)
    lab.budget(team="vision", gpu_hours=100)
    lab.rule("cost_exceeds", 50)
    lab.post("/api/admin/workers", {"name": "spare"})
    for options in ({}, NARROW_AND_DARK):
        tab = new_tab(lab.admin, **options)
        for path in PAGES:
            audit(tab.go(path))


def test_open_signs_in_to_a_personal_server_which_is_missed_while_away(idle_team, new_tab):
    own = idle_team.start()
    tab = new_tab(url=own.url)
    (page := tab.page).goto(own.json("open")["url"])
    shows(page, "No jobs yet")
    audit(page)
    own.kill()
    expect(page.get_by_role("alert")).to_contain_text("The server is away")
    own.start("--port", httpx.URL(own.url).port).gated(name="back-again", gpus=1)
    expect(page.locator("a.gpu")).to_contain_text("back-again")
    expect(page.get_by_role("alert")).to_have_count(0)
    tab.forgive("net::ERR_")

    # The first user turns on team mode, which must not shut out the browser that added them.
    tab.go("admin/users")
    press(page, "Add a user")
    page.get_by_label("Name").fill("first")
    press(page, "Add")
    token = page.get_by_label("Shown only now").input_value()
    assert own.holding(token).get("/api/v1/me")["name"] == "first"
    own.add_user("second")
    expect(row(page, "second").first).to_be_attached()
    press(page, "Done")
    press(page, "Sign out")
    expect(page.get_by_label("Token", exact=True)).to_be_visible()
    tab.forgive("status of 401")


def test_the_sessions_of_two_servers_on_one_host_both_last(lab, idle, new_tab):
    own, first = idle.start(), new_tab(lab.ada)
    second = first.context.new_page()
    for _ in range(2):  # the second sign-in replaces the first one's cookie
        second.goto("about:blank")
        second.goto(own.json("open")["url"])
        shows(second, "Signed in as")
    assert len(first.context.cookies()) == 2
    for page in (first.page, second):
        page.reload()
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    press(second, "Sign out")
    expect(second.get_by_label("Token", exact=True)).to_be_visible()
    assert len(first.context.cookies()) == 1
    first.page.reload()
    expect(first.page.get_by_role("button", name="Sign out")).to_be_visible()


def test_jobs_that_share_a_gpu_each_have_their_part_of_the_map_and_the_timeline(lab, new_tab):
    lab.gated("shared", gpus=0.5, devices=[0])
    tab = new_tab(lab.ada)
    quarter, page = lab.ada.gated("shared", gpus=0.25, devices=[0], name=MARKUP), tab.page
    card, parts = page.locator(".gpu.shared"), page.locator(".gpu.shared .part")
    expect(card).to_contain_text("2 jobs")
    expect(card).to_contain_text("0.25 free")
    widths = [part.bounding_box()["width"] / card.bounding_box()["width"] for part in parts.all()]
    assert widths == pytest.approx([0.5, 0.25], abs=0.01)
    audit(page)
    parts.last.click()
    expect(page.locator("main")).to_contain_text("0.25 of one GPU")
    assert page.url.endswith(quarter)

    tab.go("/queues")
    runs = (
        page.locator(f".timeline :has(> title:has-text('{n} of GPU 0')) > .run")
        for n in (0.5, 0.25)
    )
    upper, lower = (run.bounding_box() for run in runs)
    assert upper["y"] + upper["height"] < lower["y"]
