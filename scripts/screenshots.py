"""Takes the docs' pictures of a made-up lab. Given a folder, it takes every page there instead.

.venv/bin/python scripts/screenshots.py [FOLDER]
"""

import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.lab import ROOT
from tests.support.web.browser import PAGES, Tab, chromium
from tests.support.web.showroom import showroom

SWEEP = "jobs?group={sweep}&sort=loss"
# A name, a page, a width, a height and a theme.
DOCS = [
    ("overview", "?since=12h", 1280, 1396, "light"),
    ("job", "jobs/dino-distill", 1100, 838, "dark"),
    ("queues", "queues", 1100, 1372, "light"),
    ("sweep", SWEEP, 1100, 1614, "light"),
]


def every_page() -> list[tuple[str, str, int, None, str]]:
    jobs = ("dino-distill", "long-context", "depth-v2", "notebook", "diarize")
    paths = [*PAGES, *(f"jobs/{name}" for name in jobs)]
    pages = {path.replace("/", "-") or "overview": path for path in paths} | {"sweep": SWEEP}
    return [
        (f"{name}-{width}-{theme}", pages[name], width, None, theme)
        for name, width, theme in product(pages, (1280, 390), ("light", "dark"))
    ]


if __name__ == "__main__":
    folder, shots = (
        (Path(sys.argv[1]), every_page()) if sys.argv[1:] else (ROOT / "docs/images", DOCS)
    )
    with showroom() as (lab, people, _), chromium() as browser:
        (found,) = lab.get("/api/v1/dashboard/jobs", q="lr-scan")["rows"]
        sweep = found["group"]["group_id"]
        tab = Tab(browser, lab.url)
        page = tab.sign_in(people["ada"].token)
        for name, path, width, height, theme in shots:
            page.set_viewport_size({"width": width, "height": height or 800})
            page.emulate_media(color_scheme=theme)
            tab.go(path.format(sweep=sweep))
            page.wait_for_selector("main:not(:has(.log)), .lines", state="attached")
            page.wait_for_selector("main:not(:has([aria-disabled]))")
            page.screenshot(path=folder / f"{name}.png", full_page=height is None)
        assert tab.complaints == [], tab.complaints
