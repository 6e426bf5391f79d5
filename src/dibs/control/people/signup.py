"""Makes users of the members of the Unix groups in `signup_groups`, at their first request."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from dibs import accounts
from dibs.control.people import users
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.accounting import Budget, BudgetScope, Unit
from dibs.model.errors import Invalid, Unauthenticated
from dibs.model.options import naming
from dibs.model.people import User, check_handle, read_signup_groups
from dibs.model.text import listing, printable, quote


def check_settings(state: StateView, values: Mapping[str, Any]) -> None:
    """Refuses new values of the settings that name a missing group, or misspell a team."""
    before = read_signup_groups(state.settings.signup_groups)
    with naming("signup_groups"):
        for group, team in read_signup_groups(values.get("signup_groups")).items():
            if group not in before and accounts.group_id(group) is None:
                raise Invalid(f"the server's machine has no Unix group {quote(group)}")
            if team:
                users.check_team_name(state, team)
    if team := values.get("signup_team"):
        with naming("signup_team"):
            users.check_team_name(state, team)


def make_teams(state: State, caller: User, values: Mapping[str, Any]) -> None:
    """Makes the teams that new settings name, so that they can get budgets before any member."""
    named = [*read_signup_groups(values.get("signup_groups")).values(), values.get("signup_team")]
    for team in filter(None, named):
        if team.casefold() not in map(str.casefold, state.directory.teams):
            users.make_team(state, caller, team)


def groups_of(name: str, uid: int, groups: Iterable[str]) -> list[str]:
    """Returns those of the groups that the calling account is in. It may ask a directory server."""
    try:
        account = accounts.look_up(name)
    except Invalid as error:
        raise Unauthenticated(str(error)) from None
    # Jobs find their account by its name, which a second source of accounts may have too.
    if account.uid != uid:
        raise Unauthenticated(f"two Unix accounts are called {quote(name)}; ask an admin")
    return account.groups_among(groups)


def check(state: StateView, account: str, groups: Collection[str]) -> None:
    """Refuses an account that may not become a user. `groups` are the Unix groups that it is in."""
    directory, named = state.directory, read_signup_groups(state.settings.signup_groups)
    if directory.linked_to(account):  # another request of it came first
        return
    subject = f"the Unix account {printable(account)}"
    if named.keys().isdisjoint(groups):
        raise Unauthenticated(
            f"{subject} is linked to no user, and is in none of the groups whose members become "
            f"users ({listing(list(named))}); ask an admin, or set DIBS_TOKEN"
        )
    if account in directory.unlinked:
        former = directory.user(directory.unlinked[account]).name
        raise Unauthenticated(f"an admin has unlinked {subject} from the user {former}")
    if account == state.settings.default_unix_user:
        raise Unauthenticated(f"{subject} runs many users' jobs, so it needs a token")
    # Having the name does not prove that it is the same person.
    if other := directory.namesake(account):
        remedy = f"; `dibs user set {other.name} --unix-user {account}` lets an admin link them"
        raise Unauthenticated(
            f"the user {other.name} is disabled"
            if other.disabled
            else f"there is a user {other.name} who is not linked to {subject}{remedy}"
        )
    try:
        check_handle("its name", account)
    except Invalid as error:
        raise Unauthenticated(
            f"{subject} cannot become a user by itself, since {error}; an admin can run `dibs "
            "user add NAME --unix-user ACCOUNT`"
        ) from None


def sign_up(state: State, account: str, groups: Collection[str]) -> User:
    """Returns the user of a Unix account, and adds them if they are new."""
    check(state, account, groups)
    directory, settings = state.directory, state.settings
    if linked := directory.linked_to(account):
        return linked[0]
    own = {g: team for g, team in read_signup_groups(settings.signup_groups).items() if g in groups}
    team = next(filter(None, own.values()), settings.signup_team)
    if team and team not in directory.teams:
        # A team that differs only in case may have been added since the setting was checked.
        team = next((each for each in directory.teams if each.casefold() == team.casefold()), team)
    level, now = settings.signup_role, state.clock.wall()
    user = User(directory.last_id + 1, account, level, team, account, created_at=now)
    state.audit(user, "user.signup", account, f"{users.describe(user)}, in {listing(list(own))}")
    users.store(state, user, user)
    limits = {Unit.GPU_HOURS: settings.signup_gpu_hours, Unit.USD: settings.signup_usd}
    for unit, limit in limits.items():
        if limit is not None:
            budget = Budget(
                id=state.next_id("budget"),
                scope=BudgetScope.USER,
                name=user.name,
                unit=unit,
                limit=limit,
                per=settings.signup_budget_per,
                action=settings.signup_budget_action,
            )
            state.spending.add_first(budget)
            state.audit(user, "budget.set", f"budget {budget.id}", budget.describe_with_action())
    return user
