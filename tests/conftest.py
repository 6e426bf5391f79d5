import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.lab import Lab

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def idle(tmp_path):
    """A home in which no server runs yet."""
    lab = Lab(tmp_path)
    yield lab
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


@pytest.fixture
def lab(idle):
    """A server with four simulated GPUs and the default limits."""
    return idle.start()


@pytest.fixture
def roomy(lab):
    """The same, with the limits on the number of jobs lifted."""
    lab.limits(local_job_max_concurrent=None, cpu_job_max_concurrent=None, cancel_settle_seconds=0)
    return lab


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server for a module's tests that leave no job unfinished and no setting changed."""
    lab = Lab(tmp_path_factory.mktemp("shared"))
    yield lab.start(gpus="a100:2,v100:2")
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


@pytest.fixture
def needs():
    """Skips where something is missing, except in CI, where nothing may be."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")

    return check
