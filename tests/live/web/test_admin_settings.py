"""The settings for signing up and for logs, and a job whose logs have gone."""

from playwright.sync_api import expect

from tests.support.lab import eventually
from tests.support.web.pages import audit, shows


def test_an_admin_limits_the_logs_and_a_jobs_page_says_where_its_log_went(lab, new_tab):
    job = lab.wait(lab.ada.shell("echo hello"))["job_id"]
    lab.sql(f"UPDATE jobs SET completed_at = completed_at - 7200 WHERE id = '{job}'")
    lab.dibs("-d", "2 hours ago", lab.job(job)["attempts"][0]["log_path"], program=["touch"])
    page = (tab := new_tab(lab.admin)).go("admin/limits")
    page.get_by_label("signup_role").select_option("lead")
    shows(page, "Set signup_role to lead")
    for name, text in (("max_log_storage", "100Gi"), ("max_log_age", "1h")):
        page.get_by_label(name).fill(text)
        page.get_by_label(name).press("Enter")
        shows(page, f"Set {name} to {text}")
        expect(page.get_by_label(name)).to_have_value(text)
    audit(page)
    eventually(lambda: lab.job(job)["logs_removed"])
    shows(tab.go(f"jobs/{job}"), "Its logs were removed, since max_log_age is 1h.")
