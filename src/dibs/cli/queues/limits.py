"""`dibs limits`: showing and changing the server's settings."""

from typing import Any

import click

from dibs.cli.common import TEXT, connect, examples, format_option
from dibs.cli.output import print_json, print_table, say
from dibs.client.connection import percent_encode
from dibs.model.text import quote
from dibs.model.units import format_duration, format_size, unit_warnings

_CLOUD_CAPS = ("max_concurrent", "user_max_concurrent", "team_max_concurrent")
_COUNTED = {"training_configs": "training configs only", "gpu_jobs": "all jobs with GPUs"}
# The settings that take a duration. Other times have their unit in their name.
_SIZES = {"max_snapshot_storage", "max_unfetched", "max_log_storage"}
_DURATIONS = {"default_time_limit", "max_time_limit", "max_grace", "fair_share_half_life"}


@click.group(invoke_without_command=True)
@format_option()
@click.pass_context
@examples("dibs limits", "dibs limits set default_time_limit=2d")
def limits(context: click.Context, as_json: bool) -> None:
    """Show or change the limits and other settings."""
    context.obj = as_json
    if context.invoked_subcommand is None:
        _print(connect().get("/api/v1/settings"), None, as_json)


@limits.command("set")
@click.argument("assignments", nargs=-1, required=True, type=TEXT, metavar="NAME=VALUE...")
@format_option()
@click.pass_obj
@examples("dibs limits set user_max_gpus=none default_time_limit=2d")
def set_limits(group_json: bool, assignments: tuple[str, ...], as_json: bool) -> None:
    """Change settings, at once and for good. `none` lifts a limit."""
    values: dict[str, str | None] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise click.UsageError(f"{quote(assignment)} is not NAME=VALUE")
        values[name.replace("-", "_")] = None if value.lower() in ("none", "null") else value
    settings = connect().call("PATCH", "/api/v1/settings", values)
    for name in _DURATIONS.intersection(values):
        say(*unit_warnings(name, values[name]))
    _print(settings, list(values), as_json or group_json)


@limits.command()
@click.argument("name", type=TEXT)
@format_option()
@click.pass_obj
@examples("dibs limits reset local_job_max_concurrent")
def reset(group_json: bool, name: str, as_json: bool) -> None:
    """Return a setting to its value in config.toml, or else to its default."""
    name = name.replace("-", "_")
    if not name.isidentifier():
        raise click.UsageError(f"{quote(name)} is not a setting's name")
    settings = connect().call("DELETE", f"/api/v1/settings/{percent_encode(name)}")
    _print(settings, [name], as_json or group_json)


def _print(settings: dict[str, Any], names: list[str] | None, as_json: bool) -> None:
    if as_json:
        print_json(settings)
    else:
        counted = _COUNTED[settings.pop("local_job_cap_counts")]
        if cap := settings["local_job_max_concurrent"]:
            settings["local_job_max_concurrent"] = f"{cap} ({counted})"
        rows = [(name, _shown(name, settings[name])) for name in names or settings]
        print_table(("SETTING", "VALUE"), rows, wrapped="VALUE")


def _shown(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if name in _CLOUD_CAPS:
        return f"{value} (cloud jobs only)"
    is_duration = name.endswith(("time_limit", "half_life", "grace", "_age"))
    if name in _SIZES and isinstance(value, int):
        return format_size(value)
    return format_duration(value) if is_duration else str(value)
