"""The dashboard reports what has happened, and acts once, and only on what it has shown."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.lab import eventually
from tests.support.web.pages import (
    audit,
    lose_next_reply,
    press,
    row,
    send_form,
    shows,
    tick,
    toasts,
)
from tests.support.web.queues import GPU, apply_queue, manifest

pytestmark = pytest.mark.sqlite_only

NOWHERE = {"target": "worker"}  # no worker joins, so such a job waits


@pytest.fixture(autouse=True)
def no_queues_are_left(lab):
    """Deletes the queues that a test made, once `new_tab` has ended its jobs."""
    yield
    for queue in lab.get("/api/v1/queues")["queues"]:
        if queue["name"] not in ("root", "default"):
            lab.call("DELETE", f"/api/v1/queues/{queue['name']}")


# What is reported


def test_a_cancel_and_a_submission_say_what_became_of_the_job(lab, new_tab):
    lab.wait(job := lab.ada.gated("late", name="late"), "running")
    page = new_tab(lab.ada).go("jobs?q=late")
    press(page, "Cancel late")
    lab.open_gate("late")
    lab.wait(job, "completed")
    press(page, "Yes, cancel")
    expect(toasts(page)).to_have_text(["“late” had already completed."])

    script = "trap '' TERM; touch deaf; until [ -e heard ]; do sleep 0.1; done"
    lab.wait(deaf := lab.ada.shell(script, name="late-deaf", grace=60), "running")
    send_form(page, "Cancel late-deaf", "Yes, cancel")
    expect(toasts(page).last).to_contain_text("has been told to stop, and is still running")
    lab.open_gate("heard")
    lab.wait(deaf, "cancelled")

    press(page, "Submit a job")
    page.get_by_label("Command").fill("true")
    page.get_by_text("When", exact=True).click()
    page.get_by_label("After success of").fill(deaf)
    press(page, "Submit")
    shows(page, f"It was cancelled, since it was to follow {deaf}")


def test_an_edit_of_whose_success_a_job_awaits_keeps_the_others_that_it_follows(lab, new_tab):
    old, new, ended, failed = (lab.ada.submit("true", **NOWHERE) for _ in range(4))
    follows = {"after": [old], "after_any": [ended], "after_failed": [failed]}
    job = lab.ada.submit("true", name="tidy-up", **follows)
    page = new_tab(lab.ada).go(f"jobs/{job}")
    press(page, "Edit tidy-up")
    page.get_by_text("Resources and more").click()
    page.get_by_label("After success of").fill(new)
    press(page, "Save")
    shows(page, "Changed “tidy-up”")
    assert {kind: lab.job(job)[kind] for kind in follows} == follows | {"after": [new]}


def test_a_sweep_that_is_ticked_with_its_jobs_is_deleted_once(lab, new_tab):
    first = lab.ada.submit("true", name="doomed", array="1-4", **NOWHERE)
    lab.post("/api/v1/cancel", {"jobs": [f"g{first}"]})
    page = new_tab(lab.ada).go("jobs?q=doomed")
    press(page, "doomed")
    expect(boxes := page.get_by_label("Select doomed")).to_have_count(5)
    for box in boxes.all():
        box.check()
    send_form(page, "Delete 5", "Yes, delete")
    expect(toasts(page)).to_have_text(["Deleted 4 jobs of “doomed”."])
    assert lab.get("/api/v1/jobs", group=f"g{first}")["total"] == 0


def test_a_bulk_retry_runs_a_job_before_its_follower(lab, new_tab):
    def chain(name):
        leader = lab.ada.shell("test -e repaired", name=f"chain-{name}")
        lab.wait(follower := lab.ada.submit("true", name=f"chain-{name}-next", after=[leader]))
        return leader, follower

    plain, (first_try, follower) = chain("plain"), chain("retried")
    # After this retry, the job that leads is newer than its follower.
    lab.wait(leader := lab.ada.post(f"/api/v1/jobs/{first_try}/retry")["job_id"], "failed")
    page = (tab := new_tab(lab.ada)).go("jobs?q=chain")
    tab.forgive("status of 400")
    tick(page, *plain, leader, follower)
    lab.open_gate("repaired")
    press(page, "Retry 4")
    shows(page, "Retried 4 jobs")
    ran = {job["name"]: lab.wait(job["job_id"]) for job in lab.get("/api/v1/jobs", limit=4)["jobs"]}
    assert [job["status"] for job in ran.values()] == ["completed"] * 4
    for name in ("chain-plain", "chain-retried"):
        assert ran[name]["completed_at"] <= ran[f"{name}-next"]["started_at"]

    lab.cancel(gone := lab.ada.submit("true", **NOWHERE))
    orphan = lab.ada.submit("true", name="chain-orphan", after=[gone])
    press(page, "Retry chain-orphan")
    shows(page, f"would be cancelled, since it was to follow {gone}")
    assert lab.get("/api/v1/jobs", limit=1)["jobs"][0]["job_id"] == orphan


def test_a_sweep_counts_its_held_jobs(lab, new_tab):
    first = lab.ada.submit("true", name="partly", array="1-4", **NOWHERE)
    lab.post(f"/api/v1/jobs/{first}/hold")
    sweep = row(page := new_tab(lab.ada).go("jobs?q=partly"), "partly")
    expect(sweep.locator(".progress")).to_have_text("1 held · 3 queued")
    expect(sweep.locator(".badge")).to_have_text("Queued")
    expect(sweep.get_by_role("button", name="Release partly")).to_be_visible()
    assert re.search(
        "pending .*partly.*3 pending, 1 held", lab.dibs("list", env={"COLUMNS": 200}).stdout
    )
    press(page, "Hold partly")
    expect(sweep.locator(".badge")).to_have_text("Held")
    expect(toasts(page)).to_have_text(["Held 4 jobs of “partly”."])

    lab.post(f"/api/v1/jobs/{lab.get('/api/v1/jobs', limit=1)['jobs'][0]['job_id']}/release")
    lab.limits(job_visibility="own")
    lab.submit("true", **NOWHERE)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".tile").first).to_have_text("Queued5in the lab; you can see 4")
    shows(page, "partly 4 jobs · 3 held · adaNo matching worker")
    lab.limits(job_visibility="all")


def test_a_sweeps_failures_can_be_reached_after_they_were_run_again(lab, new_tab):
    fay = lab.add_user("fay")
    group = "g" + fay.shell("test {index} = 0 -o -e healed", name="flaky", array="0-3")
    lab.get(f"/api/v1/groups/{group}/wait")
    lab.open_gate("healed")
    fay.post(f"/api/v1/groups/{group}/retry")
    lab.get(f"/api/v1/groups/{group}/wait")
    page = new_tab(fay).page
    page.get_by_role("link", name="3 failed", exact=True).click()
    expect(row(page, "flaky").locator(".progress")).to_contain_text("4 completed · 3 failed before")
    press(page, "flaky")
    expect(failures := page.locator("tr.member", has_text="Failed")).to_have_count(3)
    expect(failures.first).to_contain_text(re.compile("Retried as [0-9a-f]{8}, which completed"))
    expect(failures.get_by_role("button", name="Retry")).to_have_count(0)
    page.get_by_role("link", name="3 failed before").click()
    expect(page.locator("table.jobs .badge")).to_have_text(["Failed"] * 3)


def test_a_choice_that_did_not_reach_the_server_goes_back(lab, new_tab):
    page = (tab := new_tab(lab.admin)).go("admin/limits")
    tab.forgive("net::ERR_")
    page.route("**/api/v1/settings", lambda route: route.abort())
    (choice := page.get_by_label("job_visibility")).select_option("own")
    shows(page, "may or may not have been done")
    expect(choice).to_have_value("all")
    page.unroute_all()

    tab.go("jobs?status=failed")
    page.route("**/dashboard/jobs?*", lambda route: route.abort())
    page.get_by_label("User").select_option("root-2")
    shows(page, "that choice was taken back")
    expect(page.get_by_label("User")).to_have_value("")
    assert page.url.endswith("#/jobs?status=failed")


def test_queues_show_what_they_deserve_and_whether_they_give_back(lab, new_tab):
    for team in ("team-a", "team-b"):
        apply_queue(lab, team, deserved={"nvidia.com/h100": 1}, reclaimable=team == "team-a")
    lab.wait(lab.gated(gpus=2, queue="team-b", grace=0), "running")
    page = (tab := new_tab(lab.admin)).go("queues")
    expect(row(page, "team-a").locator(".amounts")).to_have_text("h100: 0 used · deserves 1")
    expect(row(page, "team-b").locator(".amounts")).to_have_text(
        "h100: 2 used (1 borrowed, and not reclaimable) · deserves 1"
    )
    assert re.search(r"team-b +1\+0 +h100 +2 +1 +1", lab.dibs("queue", "list").stdout)
    legend = tab.go("").locator(".map ~ .legend")
    expect(legend).to_contain_text("borrowed, and cannot be taken back")
    expect(legend).not_to_contain_text("may be taken back")
    apply_queue(lab, "team-b", deserved={GPU: 1})
    expect(legend).to_contain_text("borrowed, and may be taken back")


def test_usage_and_budgets_give_the_figures_of_the_commands(lab, new_tab):
    una, _ = (lab.add_user(name, team="optics") for name in ("una", "uri"))
    now, hour = time.time(), 3600
    # Her run lies within seven days, and before the first of the last seven dates.
    for name, gpus, began in [("una", 72_000, 7 * 24 * hour - 300), ("uri", 432_000, 600)]:
        lab.sql(
            "INSERT INTO usage (job_id, user_id, user_name, team, queue, provider, gpus, "
            f"started_at, ended_at, usd) VALUES ('made-up', 0, '{name}', 'optics', 'default', "
            f"'local', {gpus + 36}, {now - began}, {now - began + 1}, 0)"
        )
    lab.sql("UPDATE usage SET idle_gpu_seconds = 5400 WHERE job_id = 'made-up'")
    page = (tab := new_tab(una)).go("admin/usage?by=team&days=7")
    expect(row(page, "optics").locator("[data-label=GPU-hours]")).to_have_text("20.01")
    expect(row(page, "optics").locator("[data-label='Of which idle']")).to_have_text("1.5")
    expect(row(page, "optics").locator(".lead")).to_have_text("Yours, in optics")
    shows(page, re.compile(r"Only your own jobs.*From \w+ \d+, \d\d:\d\d to .* UTC"))
    listed = una.dibs("usage", "--by", "team", "--since", "7d")
    assert re.search(r"optics +0 +20\.01", listed.stdout)
    assert "only your own jobs" in listed.stderr

    budget = lab.budget(user="una", gpu_hours=159.579)
    lab.sql("DELETE FROM usage WHERE job_id = 'made-up'")
    expect(row(tab.go("admin/budgets"), "una").locator("strong")).to_have_text(
        re.compile(r"^(159\.57|139\.56) GPU-hours left")  # less her run, if it was in this month
    )
    lab.call("DELETE", f"/api/v1/budgets/{budget['id']}")


def test_a_drain_a_resume_and_a_close_say_what_state_they_left(lab, new_tab):
    lab.post("/api/v1/workers", {"name": "loft"})
    page = (tab := new_tab(lab.admin)).go("admin/nodes")
    send_form(page, "Drain loft", "Drain", at="+2h")
    expect(toasts(page).last).to_contain_text("Maintenance of loft starts at")
    lab.post("/api/v1/workers/loft/drain")
    press(page, "Resume loft")
    expect(toasts(page).last).to_contain_text(re.compile("connecting.*maintenance at"))
    lab.call("DELETE", "/api/v1/workers/loft")

    apply_queue(lab, "busy")
    lab.submit("true", queue="busy", **NOWHERE)
    send_form(tab.go("queues"), "Close busy", "Yes, close")
    expect(toasts(page).last).to_have_text("Queue busy is closing, with 1 job left.")


# What is acted on


def edit_queue(page, name, **spec):
    press(page, f"Edit {name}")
    page.get_by_label("Manifest").fill(manifest(name, **spec))
    return page.get_by_role("dialog")


def dry_run(lab, name, **spec):
    return lab.dibs("queue", "apply", "-f", "-", "--dry-run", input=manifest(name, **spec)).stdout


def test_a_quota_is_applied_only_with_the_effect_that_was_shown(lab, new_tab):
    apply_queue(lab, "late", deserved={GPU: 0})
    deaf = "trap '' TERM; until [ -e evicted ]; do sleep 0.1; done"
    lab.wait(victim := lab.ada.shell(deaf, gpus=2, name="victim", grace=600), "running")
    page = (tab := new_tab(lab.admin)).go("queues")
    dialog = edit_queue(page, "late", deserved={GPU: 2})
    press(page, "Preview")
    expect(dialog).to_contain_text("Would evict nothing")
    claimant = lab.gated(gpus=2, queue="late", name="claimant")
    press(page, "Apply")
    tab.forgive("status of 409")
    expect(dialog).to_contain_text(re.compile("differs from what was shown.*Would evict 1victim"))
    assert (lab.job(victim)["attempt"], lab.status(claimant)) == (1, "pending")

    lab.limits(min_runtime_seconds=3600)
    press(page, "Preview")
    expect(dialog).to_contain_text(re.compile(r"Would evict 1victim of ada \w+ in (59m|1h)"))
    expect(row(dialog, "deserved").locator("td")).to_have_text(["0", "2"])
    assert re.search(f"{victim} +evict +in (59m|1h)", dry_run(lab, "late", deserved={GPU: 2}))
    press(page, "Apply")
    shows(page, "Queue late is changed")
    lab.limits(min_runtime_seconds=0)
    eventually(lambda: lab.job(victim)["stopping"])
    dialog = edit_queue(page, "late", deserved={GPU: 2}, weight=2)
    press(page, "Preview")
    expect(dialog).to_contain_text(re.compile("Would evict 1victim.*also without this change"))
    lab.open_gate("evicted")
    lab.wait(claimant, "running")


def test_saving_a_queue_keeps_what_someone_else_has_changed(lab, new_tab):
    apply_queue(lab, "shared", weight=1, capability={GPU: 2})
    page = new_tab(lab.admin).go("queues")
    dialog = edit_queue(page, "shared", weight=3, capability={GPU: 2})
    apply_queue(lab, "shared", weight=2, capability={GPU: 1})
    press(page, "Apply")
    expect(dialog).to_contain_text("someone changed weight from 1 to 2 meanwhile")
    expect(dialog.locator("tbody tr")).to_have_text(["weight23"])
    press(page, "Apply")
    shows(page, "Queue shared is changed")
    spec = lab.get("/api/v1/queues/shared")["spec"]
    assert (spec["weight"], spec["capability"]) == (3, {GPU: "1"})


def test_a_form_sends_only_its_changes_and_shows_a_conflict(lab, new_tab):
    lab.add_user("lena", "lead", team="old")
    page = (tab := new_tab(lab.admin)).go("admin/users")
    press(page, "Edit lena")
    lab.call("PATCH", "/api/v1/users/lena", {"role": "researcher", "team": "theirs"})
    page.get_by_label("Team", exact=True).fill("mine")
    press(page, "Save")
    conflict = page.get_by_role("dialog").locator("tbody tr > *")
    expect(conflict).to_have_text(["Team", "old", "theirs", "mine"])
    audit(page)
    press(page, "Save")
    expect(toasts(page).first).to_have_text("Changed lena: researcher, in team mine")
    press(page, "Edit root-2")
    page.get_by_label("Role").select_option("lead")
    press(page, "Save")
    shows(page, "That is your own role")
    press(page, "Cancel")

    budget = lab.budget(user="lena", gpu_hours=100)
    press(row(tab.go("admin/budgets"), "lena"), "Edit")
    lab.budget(user="lena", gpu_hours=5)
    page.get_by_label("Past it").select_option("warn")
    press(page, "Set")
    shows(page, "Set lena's budget of 5 GPU-hours a month (warn)")
    lab.call("DELETE", f"/api/v1/budgets/{budget['id']}")

    job = lab.submit("true", name="edited", time_limit="1h", **NOWHERE)
    press(tab.go(f"jobs/{job}"), "Edit edited")
    lab.call("PATCH", f"/api/v1/jobs/{job}", {"time_limit": "2h"})
    page.get_by_label("Time limit").fill("3h")
    press(page, "Save")
    expect(conflict).to_have_text(["Time limit", "1h", "2h", "3h"])
    assert lab.job(job)["time_limit"] == 7200
    press(page, "Cancel")
    press(page, "Priority edited")
    lab.post(f"/api/v1/jobs/{job}/priority", {"priority": 7})
    press(page, "Set the priority")
    shows(page, "Someone set the priority to 7")
    assert lab.job(job)["priority_override"] == 7


def test_a_sweep_that_has_changed_is_shown_again_before_it_is_deleted(lab, new_tab):
    path = "/api/v1/groups/g" + lab.ada.shell(
        "test {index} = 0 -o -e ok", name="mixed", array="0-1"
    )
    lab.get(f"{path}/wait")
    page = new_tab(lab.ada).go("jobs?status=failed&q=mixed")
    page.get_by_label("Select mixed").check()
    press(page, "Delete 1")
    shows(page, "All of “mixed” goes: 1 failed, 1 completed.")
    lab.open_gate("ok")
    lab.ada.post(f"{path}/retry")
    lab.get(f"{path}/wait")
    press(page, "Yes, delete")
    shows(page, "has changed since it was shown. All of “mixed” goes: 1 failed, 2 completed.")
    assert lab.get(path)["deleted"] == 0


def test_a_second_retry_asks_first_even_on_a_page_that_is_behind(lab, new_tab):
    def retries():
        return [each for each in lab.get("/api/v1/jobs")["jobs"] if each["retry_of"] == job]

    lab.cancel(job := lab.ada.submit("true", name="again", **NOWHERE))
    page = (tab := new_tab(lab.ada)).go("jobs?status=cancelled&q=again")
    page.route("**/dashboard/jobs?*", lambda _: None)  # the page hears no news
    first = lab.ada.post(f"/api/v1/jobs/{job}/retry")["job_id"]
    press(page, "Retry again")
    tab.forgive("status of 409")
    expect(page.get_by_role("dialog")).to_contain_text(f"has been retried already, as {first}")
    page.unroute_all(behavior="ignoreErrors")
    page.reload()
    expect(row(page, "again")).to_contain_text(f"Retried as {first}, which is queued")
    press(page, "Retry again")
    expect(page.get_by_role("dialog")).to_contain_text("would run beside")
    assert len(retries()) == 1
    press(page, "Yes, retry again")
    shows(page, "Retried “again” as")
    assert len(retries()) == 2


def test_an_answer_goes_when_a_field_changes(lab, new_tab):
    page = new_tab(lab.admin).go("queues")
    page.keyboard.press("n")
    page.get_by_label("Command").fill("true")
    press(page, "Dry run")
    expect(answer := page.locator("dialog .outcome")).to_contain_text("would start at once")
    page.get_by_label("GPUs").fill("2")
    expect(answer).to_be_empty()

    under_way = []
    page.route("**/api/v1/jobs", lambda route: under_way.append(route))
    with page.expect_request("**/api/v1/jobs"):
        press(page, "Dry run")
    page.get_by_label("GPUs").fill("1")
    under_way[0].continue_()
    expect(answer).to_have_text("The form changed meanwhile. Try again.")
    press(page, "Cancel")

    dialog = edit_queue(page, "default", weight=2)
    press(page, "Preview")
    expect(dialog).to_contain_text("would be changed")
    page.get_by_label("Manifest").press("Enter")
    expect(answer).to_be_empty()


def test_a_dialog_says_that_a_slow_change_is_under_way(lab, new_tab):
    page, under_way = new_tab(lab.admin).go(f"jobs/{lab.submit('true', hold=True)}"), []
    page.route("**/api/v1/cancel", lambda route: under_way.append(route))
    page.get_by_role("button", name="Cancel").click()
    press(page, "Yes, cancel")
    expect(page.get_by_role("dialog")).to_contain_text("Closing the dialog does not stop it")
    under_way[0].continue_()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_what_is_made_again_after_a_lost_reply_is_made_once(lab, new_tab):
    def twice(path, opener, action, **typed):
        lose_next_reply(page, f"/api/v1/{path}")
        press(page, opener)
        for name, text in typed.items():
            page.locator(f"dialog [name={name}]").fill(text)
        press(page, action)
        expect(page.locator("dialog .note.bad")).to_be_visible()
        press(page, action)
        expect(page.locator("dialog").get_by_role("button", name=action)).to_have_count(0)

    def secret():
        shown = page.get_by_label("Shown only now").input_value()
        press(page, "Done")
        return shown

    page = (tab := new_tab(lab.admin)).go("admin/approvals")
    tab.forgive("net::ERR_")
    twice("approval-rules", "Add a rule", "Add", name="dear", threshold="900")
    shows(page, "the two count as one")
    assert len(lab.get("/api/v1/approval-rules")["rules"]) == 1
    send_form(page, "Add a rule", "Add", name="dear", threshold="900")
    expect(toasts(page).last).to_have_text("The rule dear was there already.")

    tab.go("admin/users")
    twice("users", "Add a user", "Add", name="nora")
    assert lab.holding(secret()).get("/api/v1/me")["name"] == "nora"
    twice("tokens", "New token nora", "Make it", name="laptop")
    tokens = lab.holding(secret()).get("/api/v1/tokens")["tokens"]
    assert [each["name"] for each in tokens] == ["first", "laptop"]

    tab.go("admin/nodes")
    twice("workers", "Add a worker", "Add", name="shed")
    assert secret().startswith("dibs worker ")
    twice("nodes/drain", "Drain shed", "Drain", at="+2h", duration="1h")
    assert len(lab.get("/api/v1/workers")["workers"][0]["drains"]) == 1


def test_a_team_that_was_deleted_while_its_form_was_open_is_not_made_again(lab, new_tab):
    lab.post("/api/v1/teams", {"name": "gone"}, expect=201)
    page = new_tab(lab.admin).go("admin/users")
    press(page, "Edit team gone")
    page.get_by_role("dialog").get_by_label("Queue").select_option("default")
    lab.call("DELETE", "/api/v1/teams/gone")
    press(page, "Save")
    shows(page, "Someone deleted this while the form was open")
    assert "gone" not in [team["name"] for team in lab.get("/api/v1/teams")["teams"]]
