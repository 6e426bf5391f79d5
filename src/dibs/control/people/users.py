"""Adding and changing users and teams."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import UNSET, Struct, UnsetType, structs

from dibs import accounts
from dibs.control.people import account_marks, tokens, trust_checks
from dibs.control.people.team_queues import queue_of_team
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.accounting import BudgetScope
from dibs.model.errors import Invalid, WrongState
from dibs.model.people import OWNER_ID, AccountMark, LostLink, Team, User, check_handle, read_level
from dibs.model.queue import children_of, lineage
from dibs.model.queue_rules import require_queue
from dibs.model.text import check_name, did_you_mean, listing, quote


class NewUser(Struct, forbid_unknown_fields=True):
    name: str
    role: str = "researcher"
    team: str | None = None
    unix_user: str | None = None


class UserChange(Struct, forbid_unknown_fields=True):
    """Changes to a user. An absent field is kept, and null clears one."""

    role: str | UnsetType = UNSET
    team: str | UnsetType | None = UNSET
    unix_user: str | UnsetType | None = UNSET
    disabled: bool | UnsetType = UNSET


class TeamSummary(Struct):
    name: str
    queue: str | None
    members: list[str]
    effective_queue: str


def list_users(state: StateView, _: User) -> list[User]:
    return state.directory.everyone()


def add_user(
    state: State, caller: User, form: NewUser, repeat_key: str | None = None
) -> tuple[User, str, list[str]]:
    """Adds a user. Returns the user, the secret of their first token, and warnings."""
    if again := tokens.reissue(state, caller, repeat_key):
        _, user, secret = again
        return user, secret, store(state, caller, user)
    directory, name = state.directory, check_handle("the user's name", form.name)
    if other := directory.namesake(name):
        if other.id == OWNER_ID:
            raise WrongState(
                f"{quote(other.name)} is the server's own account, which is an admin already; "
                "`dibs token create` gives it a token"
            )
        raise WrongState(f"the user {quote(other.name)} exists; `dibs user set` changes them")
    level, now = read_level(form.role), state.clock.wall()
    user = User(directory.last_id + 1, name, level, form.team, form.unix_user, created_at=now)
    _check_team(state, user)
    user = _linked(state, user)
    trust_checks.refuse_acting_as(state, caller, user, f"add {name}, who would be trusted there")
    state.audit(caller, "user.add", name, describe(user))
    warnings = store(state, caller, user)
    return user, tokens.issue(state, user, "first", repeat_key=repeat_key)[1], warnings


def change_user(
    state: State, caller: User, name: str, change: UserChange
) -> tuple[User, list[str]]:
    before = state.directory.named(name)
    if before.id == OWNER_ID:
        raise Invalid(f"{quote(name)} is the server's own account, and stays an admin as it is")
    stated = {key: value for key, value in structs.asdict(change).items() if value is not UNSET}
    if "role" in stated:
        stated["level"] = read_level(stated.pop("role"))
    user = structs.replace(before, **stated)
    _check_team(state, user)
    if user.unix_user != before.unix_user or ("unix_user" in stated and _is_outdated(before)):
        user = _linked(state, user)
    if user.unix_user and (user.unix_user, user.account_mark) != _link_of(before):
        trust_checks.refuse_acting_as(state, caller, user, f"link {name} to {user.unix_user}")
    if user == before:
        return user, []
    action = "set" if user.disabled == before.disabled else "disable" if user.disabled else "enable"
    old, new = describe(before), describe(user)
    state.audit(caller, f"user.{action}", name, "" if old == new else f"{old} -> {new}")
    return user, store(state, caller, user)


def note_accounts(state: State, findings: Iterable[tuple[User, AccountMark | str]]) -> list[User]:
    """Stores what `account_marks.examine` found of each user. Returns those that it unlinks."""
    unlinked = []
    for examined, finding in findings:
        user = state.directory.user(examined.id)
        if not user.unix_user or _link_of(user) != _link_of(examined):
            continue  # an admin, or another review, came first
        if isinstance(finding, AccountMark):
            state.directory.store(structs.replace(user, account_mark=finding))
            continue
        lost = LostLink(user.unix_user, finding)
        state.audit(None, "user.unlink", user.name, f"the Unix account {lost.account} {finding}")
        unlinked.append(structs.replace(user, unix_user=None, account_mark=None, lost_link=lost))
        state.directory.store(unlinked[-1])
    if unlinked:
        state.fleet.review_trust()
    return unlinked


def explain_lost_link(user: User, lost: LostLink | None = None) -> tuple[str, str]:
    """Returns why a user has lost their link, or is about to, and what an admin can do."""
    lost = lost or user.lost_link
    assert lost is not None
    return (
        f"{user.name} is no longer linked to the Unix account {lost.account}, which {lost.cause}",
        f"if the account of that name is still theirs, an admin can run `dibs user relink "
        f"{user.name}`",
    )


def list_teams(state: StateView, _: User) -> list[TeamSummary]:
    members = defaultdict[str | None, list[str]](list)
    for user in state.directory.everyone():
        members[user.team].append(user.name)
    teams = sorted(state.directory.teams.items())
    return [_summary(state, team, members[name]) for name, team in teams]


def add_team(state: State, caller: User, name: str, queue: str | None) -> TeamSummary:
    if check_handle("the team's name", name) in state.directory.teams:
        raise WrongState(f"the team {quote(name)} exists; `dibs team set` changes it")
    return set_team(state, caller, name, queue)


def set_team(state: State, caller: User, name: str, queue: str | None) -> TeamSummary:
    """Sets a team's queue, and makes the team if need be."""
    check_team_name(state, name)
    above = lineage(state.queues, require_queue(state.queues, queue).name) if queue else ()
    if closed := next((each for each in above if each.teams and name not in each.teams), None):
        raise Invalid(f"queue {quote(closed.name)} is only for the teams {listing(closed.teams)}")
    if queue is not None and children_of(state.queues)[require_queue(state.queues, queue).name]:
        raise Invalid(f"queue {quote(queue)} is a parent, and only leaves hold jobs")
    action = "team.set" if name in state.directory.teams else "team.add"
    state.audit(caller, action, name, f"queue {queue}" if queue else "no queue")
    team = state.directory.teams.put(name, Team(name, queue))
    return _summary(state, team, _members(state, name))


