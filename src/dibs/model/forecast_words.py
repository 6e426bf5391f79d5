"""Says why a waiting job has no forecast, for the command line and the dashboard alike."""

from collections.abc import Collection, Mapping

MOST_FORECAST = 2000  # waiting jobs; those further back get no forecast
# With these reasons a job waits for a person or for a named job, or is about to start.
NEEDS_NO_FORECAST = frozenset(
    {"held", "approval", "dependency", "max_parallel"}
    | {"making_room", "cancel_settle", "changing", "starting"}
)


def why_no_forecast(position: int, blockers: Collection[str], numbers: Mapping[str, float]) -> str:
    """Returns the sentence that stands in for a forecast, given those parts of a job's reason."""
    if not blockers and "hidden_blockers" not in numbers:
        return "It cannot start until that changes."
    if position > MOST_FORECAST:
        return f"When it will start is not known: only the first {MOST_FORECAST:,} are forecast."
    return "When it will start is not known: no time limit or past run tells."
