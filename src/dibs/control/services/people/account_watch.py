"""Unlinks a user whose Unix account was removed or replaced, lest its next holder become them."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from dibs.accounts import Account
from dibs.control.loop.runner import ControlLoop
from dibs.control.people import account_marks, users
from dibs.model.errors import Rejected, Unavailable
from dibs.model.people import AccountMark, User

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_LOOKS_BETWEEN_FULL_ONES = 150  # a full look asks the directory server about each of its accounts


async def review(loop: ControlLoop, people: Iterable[User]) -> None:
    """Examines these users' accounts, and commits what it finds."""
    linked = [(user, user.unix_user) for user in people if user.unix_user]

    def examine() -> list[tuple[User, AccountMark | str]]:
        found = ((user, account_marks.examine(name, user.account_mark)) for user, name in linked)
        return [(user, each) for user, each in found if each != user.account_mark]

    if linked and (findings := await asyncio.to_thread(examine)):
        for user in await loop.do(lambda state: users.note_accounts(state, findings)):
            log.warning("%s; %s", *users.explain_lost_link(user))


def is_in_doubt(user: User) -> bool:
    """Whether a user's link has no mark here yet, or /etc/passwd no longer agrees with its mark."""
    name, mark = user.unix_user, user.account_mark
    if name is None or mark is None:
        return name is not None
    is_from_elsewhere = not account_marks.is_of_this_machine(mark)
    return is_from_elsewhere or bool(account_marks.listed_change(name, mark))


async def require_same(loop: ControlLoop, user: User, account: Account) -> None:
    """Refuses to act for a user with the rights of an account that has replaced theirs."""
    if (mark := user.account_mark) and (mark.uid != account.uid or is_in_doubt(user)):
        await review(loop, [user])
        if (user := loop.state.directory.user(user.id)).lost_link:
            raise Rejected("; ".join(users.explain_lost_link(user)))


async def watch(loop: ControlLoop) -> None:
    """Reviews the links whenever /etc/passwd has changed, and all of them now and then."""
    seen = None
    for look in count():
        with suppress(Unavailable):
            people = loop.state.directory.users.values()
            if look % _LOOKS_BETWEEN_FULL_ONES == 0:
                await review(loop, people)
            elif people and (version := account_marks.listing_version()) != seen:
                await review(loop, filter(is_in_doubt, people))
                seen = version
        await asyncio.sleep(_LOOK_SECONDS)
