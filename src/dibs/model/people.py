"""Users, teams, tokens and roles, and the priority that follows from a role."""

import re
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from dibs.model.errors import Invalid
from dibs.model.text import check_name, did_you_mean, quote

MAX_PRIORITY = 50


class Level(StrEnum):
    """A role. Each may do all that those before it may."""

    VIEWER = "viewer"
    RESEARCHER = "researcher"
    LEAD = "lead"
    ADMIN = "admin"

    def reaches(self, other: "Level") -> bool:
        return PRIORITY_OF[self] >= PRIORITY_OF[other]


PRIORITY_OF = {Level.VIEWER: 0, Level.RESEARCHER: 10, Level.LEAD: 20, Level.ADMIN: 30}
_PRIORITY_NAMES = ("low", "normal", "high", "urgent")

# The Unix account that runs the server.
OWNER_ID = 1
# Stands for all users, where an account's owner says whom they trust.
EVERYONE = "all"


class AccountMark(Struct, frozen=True):
    """What tells a user's Unix account from a later one of the same name."""

    host: str  # a standby's machine has accounts of its own, so a mark holds only there
    uid: int | None  # None if no such account was found
    listed_ns: int | None = None  # when /etc/passwd had last changed, if the account was in it


class LostLink(Struct, frozen=True):
    """The Unix account from which the server has unlinked a user."""

    account: str
    cause: str  # what became of it, such as "was removed"


class User(Struct, frozen=True, omit_defaults=True):
    id: int
    name: str
    level: Level
    team: str | None = None
    unix_user: str | None = None
    disabled: bool = False
    created_at: float | None = None
    account_mark: AccountMark | None = None  # None until its account has been looked up
    lost_link: LostLink | None = None


class Team(Struct, frozen=True, omit_defaults=True):
    name: str
    queue: str | None = None  # for its members' jobs that name none


class Token(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An API token or a browser's session. Only the digest of its secret is kept."""

    id: int
    user_id: int
    digest: str
    created_at: float
    label: str | None = None
    expires_at: float | None = None
    revoked_at: float | None = None
    # For a browser's session, the digest of the token that it was traded for.
    session_of: str | None = None
    repeat_key: str | None = None  # of the request that made it


def read_level(word: str) -> Level:
    try:
        return Level(word.strip().lower())
    except ValueError:
        hint = did_you_mean(word, Level) or f"; choose from {', '.join(Level)}"
        raise Invalid(f"there is no role {quote(word)}{hint}") from None


def check_handle(what: str, name: str) -> str:
    """Checks a user's or a team's name, which appears in paths, tables and spreadsheets."""
    if not re.fullmatch(r"\w[\w.@+-]*", check_name(what, name)):
        raise Invalid(
            f"{what} {quote(name)} must begin with a letter or a digit, and may hold only those "
            "and _ . @ + -"
        )
    return name


def read_trusted(names: Iterable[str]) -> tuple[str, ...]:
    """Returns users' names, each once, from entries that may hold several between commas."""
    split = (name.strip() for entry in names for name in entry.split(","))
    return tuple(dict.fromkeys(check_handle("the user's name", name) for name in split if name))


def read_signup_groups(listed: str | None) -> dict[str, str | None]:
    """Returns each Unix group of a list such as `cv:vision,lab`, with its team if it has one."""
    teams: dict[str, str | None] = {}
    for entry in filter(str.strip, (listed or "").split(",")):
        group, colon, team = map(str.strip, entry.partition(":"))
        if not check_name("a Unix group's name", group).isprintable():
            raise Invalid(f"{quote(group)} is not a Unix group's name")
        if group in teams:
            raise Invalid(f"the Unix group {quote(group)} is named twice")
        teams[group] = check_handle("the team's name", team) if colon else None
    return teams


def priority_name(priority: int) -> str:
    return _PRIORITY_NAMES[min(priority // 10, len(_PRIORITY_NAMES) - 1)]


def check_priority(priority: int | None) -> int | None:
    if priority is not None and not 0 <= priority <= MAX_PRIORITY:
        raise Invalid(f"priority must be from 0 to {MAX_PRIORITY}, not {priority}")
    return priority
