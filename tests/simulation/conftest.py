import pytest

from tests.simulation.case import Case
from tests.simulation.world import simulator


@pytest.fixture
def simulate(monkeypatch):
    with simulator() as run:
        yield run
        monkeypatch.undo()  # if it came later, it would put back the seams that a planted bug hid


@pytest.fixture
def play(simulate):
    """Plays a script, which returns a job; gives its attempts' outcomes once all is calm."""

    def play(script, seed=0):
        played = []
        world = simulate(seed, lambda world: played.append(script(Case(world))))
        return world.judge.outcomes[played[0]]

    return play
