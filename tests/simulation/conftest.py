import pytest

from tests.simulation.world import simulator


@pytest.fixture
def simulate():
    with simulator() as run:
        yield run
