"""Two kinds of time: the wall clock, which is only shown, and a steady clock, which decides."""

import time
from typing import Any, Protocol

DAY_SECONDS = 86400.0


class Clock(Protocol):
    boot: str  # `monotonic` starts anew when this changes

    def wall(self) -> float: ...

    def monotonic(self) -> float: ...


class SystemClock:
    def __init__(self, boot: str) -> None:
        self.boot = boot

    def wall(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()


def steady_anchor(clock: Clock, stored: dict[str, Any] | None, latest: float) -> dict[str, Any]:
    """Returns the boot and the offset that make the monotonic clock carry on across restarts.

    Only the wall clock can say how long a reboot took, and even then time never goes back before
    `latest`, the last moment that anything stored refers to.
    """
    if stored and stored["boot"] == clock.boot:
        return stored
    return {"boot": clock.boot, "offset": max(clock.wall(), latest) - clock.monotonic()}
