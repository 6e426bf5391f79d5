"""The dashboard acts only on what its user has seen, and on each request once."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.web.pages import audit, lose_next_reply, press, row, send_form, shows, toasts
from tests.support.web.queues import GPU, apply_queue, manifest

pytestmark = pytest.mark.sqlite_only


def edit_queue(page, name, **spec):
    press(page, f"Edit {name}")
    page.get_by_label("Manifest").fill(manifest(name, **spec))
    return page.get_by_role("dialog")


def dry_run(lab, name, **spec):
    return lab.dibs("queue", "apply", "-f", "-", "--dry-run", input=manifest(name, **spec)).stdout


def test_a_quota_is_applied_only_with_the_effect_that_was_shown(lab, new_tab):
    apply_queue(lab, "late", deserved={GPU: 0})
    lab.wait(victim := lab.ada.gated(gpus=2, name="victim", grace=0), "running")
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
    audit(page)
    assert re.search(f"{victim} +evict +in (59m|1h)", dry_run(lab, "late", deserved={GPU: 2}))
    press(page, "Apply")
    shows(page, "Queue late is changed")
    lab.limits(min_runtime_seconds=0)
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

    budget = lab.budget(user="lena", gpu_hours=100)
    press(row(tab.go("admin/budgets"), "lena"), "Edit")
    lab.budget(user="lena", gpu_hours=5)
    page.get_by_label("Past it").select_option("warn")
    press(page, "Set")
    shows(page, "Set lena's budget of 5 GPU-hours a month (warn)")
    lab.call("DELETE", f"/api/v1/budgets/{budget['id']}")

    job = lab.submit("true", name="edited", target="worker", time_limit="1h")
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

    lab.cancel(job := lab.ada.submit("true", name="again", target="worker"))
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
