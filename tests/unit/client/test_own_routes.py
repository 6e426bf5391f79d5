"""dibs's own clients use only the native API."""

import re
from pathlib import Path

import pytest

import dibs

PACKAGE = Path(dibs.__file__).parent
# A path under /api, or whatever other path is handed straight to a function that sends a request.
UNDER_API = r"(?<![\w.])/api(?:/[\w/-]*|(?=[\"'`]))"
SENT = (
    r"""\b(?:get|post|call|ask|glance|stream|request|fetch)\(\s*(?:"[A-Z]+",\s*)?f?["`](/[\w/-]*)"""
)
PROBES = ("/healthz", "/readyz")


def foreign_routes(text):
    named = re.findall(UNDER_API, text) + re.findall(SENT, text)
    return {path for path in named if not path.startswith("/api/v1/") and path not in PROBES}


@pytest.mark.parametrize("client", ["cli", "client", "doctor", "web/static"])
def test_a_client_of_ours_names_no_route_outside_v1(client):
    files = [path for path in (PACKAGE / client).rglob("*") if path.suffix in (".py", ".js")]
    found = {path.name: foreign_routes(path.read_text()) for path in files}
    assert files
    assert {name: routes for name, routes in found.items() if routes} == {}


@pytest.mark.parametrize(
    "line",
    [
        'connection.call("POST", "/api/queue/submit", body)',
        '_WORKERS = "/api/admin/workers"',
        'path = "/api" + rest',
        "const path = `/api/approvals/${id}`;",
        'may("GET /api/approvals")',
        'get("/signed-in")',
    ],
)
def test_the_search_finds_a_foreign_route(line):
    assert foreign_routes(line)
