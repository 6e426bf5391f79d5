"""`dibs budget`: setting, listing and deleting budgets."""

import re
from typing import Any

import click

from dibs.cli.common import TEXT, confirm, connect, examples, force_option, format_option
from dibs.cli.output import line, local_time, print_json, print_result, print_table, say
from dibs.model.errors import WrongState
from dibs.model.text import printable, quote
from dibs.model.units import round_down

_BUDGETS = "/api/v1/budgets"


def _amount(_context: click.Context, _option: click.Parameter, given: str | None) -> float | None:
    if given is not None and not re.fullmatch(r"\$?([0-9]{1,12}\.?[0-9]*|\.[0-9]+)", given):
        raise click.BadParameter(f"{quote(given)} is not an amount; write it like 500 or 12.50")
    return None if given is None else float(given.removeprefix("$"))


@click.group()
@examples("dibs budget set --team vision --usd 500 --per month --action block")
def budget() -> None:
    """Set, list and delete budgets of dollars or GPU-hours."""


@budget.command("set")
@click.option("--user", type=TEXT, help="Whose it is.")
@click.option("--team", type=TEXT, help="Whose it is, jointly.")
@click.option("--usd", callback=_amount, metavar="N", help="Dollars, for cloud jobs.")
@click.option(
    "--gpu-hours", callback=_amount, metavar="N", help="GPU-hours, wherever they are used."
)
@click.option(
    "--per",
    type=click.Choice(["day", "week", "month"]),
    default="month",
    show_default=True,
    help="A calendar period, in UTC.",
)
@click.option(
    "--action",
    type=click.Choice(["warn", "approve", "block"]),
    default="block",
    show_default=True,
    help="For a job that would go over it.",
)
@force_option
@format_option()
@examples("dibs budget set --user ada --gpu-hours 200 --per week --action approve")
def set_budget(as_json: bool, force: bool, **form: Any) -> None:
    """Set a budget. It asks before it replaces one of the same holder, unit and period."""
    for one, other in (("user", "team"), ("usd", "gpu_hours")):
        if (form[one] is None) == (form[other] is None):
            raise click.UsageError(f"give either --{one} or --{other.replace('_', '-')}")
    connection = connect()
    try:
        made = connection.call("POST", _BUDGETS, form | {"only_new": True})
    except WrongState as clash:
        confirm(printable(f"{clash}; go ahead?"), force)
        made = connection.call("POST", _BUDGETS, form)
    if made["replaces"]:
        say(f"this replaces {made['replaces']}")
    say(*made["warnings"])
    return print_json(made) if as_json else _print([made])


@budget.command("list")
@format_option()
@examples("dibs budget list")
def list_budgets(as_json: bool) -> None:
    """List budgets, with what is left: all for a lead, and else those that bind you."""
    found = connect().get(_BUDGETS)["budgets"]
    if as_json:
        return print_json(found)
    return _print(found) if found else line("There are no budgets.")


@budget.command("delete")
@click.argument("number", type=click.IntRange(1), metavar="ID")
@format_option()
@examples("dibs budget delete 2")
def delete_budget(number: int, as_json: bool) -> None:
    """Delete a budget."""
    done = connect().call("DELETE", f"{_BUDGETS}/{number}")
    print_result(done, as_json, f"Deleted budget {number}.")


def _print(found: list[dict[str, Any]]) -> None:
    def row(each: dict[str, Any]) -> list[object]:
        each = each | {"left": round_down(each["left"], 2 if each["unit"] == "usd" else 1)}
        limit, *rest = (
            f"${each[key]:,.2f}" if each["unit"] == "usd" else f"{each[key]:,.1f} GPU-h"
            for key in ("limit", "left", "used", "reserved")
        )
        holder, renewal = f"{each['scope']} {each['name']}", local_time(each["period_end"])
        return [each["id"], holder, f"{limit}/{each['per']}", each["action"], *rest, renewal]

    headings = ("ID", "FOR", "LIMIT", "ACTION", "LEFT", "USED", "RESERVED", "RENEWS")
    print_table(headings, [row(each) for each in found])
