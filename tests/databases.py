"""Which database each test runs on, and the fixtures that provide it."""

import os
from pathlib import Path

import pytest

from tests.support.programs.postgres import Postgres, find_programs
from tests.support.relay import Relay
from tests.support.rig import Rig

SQLITE, POSTGRES = "sqlite", "postgresql"
TESTS = Path(__file__).parent

# The files whose tests all run on both databases, as if each were marked `both_databases`.
ON_BOTH = {
    "live/api/test_http.py",
    "live/control/test_approvals.py",
    "live/control/test_budgets.py",
    "live/control/test_queues.py",
    "live/control/test_teams.py",
    "unit/control/jobs/test_approvals.py",
    "unit/control/loop/test_controller.py",
    "unit/control/policy/test_budgets.py",
    "unit/store/test_store.py",
}


def pytest_generate_tests(metafunc):
    test, chosen = metafunc.definition, os.environ.get("DIBS_TEST_DB", "")
    if chosen not in ("", SQLITE, POSTGRES):
        raise pytest.UsageError(f"DIBS_TEST_DB must be {SQLITE} or {POSTGRES}")
    if test.get_closest_marker("sqlite_only"):
        kinds = [SQLITE]
    elif test.get_closest_marker("postgres_only"):
        kinds = [POSTGRES]
    elif chosen:
        kinds = [chosen]
    elif str(test.path.relative_to(TESTS)) in ON_BOTH or test.get_closest_marker("both_databases"):
        kinds = [SQLITE, POSTGRES]
    else:
        return
    metafunc.parametrize("database_kind", kinds, indirect=True, scope="module")


@pytest.fixture(scope="module")
def database_kind(request):
    return getattr(request, "param", SQLITE)


@pytest.fixture(scope="session")
def postgres():
    """A private PostgreSQL. Each of pytest's processes has its own, so a test may restart it."""
    if not (programs := find_programs()):
        reason = "this test needs PostgreSQL, which scripts/test installs when run as root"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    cluster = Postgres(programs)
    try:
        yield cluster.start()
    finally:
        cluster.close()


def databases(request, kind):
    """Yields a function that makes a database and returns its URL, or None for SQLite's file."""
    cluster, made = kind == POSTGRES and request.getfixturevalue("postgres"), []

    def make():
        if not cluster:
            return None
        made.append(cluster.new_migrated_database())
        return made[-1]

    yield make
    for url in made:
        cluster.drop(url)


@pytest.fixture(autouse=True)
def new_database(request, database_kind, monkeypatch):
    for make in databases(request, database_kind):
        monkeypatch.setattr(Rig, "new_database", staticmethod(make))
        yield make
        while Rig.all:
            Rig.all.pop().store.close()


@pytest.fixture(scope="module")
def new_shared_database(request, database_kind):
    yield from databases(request, database_kind)


@pytest.fixture
def relay(postgres):
    relay = Relay(postgres.port)
    yield relay
    relay.close()