def make_team(state: State, actor: User, name: str) -> None:
    """Stores a new team that has no queue of its own choosing. It checks nothing."""
    state.audit(actor, "team.add", name, "no queue")
    state.directory.teams.put(name, Team(name))


def delete_team(state: State, caller: User, name: str) -> None:
    state.directory.team(name)
    if members := _members(state, name):
        raise WrongState(f"team {quote(name)} still has {listing(members)}; move them first")
    if state.spending.held_by(BudgetScope.TEAM, name):
        raise WrongState(f"team {quote(name)} has a budget; `dibs budget delete` removes it")
    state.directory.teams.remove(name)
    state.audit(caller, "team.delete", name)


def check_team_name(state: StateView, name: str) -> None:
    """Refuses a new team whose name differs from another's only in case.

    A team made by such a typo would be outside the real team's budget.
    """
    check_handle("the team's name", name)
    if name in state.directory.teams:
        return
    for other in state.directory.teams:
        if other.casefold() == name.casefold():
            raise Invalid(f"there is no team {quote(name)}; did you mean {quote(other)}?")


def _check_team(state: StateView, user: User) -> None:
    if user.team is not None:
        check_team_name(state, user.team)


def _link_of(user: User) -> tuple[str | None, AccountMark | None]:
    return user.unix_user, user.account_mark


def _is_outdated(user: User) -> bool:
    """Whether the user has lost their link, or its account has been replaced by another."""
    if user.unix_user is None:
        return user.lost_link is not None
    return isinstance(account_marks.examine(user.unix_user, user.account_mark), str)


def _linked(state: StateView, user: User) -> User:
    """Returns the user as linked to the account that now has the name in `unix_user`, if any."""
    if user.unix_user is None:
        return structs.replace(user, account_mark=None, lost_link=None)
    account = accounts.look_up(check_name("the Unix account", user.unix_user))
    if user.unix_user == state.directory.owner.unix_user:
        raise Invalid(f"{quote(user.unix_user)} is the server's own account, which is an admin")
    return structs.replace(user, account_mark=account_marks.mark_of(account), lost_link=None)


def store(state: State, caller: User, user: User) -> list[str]:
    """Stores a user, and makes their team if it is new. Returns warnings."""
    directory, warnings = state.directory, []
    directory.store(user)
    state.fleet.review_trust()
    if user.team is not None and user.team not in directory.teams:
        warnings.append(f"the team {user.team} is new{did_you_mean(user.team, directory.teams)}")
        make_team(state, caller, user.team)
    sharers = [each.name for each in directory.linked_to(user.unix_user) if not each.disabled]
    if len(sharers) > 1:
        warnings.append(
            f"{listing(sharers)} share the Unix account {user.unix_user}: their jobs can read and "
            "signal each other, and they need their tokens on the Unix socket too"
        )
    if user.lost_link:
        warnings.append("; ".join(explain_lost_link(user)))
    elif directory.needs_account(user) and not directory.account_of(user, state.settings):
        warnings.append(
            f"{user.name} has no Unix account, so this root server will not run their jobs; "
            f"`dibs user set {user.name} --unix-user ACCOUNT` links one"
        )
    local = state.fleet.local
    if state.backends.local_jobs and not local.trusts(frozenset({user.name})):
        names = ",".join([*sorted(local.trusted or ()), user.name])
        warnings.append(
            f"every job on this machine runs as {local.account}, so those of {user.name} wait "
            f"here until {local.account} runs `dibs limits set trusted_users={names}`, which in "
            "effect makes them an admin; a server that runs as root keeps users apart"
        )
    return [] if user.disabled else warnings


def _summary(state: StateView, team: Team, members: list[str]) -> TeamSummary:
    return TeamSummary(team.name, team.queue, members, queue_of_team(state.queues, team))


def _members(state: StateView, team: str) -> list[str]:
    return [user.name for user in state.directory.everyone() if user.team == team]


def describe(user: User) -> str:
    team, account = user.team and f"team {user.team}", user.unix_user and f"Unix {user.unix_user}"
    return ", ".join(filter(None, [user.level, team, account]))
