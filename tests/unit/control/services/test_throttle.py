import pytest

from dibs.control.services.people.authentication import AuthThrottle
from dibs.model.errors import TooManyTries


def test_a_few_slips_are_free_and_then_each_guess_takes_longer_until_the_source_rests():
    now = [0.0]
    guesses, delays = AuthThrottle(lambda: now[0]), []
    for _ in range(40):
        delays.append(guesses.delay_for("a"))
        now[0] += delays[-1]
    assert delays[:5] == [0] * 5
    assert 0 < delays[5] < delays[10] < delays[-1] == pytest.approx(1)
    assert guesses.delay_for("b") == 0
    now[0] += 61
    assert guesses.delay_for("a") == 0


def test_guessing_in_parallel_gains_nothing():
    guesses = AuthThrottle(lambda: 0.0)
    assert [guesses.delay_for("a") for _ in range(19)][-1] > 5
    with pytest.raises(TooManyTries):
        guesses.delay_for("a")
