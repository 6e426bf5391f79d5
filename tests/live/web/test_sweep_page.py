"""A sweep's causes, table and plot, and a log that a progress bar fills, in real Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.support.lab import eventually
from tests.support.sweeps import CAUSES, run_sweep
from tests.support.web.pages import audit, press, shows

pytestmark = pytest.mark.sqlite_only

NARROW = {"width": 360, "height": 740}


def test_one_page_shows_the_three_causes_and_the_best_run(lab, new_tab):
    lab.limits(cpu_job_max_concurrent=None)
    group, tab = run_sweep(lab), new_tab(lab.holding(lab.new_token()))
    page = tab.go("")
    expect(page.locator(".digest .error-line")).to_contain_text(CAUSES)
    tab.go(f"jobs?group={group}")
    expect(page.locator(".causes .error-line")).to_contain_text(CAUSES)
    rows = page.locator(".results tbody tr")
    press(page, "loss")
    expect(rows.first.locator(".cell")).to_have_text(
        ["0.01", "128", "-0.128", "0.128", str(2**70), "=1+1"]
    )
    expect(rows.last).to_contain_text("'loss' is NaN")
    press(page, "loss")
    expect(rows.first).to_contain_text("0.936")
    expect(rows.last).to_contain_text("'loss' is NaN")
    shows(page, "1 job wrote a bad result")
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert next(csv.DictReader(download.value.path().read_text().splitlines()))["lr"] == "0.001"

    points = page.locator(".point")
    expect(points).to_have_count(6)
    shows(page, "lr (log scale)")
    lowest = max(points.all(), key=lambda point: point.bounding_box()["y"])
    expect(lowest).to_have_text("lr=0.01, width=128: loss -0.128")
    page.get_by_label("Result", exact=True).select_option("val.acc")
    expect(points).to_have_count(7)
    audit(page)
    page.set_viewport_size(NARROW)
    audit(page)

    page.locator(".causes").get_by_role("link", name="1 job").click()
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()
    expect(page.locator(".note .error-line")).to_have_text(CAUSES[2])
    tab.go(f"jobs?group={group}&sort=loss")
    (lab.work / "mended").touch()
    page.get_by_role("button", name=f"Retry 2 jobs that failed with {CAUSES[0]}").click()
    shows(page, "Retried 2 jobs")
    expect(page.locator(".causes .error-line")).to_contain_text(CAUSES[1:])
    expect(rows.first).to_contain_text("-0.512")
    press(page, f"With changes, run those that failed with {CAUSES[2]}")
    page.get_by_label("Variables").fill("WARMUP=0")
    press(page, "Run")
    shows(page, "Retried “scan” as 1 job")
    expect(page.locator(".causes .error-line")).to_contain_text([CAUSES[1]])
    again = lab.wait(lab.get("/api/v1/jobs", limit=1)["jobs"][0]["job_id"])["job_id"]
    assert lab.get(f"/api/v1/dashboard/jobs/{again}")["env_names"] == ["WARMUP"]
    rows.first.get_by_role("link").click()
    expect(page.locator(".result")).to_contain_text(f"seed{2**70}")


def test_the_line_before_twenty_thousand_updates_of_a_progress_bar_is_in_view(lab, new_tab):
    bar = r"""awk 'BEGIN { for (n = 1; n <= 20000; n++) printf "\r%0100d|bar %d", 0, n }'"""
    later = r"until [ -e on ]; do sleep 0.1; done; printf '\r\033[Kdone\nafter'"
    job = lab.shell(f"echo before; {bar}; {later}")
    eventually(lambda: lab.log(job, tail=1, shown=True).endswith(b"bar 20000"))
    lines = new_tab(lab.holding(lab.new_token())).go(f"jobs/{job}").locator(".lines > div")
    expect(lines).to_have_text(["before", f"{0:0100}|bar 20000"])
    lab.open_gate("on")
    expect(lines).to_have_text(["before", "done", "after"])


def test_failures_whose_environment_has_expired_offer_the_command_that_retries_them(lab, new_tab):
    group = lab.post("/api/v1/jobs", {"command": ["false", "{index}"], "array": "1-2"})["group_id"]
    assert lab.get(f"/api/v1/groups/{group}/wait", timeout=55)["is_terminal"]
    lab.stop()
    lab.sql(f"UPDATE jobs SET completed_at = completed_at - {15 * 86400}")
    lab.start()
    page = new_tab(lab.holding(lab.new_token())).go(f"jobs?group={group}")
    shows(page, command := f"dibs retry {group} --failed")
    expect(page.get_by_role("button", name=re.compile("^Retry|changes"))).to_have_count(0)
    lab.dibs(*command.split()[1:])
    expect(page.get_by_role("button", name="Retry failures")).to_be_visible()
