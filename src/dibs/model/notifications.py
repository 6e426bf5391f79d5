"""Where messages may go, where people want theirs, and the messages themselves."""

import re
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from dibs.model.errors import Invalid

ANY_HOST = "*"
ANY_PORT = 0
# In place of a job's destinations: it sends nothing, not even to its owner's standing ones.
SILENT = "none"
MOST_URLS_PER_JOB = 5

_LONGEST_URL = 4096


class Topic(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EVICTED = "evicted"
    APPROVAL = "approval"
    UNWATCHED = "unwatched"
    WARNING = "warning"


class AllowlistEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A place that messages may go to. It matches the connection, however a URL spells it."""

    id: int = 0
    scheme: str
    host: str = ANY_HOST  # a name, an address, `*.DOMAIN` or ANY_HOST
    port: int | None = None  # None for the protocol's usual ones
    path: str = ""

    def __str__(self) -> str:
        """Returns the entry as a URL without its path, which may be a secret."""
        host = "" if self.host == ANY_HOST and self.port is None else self.host
        port = "" if self.port is None else f":{self.port or '*'}"
        host = f"[{host}]" if ":" in host else host
        return f"{self.scheme}://{host}{port}{'/***' if self.path else ''}"


class Destination(Struct, frozen=True, kw_only=True):
    url: str  # a secret
    shown: str  # the service and, once that is known, its host
    user_id: int
    topics: tuple[Topic, ...] = tuple(Topic)
    id: int | None = None  # None for a job's own, which is not a standing one
    vouched: bool = False  # an admin gave it to this user, so the allow-list is not checked

    def takes(self, topic: Topic | None) -> bool:
        """Whether the destination gets that topic. `failed` includes `unwatched` and `warning`."""
        is_trouble = topic in (Topic.UNWATCHED, Topic.WARNING)
        return topic in self.topics or (is_trouble and Topic.FAILED in self.topics)


class LogRef(Struct, frozen=True):
    job_id: str
    attempt: int
    rank: int


class Notice(Struct, frozen=True, kw_only=True):
    topic: Topic | None  # None for a summary of notices with different topics
    title: str
    text: str
    log: LogRef | None = None  # the log whose last lines are added when it is sent


class Delivery(StrEnum):
    WAITING = "waiting"
    SENT = "sent"
    FAILED = "failed"


class Message(Struct, frozen=True, kw_only=True):
    id: int
    to: Destination
    notice: Notice
    created_at: float
    since: float  # on the steady clock, as `due` is: when it began to wait
    due: float
    status: Delivery = Delivery.WAITING
    tries: int = 0
    refusals: int = 0
    tried_at: float | None = None
    error: str | None = None
    stands_for: int = 1  # how many notices it sums up
    is_open: bool = False  # not to be sent yet, since a bulk cancel may add to it


def check_url(url: str) -> str:
    """Checks a destination as far as is possible without apprise. No error shows the URL."""
    url = url.strip()
    if len(url) > _LONGEST_URL:
        raise Invalid(f"a destination may have at most {_LONGEST_URL} characters")
    if not re.match(r"[A-Za-z][A-Za-z0-9]{0,31}://.", url):
        raise Invalid(
            "a destination is a URL, such as https://HOST/PATH, slack://TOKEN or "
            "mailto://SMTP_HOST?from=ADDRESS&to=ADDRESS"
        )
    if not url.isprintable() or " " in url:
        raise Invalid(
            "a destination is one URL, with no space or control character; %20 is a space"
        )
    return url


def check_job_urls(given: str | Sequence[str]) -> tuple[str, ...]:
    """Checks the values of `--notify`, and returns each once."""
    urls = tuple(dict.fromkeys([given] if isinstance(given, str) else given))
    if len(urls) > MOST_URLS_PER_JOB:
        raise Invalid(f"a job may have at most {MOST_URLS_PER_JOB} destinations")
    if SILENT in urls and len(urls) > 1:
        raise Invalid(f"{SILENT} cannot go with a destination")
    return urls if SILENT in urls else tuple(dict.fromkeys(map(check_url, urls)))


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()
