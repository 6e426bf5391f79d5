"""What the server asks of the courier, and what it hears back."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.notifications import AllowlistEntry, Topic

DEADLINE_SECONDS = 30


class MessageBody(Struct, frozen=True):
    topic: Topic | None
    title: str
    text: str
    log_heading: str = ""
    log: list[str] = []


class Send(Struct, frozen=True, tag=True):
    url: str
    allowed: list[AllowlistEntry] | None  # None lets it go to any host
    letter: MessageBody | None  # without one, it stops short of the first connection


class Vet(Struct, frozen=True, tag=True):
    """Could this allowance ever match?"""

    allowance: AllowlistEntry


class Verdict(StrEnum):
    DONE = "done"
    TROUBLE = "trouble"  # which may well pass
    REFUSED = "refused"  # the service said no
    UNUSABLE = "unusable"  # no other try would end otherwise
    FORBIDDEN = "forbidden"


class Result(Struct, frozen=True):
    """It holds no part of the URL but its scheme and host."""

    verdict: Verdict
    cause: str | None = None
    shown: str | None = None
