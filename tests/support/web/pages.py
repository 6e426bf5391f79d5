"""Using a page as a person would, and checking that anyone could."""

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

from tests.support.web.browser import PATIENCE_MS

expect.set_options(timeout=PATIENCE_MS)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def shows(page, text):
    expect(page.locator("body")).to_contain_text(text)


def row(page, text):
    return page.locator("tbody tr", has_text=text)


def toasts(page):
    return page.locator(".toast > span")


def tick(page, *ids):
    for each in ids:
        page.locator(f"tr:has(.what .id:text-is('{each}'))").get_by_role("checkbox").check()


def lose_next_reply(page, path):
    """Lets the next POST to that path reach the server, and drops the reply."""

    def drop(route):
        if route.request.method != "POST":
            return route.continue_()
        route.fetch()
        route.abort()
        return page.unroute(f"**{path}", drop)

    page.route(f"**{path}", drop)


def send_form(page, opener, action, **typed):
    press(page, opener)
    dialog = page.get_by_role("dialog")
    for name, text in typed.items():
        dialog.locator(f"[name={name}]").fill(text)
    press(dialog, action)
    expect(dialog.get_by_role("button", name=action, exact=True)).to_have_count(0)


def audit(page):
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    found = page.evaluate("axe.run({resultTypes: ['violations']}).then((all) => all.violations)")
    serious = [each for each in found if each["impact"] in ("serious", "critical")]
    assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == [], page.url
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
