import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fakes.replicate import Replicate
from tests.support.lab import Lab
from tests.support.programs.predictor import CLOUD_CONFIG
from tests.support.receivers import Hooks
from tests.support.team import HUB_TOKEN, team_lab

pytest_plugins = ["tests.databases", "tests.support.programs.release"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile("seeded")


# A test that uses one of these, even through another fixture, is marked `server`.
SERVER_FIXTURES = {"idle", "idle_team", "new_shared_database", "postgres"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector out of what is imported, which halves the time of collecting."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist and `-m` read the marks
def pytest_collection_modifyitems(items):
    for item in items:
        kind = item.callspec.params.get("database_kind") if hasattr(item, "callspec") else None
        if kind == "postgresql" or SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.server)
        if "new_shared_database" in item.fixturenames:
            # Tests that share a server go to one of xdist's processes, so that it is started once.
            file = item.module.__name__.removeprefix("tests.")
            item.add_marker(pytest.mark.xdist_group(f"{file}-{kind}" if kind else file))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Removes the disk reserves of a test's databases, which would add up to tens of GB."""
    folder = item.funcargs.get("tmp_path") if item.funcargs else None
    try:
        return (yield)
    finally:
        if folder:
            for reserve in (*folder.glob("*.db.reserve"), *folder.glob("*/*.db.reserve")):
                reserve.unlink(missing_ok=True)


@pytest.fixture
def idle(tmp_path, new_database):
    """A home in which no server runs yet."""
    lab = Lab(tmp_path, db=new_database())
    yield lab
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


@pytest.fixture
def lab(idle):
    """A server with four simulated GPUs and the default limits."""
    return idle.start()


@pytest.fixture
def roomy(lab):
    """A `lab` with no limit on jobs without GPUs, and no pause after a cancel."""
    lab.limits(cpu_job_max_concurrent=None, cancel_settle_seconds=0)
    return lab


@pytest.fixture(scope="module")
def shared(tmp_path_factory, new_shared_database):
    """One server for a module's tests that leave no job unfinished and no setting changed."""
    lab = Lab(tmp_path_factory.mktemp("shared"), db=new_shared_database())
    yield lab.start(gpus="a100:2,v100:2")
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


@pytest.fixture(scope="session")
def needs():
    """A function that skips the test if something is missing. In CI it fails the test."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")

    return check


@pytest.fixture
def idle_team(new_database):
    with team_lab(new_database()) as lab:
        yield lab


@pytest.fixture
def team(idle_team):
    """A server with four simulated GPUs and no job limits, ready for users."""
    return idle_team.start()


@pytest.fixture
def hooks():
    with Hooks() as receiver:
        yield receiver


@pytest.fixture
def replicate():
    stand_in = Replicate()
    yield stand_in
    stand_in.close()


@pytest.fixture
def cloudy(replicate, idle_team):
    """A `team` with a cloud, and a config `train` that can run there."""
    lab = idle_team
    lab.env |= replicate.env | HUB_TOKEN
    lab.write_config("train", CLOUD_CONFIG | {"hf_token": None})  # or it would be its owner's alone
    return lab.start()
