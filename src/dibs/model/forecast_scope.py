"""Which waiting jobs get a forecast."""

MOST_FORECAST = 2000  # waiting jobs; those further back get no forecast
# With these reasons a job waits for a person or for a named job, or is about to start.
NEEDS_NO_FORECAST = frozenset(
    {"held", "approval", "dependency", "max_parallel"}
    | {"making_room", "cancel_settle", "changing", "starting"}
)
