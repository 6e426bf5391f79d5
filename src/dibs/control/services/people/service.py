"""The changes that can turn team mode on, after which the server opens its socket to everyone."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from dibs.control.loop.runner import ControlLoop
from dibs.control.people import imports, users
from dibs.control.people.imports import ImportForm, ImportReport
from dibs.control.people.roster import read_roster
from dibs.control.people.users import NewUser
from dibs.control.policy import server_settings
from dibs.control.services.people import account_watch
from dibs.model.errors import Invalid
from dibs.model.people import User
from dibs.model.settings import read_settings

_GROUPS = "signup_groups"


class PeopleService:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        # A server that has a team socket sets this. It returns a notice if it cannot listen there.
        self.open_to_team: Callable[[], Awaitable[str | None]] | None = None

    async def add(
        self, caller: User, form: NewUser, repeat_key: str | None
    ) -> tuple[User, str, list[str]]:
        user, secret, warnings = await self._loop.do(
            lambda state: users.add_user(state, caller, form, repeat_key)
        )
        return user, secret, warnings + await self._open()

    async def import_users(self, caller: User, form: ImportForm) -> ImportReport:
        roster = await asyncio.to_thread(read_roster, form.csv, form.source)
        faults = await asyncio.to_thread(imports.look_up_accounts, roster, form.link)
        if form.dry_run:
            return imports.preview(self._loop.state, caller, roster, faults, form)
        report = await self._loop.do(lambda s: imports.apply(s, caller, roster, faults, form))
        people = self._loop.state.directory.users.values()
        await account_watch.review(self._loop, filter(account_watch.is_in_doubt, people))
        report.warnings += await self._open()
        return report

    async def change_settings(self, caller: User, values: Mapping[str, object]) -> None:
        groups = read_settings({_GROUPS: values.get(_GROUPS)})[_GROUPS]
        is_new = groups not in (None, self._loop.state.settings.signup_groups)
        if is_new and self.open_to_team is None:
            raise Invalid(
                f"{_GROUPS}: other accounts cannot reach this server without a token; restart it "
                "with --team-socket PATH first"
            )
        await self._loop.do(lambda state: server_settings.change_settings(state, caller, values))
        if (trouble := await self._open()) and is_new:
            raise Invalid(f"{_GROUPS} is set, but nobody can sign up: {trouble[0]}")

    async def reset_setting(self, caller: User, name: str) -> None:
        await self._loop.do(lambda state: server_settings.reset_setting(state, caller, name))
        await self._open()  # config.toml may name groups

    async def _open(self) -> list[str]:
        """Opens the team's socket if the server is in team mode. Returns what went wrong."""
        if self.open_to_team is None or not self._loop.state.directory.team_mode:
            return []
        return list(filter(None, [await self.open_to_team()]))
