"""One server and one browser for each module of the dashboard's tests."""

import pytest

from tests.support.web.browser import Tab, chromium, find_chromium
from tests.support.web.showroom import small_lab


@pytest.fixture(scope="module")
def browser(needs):
    needs(find_chromium(), "chromium")
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with small_lab(new_shared_database()) as lab:
        yield lab


@pytest.fixture
def new_tab(browser, lab):
    tabs = []

    def open_one(person=None, url=lab.url, **options):
        tabs.append(tab := Tab(browser, url, **options))
        if person:
            tab.sign_in(person.token)
        return tab

    yield open_one
    for tab in tabs:
        tab.close()
    for job in lab.get("/api/v1/jobs", status=["running", "pending", "blocked"])["jobs"]:
        lab.cancel(job["job_id"])
        lab.wait(job["job_id"])
    for tab in tabs:
        tab.check()
