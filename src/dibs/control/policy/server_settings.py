"""Changing and resetting the server's settings."""

from collections.abc import Mapping

from dibs import accounts
from dibs.control.people import signup, trust_checks
from dibs.control.state.live import State
from dibs.model.people import User
from dibs.model.settings import (
    Settings,
    check_setting_name,
    describe_setting,
    read_settings,
    show_settings,
    without_echo,
)


def change_settings(state: State, caller: User, values: Mapping[str, object]) -> None:
    """Stores new values of settings. Of a whole reply that is sent back, only the changes count."""
    shown = show_settings(state.settings, state.fleet.local.cores)
    checked = read_settings(without_echo(values, shown))
    account = checked.get("default_unix_user")
    if account not in (None, state.settings.default_unix_user):
        accounts.look_up(str(account))
    trust_checks.check_settings(state, caller, checked)
    signup.check_settings(state, checked)
    if "cancel_settle_seconds" in checked:
        state.cancel_pause.lift_all()
    _store_settings(state, caller, state.stored_settings | checked)
    signup.make_teams(state, caller, checked)


def reset_setting(state: State, caller: User, name: str) -> None:
    """Removes a setting's stored value, so that its configured value or default applies."""
    trust_checks.check_settings(state, caller, {check_setting_name(name): None})
    if name in state.kept_defaults:
        others = {k: v for k, v in state.kept_defaults.items() if k != name}
        state.kept_defaults = state.remember("kept_defaults", others)
    _store_settings(state, caller, {k: v for k, v in state.stored_settings.items() if k != name})


def _store_settings(state: State, caller: User, stored: dict[str, object]) -> None:
    """Replaces the stored settings, and audits each setting whose value that changes."""
    before = state.settings
    state.store_settings(stored)
    for name in Settings.__struct_fields__:
        old, new = getattr(before, name), getattr(state.settings, name)
        if old != new:
            change = f"{describe_setting(name, old)} -> {describe_setting(name, new)}"
            state.audit(caller, "setting.set", name, change)
