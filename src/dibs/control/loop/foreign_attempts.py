"""Attempts that run under another server's keepers, where this one can neither see nor stop them.

They count as running, so that none starts twice, until that server is active again.
"""

from dibs.control.state.live import State


def withhold_stops(state: State) -> None:
    """Keeps this turn's stops from those attempts. Their own server sends them on its return."""
    if state.foreign_attempts:
        stops = state.effects.stops
        state.effects.stops = [ref for ref in stops if ref.handle not in state.foreign_attempts]
