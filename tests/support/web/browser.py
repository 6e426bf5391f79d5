"""Real Chromium, which keeps what the page complains of and whom it calls."""

import json
import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from playwright.sync_api import sync_playwright

# Else Chromium calls its maker's services as it starts.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_PLAIN = ["--disable-gpu", "--disable-lcd-text"]
# The headless shell is the same engine without the browser around it, and takes far less CPU.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
PATIENCE_MS = 40_000

PAGES = ["", "jobs", "queues"] + [
    f"admin/{tab}"
    for tab in ("limits", "approvals", "nodes", "users", "tokens", "budgets", "usage", "audit")
]


def find_chromium():
    return next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        path = find_chromium()
        assert path, "this needs chromium on PATH"
        browser = playwright.chromium.launch(executable_path=path, args=[*_QUIET, *_PLAIN])
        try:
            yield browser
        finally:
            browser.close()


def visit_another_port(page):
    """Returns the headers that a blank page on the same host was sent."""
    sent = {}

    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.update(self.headers)
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    return sent


class Tab:
    """With cookies of its own."""

    def __init__(self, browser, url, **options):
        self.url, self.complaints, self.requests, self._forgiven = url, [], [], []
        self.context = browser.new_context(locale="en-US", **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = page = self.context.new_page()
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("console", self._hear)
        page.on("request", lambda request: self.requests.append(request.url))

    def _hear(self, message):
        if message.type in ("error", "warning"):
            self.complaints.append(f"{message.text} {message.location.get('url', '')}")

    def forgive(self, expected):
        """A browser reports each refused request as an error, perhaps late, or once more."""
        self._forgiven.append(expected)

    def check(self):
        """That the page complained of nothing, called nobody else, and put no secret in a URL."""
        left = [each for each in self.complaints if not any(f in each for f in self._forgiven)]
        assert left == [], left
        foreign = [url for url in self.requests if not url.startswith(f"{self.url}/")]
        assert foreign == [], foreign
        assert not [url for url in self.requests if "dibs_" in url or "ticket=" in url]

    def sign_in(self, token):
        self.page.goto(self.url)
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        return self.settle()

    def go(self, path):
        self.page.goto(f"{self.url}/#/{path}")
        return self.settle()

    def settle(self):
        """Until the page that the address names is drawn, from replies to that address."""
        address = self.page.evaluate("location.hash")
        self.page.wait_for_selector(f"main[aria-busy=false][data-address={json.dumps(address)}]")
        return self.page

    def close(self):
        self.context.close()
