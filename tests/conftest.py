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
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Tests that share a server go to one of xdist's processes, so that it is started once."""
    for item in items:
        if "new_shared_database" in item.fixturenames:
            kind = (
                item.callspec.params.get("database_kind", "") if hasattr(item, "callspec") else ""
            )
            item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{kind}".rstrip("-")))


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
    """The same, with no limit on jobs without GPUs, and no pause after a cancel."""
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
    """Skips where something is missing, except in CI, where nothing may be."""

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
    """The same with a cloud, and a config `train` that can run there."""
    lab = idle_team
    lab.env |= replicate.env | HUB_TOKEN
    lab.write_config("train", CLOUD_CONFIG | {"hf_token": None})  # or it would be its owner's alone
    return lab.start()
