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
    # Only an account that has moved to a directory server is still the same after its removal.
    return change if change and found.listed_ns is not None else found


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
    return _read_listing(PASSWD, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1)
def _read_listing(path: str, _inode: int, changed_ns: int, replaced_ns: int) -> _Listing:
    uids, _ = _read_uids(path)
    before, backed_up_ns = _read_uids(f"{path}-")
    # A backup that is newer than the file may be half written.
    is_whole = before and backed_up_ns <= replaced_ns
    return _Listing(changed_ns, uids, frozenset(before), backed_up_ns if is_whole else 0)


def _read_uids(path: str) -> tuple[dict[str, int], int]:
    """Returns the accounts of a file like /etc/passwd, and when the file was made or changed."""
    try:
        with open(path, errors="surrogateescape") as file:
            rows, changed_ns = [line.split(":") for line in file], os.stat(path).st_ctime_ns
    except OSError:
        return {}, 0
    # Of two lines with one name, the first counts.
    return {r[0]: int(r[2]) for r in reversed(rows) if len(r) > 2 and r[2].isdecimal()}, changed_ns
