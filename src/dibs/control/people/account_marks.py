"""Tells the Unix account that a user was linked to from a later one of the same name.

Unix gives an account nothing that is never used again: `useradd` hands out the uid of the last
account that was removed. So a link notes the uid and, for an account of /etc/passwd, since when it
has stood there.
"""

import os
from functools import lru_cache
from typing import NamedTuple

from dibs import accounts
from dibs.model.errors import Invalid
from dibs.model.people import AccountMark

PASSWD = "/etc/passwd"
_REMOVED, _REMADE = "was removed", "was removed and made again"


class _Listing(NamedTuple):
    """What /etc/passwd says."""

    changed_ns: int
    uids: dict[str, int]
    # Its backup has the accounts as they were before the last `useradd` or `userdel`.
    names_before: frozenset[str]
    backed_up_ns: int


def mark_of(account: accounts.Account) -> AccountMark:
    listing = _listing()
    is_listed = listing.uids.get(account.name) == account.uid
    return AccountMark(_host(), account.uid, listing.changed_ns if is_listed else None)


def is_of_this_machine(mark: AccountMark) -> bool:
    return mark.host == _host()


def listed_change(name: str, mark: AccountMark) -> str | None:
    """Says what /etc/passwd shows to have become of an account, if it is no longer the marked one.

    It asks no directory server, so a turn may call it.
    """
    if not is_of_this_machine(mark):
        return None
    if mark.uid is None:
        return _REMADE if name in _listing().uids else None
    if mark.listed_ns is None:
        return None
    listing = _listing()
    # A file without accounts is being written, or cannot be read.
    if listing.changed_ns == mark.listed_ns or not listing.uids:
        return None
    if name not in listing.uids:
        return _REMOVED
    if listing.uids[name] != mark.uid:
        return _renumbered(mark, listing.uids[name])
    if listing.backed_up_ns > mark.listed_ns and name not in listing.names_before:
        return _REMADE
    return None


def examine(name: str, mark: AccountMark | None) -> AccountMark | str:
    """Returns the mark that a link is to have, or says what has become of its account.

    It may ask a directory server. An account that such a server does not give is not taken for
    removed, since an outage looks the same.
    """
    mark = mark if mark and is_of_this_machine(mark) else None
    change = listed_change(name, mark) if mark else None
    if mark and mark.listed_ns is not None and change != _REMOVED:
        return change or mark
    try:
        account = accounts.look_up(name)
    except Invalid:
        return change or mark or AccountMark(_host(), None)
    if mark and mark.uid not in (None, account.uid):
        return _renumbered(mark, account.uid)
    found = mark_of(account)
    if mark and change and found.listed_ns is not None:
        # The file has it after all: it was made again, or the first look met the file half written.
        return listed_change(name, mark) or mark
    return found  # one that has moved to a directory server is still the same


def _renumbered(mark: AccountMark, uid: int) -> str:
    return f"now has the uid {uid}, not {mark.uid}"


def _host() -> str:
    return os.uname().nodename


def listing_version() -> int:
    """Returns a number that changes whenever /etc/passwd does."""
    return _listing().changed_ns


def _listing() -> _Listing:
    try:
        status = os.stat(PASSWD)
    except OSError:
        return _Listing(0, {}, frozenset(), 0)
    # Times advance in ticks, so within one only the size tells a half-written file from the whole.
    identity = status.st_ino, status.st_size
    return _read_listing(PASSWD, identity, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1)
def _read_listing(path: str, _identity: object, changed_ns: int, replaced_ns: int) -> _Listing:
    uids, before = _read_uids(path), _read_uids(backup := f"{path}-")
    backed_up_ns = _time_of_backup(backup, replaced_ns) if before else 0
    return _Listing(changed_ns, uids, frozenset(before), backed_up_ns)


def _time_of_backup(path: str, replaced_ns: int) -> int:
    """Returns the latest time at which the backup's accounts can have been written, or else 0."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    if status.st_ctime_ns > replaced_ns:  # it is newer than the file, and may be half written
        return 0
    # `useradd` gives it the original's mtime, in whole seconds. The ctime alone would not do,
    # since a `chmod` renews that of a backup from long ago.
    return min(status.st_ctime_ns, status.st_mtime_ns + 10**9)


def _read_uids(path: str) -> dict[str, int]:
    """Returns the accounts of a file like /etc/passwd, but for a line that ends within its uid."""
    try:
        with open(path, errors="surrogateescape") as file:
            rows = [line.split(":") for line in file]
    except OSError:
        return {}
    # Of two lines with one name, the first counts.
    return {r[0]: int(r[2]) for r in reversed(rows) if len(r) > 3 and r[2].isdecimal()}
