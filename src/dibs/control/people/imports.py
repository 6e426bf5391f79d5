"""Adds and changes the users of a roster, with their teams and budgets: all of them, or none."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, structs

from dibs import accounts
from dibs.control.people import tokens, trust_checks, users
from dibs.control.people.roster import Person, Roster
from dibs.control.people.team_queues import queue_of_team
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.accounting import Budget, BudgetAction, BudgetScope
from dibs.model.errors import Forbidden, Invalid
from dibs.model.people import OWNER_ID, Level, Team, User
from dibs.model.queue import DEFAULT_QUEUE
from dibs.model.text import listing, quote

_FIELDS = {"level": "role", "team": "team", "unix_user": "Unix user"}

# For each Unix account that a roster may link, why it cannot be, or None.
AccountFaults = Mapping[str, str | None]


class ImportForm(Struct, forbid_unknown_fields=True):
    """A CSV of users. `link` links each to the Unix account of their name, unless they have one.

    `tokens` makes a token for each who never had one. `source` is the file's name in errors.
    """

    csv: str
    source: str = "the file"
    link: bool = False
    tokens: bool = False
    dry_run: bool = False


class ImportedUser(Struct, kw_only=True):
    """A user as the import leaves them. `queue` takes their jobs; `token` is shown this once."""

    line: int
    name: str
    result: Literal["added", "changed", "unchanged"]
    role: Level
    team: str | None
    queue: str
    unix_user: str | None
    budgets: list[str]
    note: str
    token: str | None = None


class ImportReport(Struct):
    users: list[ImportedUser]
    warnings: list[str]


class _Step(NamedTuple):
    """What one row does. New users and budgets have the id 0 until they are stored."""

    line: int
    before: User | None
    user: User
    budgets: list[tuple[Budget | None, Budget | None]]  # each that changes, before and after


def look_up_accounts(roster: Roster, link: bool) -> AccountFaults:
    """Looks up the accounts that a roster may link. It may ask a directory server."""
    names = {person.unix_user for person in roster.people if person.unix_user}
    if link:
        names.update(person.name for person in roster.people if person.unix_user is UNSET)
    faults: dict[str, str | None] = dict.fromkeys(names)
    for name in names:
        try:
            accounts.look_up(name)
        except Invalid as error:
            faults[name] = str(error)
    return faults


def preview(
    state: StateView, caller: User, roster: Roster, faults: AccountFaults, form: ImportForm
) -> ImportReport:
    """Returns what the import would do, or refuses it. It changes nothing."""
    return _report(state, roster, _plan(state, caller, roster, faults, form))


def apply(
    state: State, caller: User, roster: Roster, faults: AccountFaults, form: ImportForm
) -> ImportReport:
    steps, directory = _plan(state, caller, roster, faults, form), state.directory
    report = _report(state, roster, steps)
    has_had_token = {token.user_id for token in directory.tokens.values()} | {OWNER_ID}
    for step, shown in zip(steps, report.users, strict=True):
        user = _store(state, caller, step)
        if form.tokens and user.id not in has_had_token and not user.disabled:
            token, shown.token = tokens.issue(state, user, "first")
            state.audit(caller, "token.create", f"token {token.id}", f"for {user.name}")
    state.fleet.review_trust()
    if any(step.budgets for step in steps):
        state.spending.recount()
    return report


def _plan(
    state: StateView, caller: User, roster: Roster, faults: AccountFaults, form: ImportForm
) -> list[_Step]:
    steps, teams = [], {name.casefold(): name for name in state.directory.teams}
    for person in roster.people:
        with roster.problems.on_line(person.line):
            # Spreadsheets capitalise words as they are typed, and no two teams differ only so.
            team = person.team
            if isinstance(team, str) and team not in state.directory.teams:
                team = teams.setdefault(team.casefold(), team)
            step = _step(state, structs.replace(person, team=team), faults, form.link)
            _check_trust(state, caller, step, form.tokens)
            steps.append(step)
    roster.problems.refuse_any()
    return steps


def _step(state: StateView, person: Person, faults: AccountFaults, link: bool) -> _Step:
    before = state.directory.namesake(person.name)
    if before and before.id == OWNER_ID:
        return _Step(person.line, before, before, [])
    user = before or User(0, person.name, Level.RESEARCHER, created_at=state.clock.wall())
    stated = {field: value for field in _FIELDS if (value := getattr(person, field)) is not UNSET}
    was_unlinked = person.name in state.directory.unlinked
    if link and not (user.unix_user or user.lost_link or was_unlinked):
        stated.setdefault("unix_user", person.name)
    if stated.get("unix_user", user.unix_user) != user.unix_user:
        stated |= {"account_mark": None, "lost_link": None}
    user = structs.replace(user, **stated)
    # The same file is imported time and again, so it does not vouch for a replaced account.
    if before and before.lost_link and user.unix_user == before.lost_link.account:
        user = structs.replace(user, unix_user=None, lost_link=before.lost_link)
    # An account that has since been removed must not keep the file from being imported again.
    if user.unix_user and user.unix_user != (before and before.unix_user):
        if fault := faults[user.unix_user]:
            raise Invalid(fault if person.unix_user else f"{fault}; give a unix_user, or none")
        if user.unix_user == state.directory.owner.unix_user:
            raise Invalid(f"{quote(user.unix_user)} is the server's own account, which is an admin")
        linked = state.directory.linked_to(user.unix_user)
        # The new user would take over from one who was shut out, or has another name here.
        if linked and not person.unix_user:
            raise Invalid(f"the Unix account {quote(user.unix_user)} is {linked[0].name}'s")
    return _Step(person.line, before, user, list(_budget_changes(state, user, person)))


def _budget_changes(
    state: StateView, user: User, person: Person
) -> Iterator[tuple[Budget | None, Budget | None]]:
    held = {(b.unit, b.per): b for b in state.spending.held_by(BudgetScope.USER, user.name)}
    for unit, limit, per, action in person.budgets:
        old, new = held.get((unit, per)), None
        if limit is not None:
            new = Budget(
                id=old.id if old else 0,
                scope=BudgetScope.USER,
                name=user.name,
                unit=unit,
                limit=limit,
                per=per,
                action=action or (old.action if old else BudgetAction.BLOCK),
            )
        if new != old:
            yield old, new


def _check_trust(state: StateView, caller: User, step: _Step, makes_tokens: bool) -> None:
    before, user = step.before, step.user
    is_linked_anew = before is None or user.unix_user not in (None, before.unix_user)
    if user.id != OWNER_ID and (is_linked_anew or makes_tokens):
        try:
            trust_checks.refuse_acting_as(state, caller, user, f"import {user.name}")
        except Forbidden as error:
            raise Invalid(str(error)) from None


def _store(state: State, caller: User, step: _Step) -> User:
    directory, before, user = state.directory, step.before, step.user
    if before is None:
        user = structs.replace(user, id=directory.last_id + 1)
        state.audit(caller, "user.add", user.name, users.describe(user))
    elif user != before:
        change = f"{users.describe(before)} -> {users.describe(user)}"
        state.audit(caller, "user.set", user.name, change)
    if user != before:
        directory.store(user)
    if user.team and user.team not in directory.teams:
        users.make_team(state, caller, user.team)
    for old, new in step.budgets:
        change = " -> ".join(each.describe_with_action() for each in (old, new) if each)
        if new:
            new = structs.replace(new, id=new.id or state.next_id("budget"))
            state.spending.budgets.put(new.id, new)
            state.audit(caller, "budget.set", f"budget {new.id}", change)
        elif old:
            state.spending.budgets.remove(old.id)
            state.audit(caller, "budget.delete", f"budget {old.id}", change)
    return user


def _report(state: StateView, roster: Roster, steps: list[_Step]) -> ImportReport:
    teams = state.directory.teams
    named = dict.fromkeys(step.user.team for step in steps if step.user.team)
    queues = {name: queue_of_team(state.queues, teams.get(name, Team(name))) for name in named}
    shown = [_show(state, step, queues.get(step.user.team or "", DEFAULT_QUEUE)) for step in steps]
    warnings = [*roster.notices, *_warnings(state, [step.user for step in steps])]
    if new := [name for name in named if name not in teams]:
        warnings.append(f"these teams are new: {listing(new, most=20)}")
    return ImportReport(shown, warnings)


def _show(state: StateView, step: _Step, queue: str) -> ImportedUser:
    before, user = step.before, step.user
    replaced = [old for old, _ in step.budgets if old]
    kept = [b for b in state.spending.held_by(BudgetScope.USER, user.name) if b not in replaced]
    notes = [f"had {_terms(old)}" for old in replaced]
    if before:
        notes += [
            f"{label} was {getattr(before, field) or 'none'}"
            for field, label in _FIELDS.items()
            if getattr(before, field) != getattr(user, field)
        ]
    if user.lost_link:
        notes += users.explain_lost_link(user)
    if user.id == OWNER_ID or user.disabled:
        notes.append("stays disabled" if user.disabled else "runs the server, and stays as it is")
    is_same = user == before and not step.budgets
    return ImportedUser(
        line=step.line,
        name=user.name,
        result="unchanged" if is_same else "changed" if before else "added",
        role=user.level,
        team=user.team,
        queue=queue,
        unix_user=user.unix_user,
        budgets=[_terms(each) for each in (*kept, *(new for _, new in step.budgets if new))],
        note="; ".join(notes),
    )


def _terms(budget: Budget) -> str:
    return f"{budget.unit.describe(budget.limit)} a {budget.per} ({budget.action})"


def _warnings(state: StateView, imported: list[User]) -> Iterator[str]:
    """Yields what `user add` would say of each user, once for all of them."""
    directory, local = state.directory, state.fleet.local
    active = [user for user in imported if user.id != OWNER_ID and not user.disabled]
    everyone = {user.name: user for user in (*directory.users.values(), *imported)}
    links = Counter(user.unix_user for user in everyone.values() if not user.disabled)
    if sharers := [user.name for user in active if user.unix_user and links[user.unix_user] > 1]:
        yield (
            f"these share a Unix account with another user: {listing(sharers)}; their jobs can "
            "read and signal each other, and they need their tokens on the Unix socket too"
        )
    unlinked = (user for user in active if not directory.account_of(user, state.settings))
    if directory.runs_as_root and (names := [u.name for u in unlinked if not u.lost_link]):
        yield (
            f"this root server will not run the jobs of {listing(names)}, who are linked to no "
            "Unix account; import again with --link, or add a column unix_user"
        )
    untrusted = [user.name for user in active if not local.trusts(frozenset({user.name}))]
    if state.backends.local_jobs and untrusted:
        yield (
            f"every job on this machine runs as {local.account}, so those of {listing(untrusted)} "
            f"wait here until {local.account} names them in trusted_users, which in effect makes "
            "them admins; a server that runs as root keeps users apart"
        )
