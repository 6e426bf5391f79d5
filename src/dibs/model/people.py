"""Who is asking, and the priority that follows from their level."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.errors import Invalid

MAX_PRIORITY = 50


class Level(StrEnum):
    VIEWER = "viewer"
    RESEARCHER = "researcher"
    LEAD = "lead"
    ADMIN = "admin"


PRIORITY_OF = {Level.VIEWER: 0, Level.RESEARCHER: 10, Level.LEAD: 20, Level.ADMIN: 30}
_PRIORITY_NAMES = ("low", "normal", "high", "urgent")

# The Unix account that runs the server.
OWNER_ID = 1


class Caller(Struct, frozen=True):
    id: int
    name: str
    level: Level


def priority_name(priority: int) -> str:
    return _PRIORITY_NAMES[min(priority // 10, len(_PRIORITY_NAMES) - 1)]


def check_priority(priority: int | None) -> int | None:
    if priority is not None and not 0 <= priority <= MAX_PRIORITY:
        raise Invalid(f"priority must be from 0 to {MAX_PRIORITY}, not {priority}")
    return priority
