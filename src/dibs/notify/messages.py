"""The requests that the server sends to the helper process, and their results."""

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
    allowed: list[AllowlistEntry] | None  # None allows any host
    body: MessageBody | None  # None only checks the URL, up to its first connection


class CheckEntry(Struct, frozen=True, tag=True):
    """Asks whether an allow-list entry could ever match a destination."""

    entry: AllowlistEntry


class Verdict(StrEnum):
    DONE = "done"
    TROUBLE = "trouble"  # a failure that may pass, so another try is made
    REFUSED = "refused"  # the service said no
    UNUSABLE = "unusable"  # no other try would end otherwise
    FORBIDDEN = "forbidden"


class Result(Struct, frozen=True):
    """How a request ended. It holds no part of the URL but its scheme and host."""

    verdict: Verdict
    cause: str | None = None
    shown: str | None = None
