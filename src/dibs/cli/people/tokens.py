"""`dibs token`: creating, listing and revoking tokens."""

from datetime import UTC, datetime
from typing import Any

import click

from dibs.cli.common import SENT_DURATION, TEXT, connect, examples, format_option, read_id
from dibs.cli.output import line, local_time, print_json, print_result, print_table, say

_TOKENS = "/api/v1/tokens"

user_argument = click.argument("whose", type=TEXT, required=False, metavar="[USER]")
user_option = click.option("--user", type=TEXT, help="The same as USER.")


@click.group()
@examples("dibs token create --name laptop")
def token() -> None:
    """Create, list and revoke tokens: your own or, for an admin, anyone's."""


@token.command()
@user_argument
@user_option
@click.option("-n", "--name", type=TEXT, help="To tell it from the others.")
@click.option("--expires-in", type=SENT_DURATION, help="Such as 90d.  [default: never]")
@format_option()
@examples("dibs token create --name ci --expires-in 90d")
def create(whose: str | None, user: str | None, as_json: bool, **form: Any) -> None:
    """Make a token, and show it this once."""
    made = connect().call("POST", _TOKENS, form | {"user": whose or user})
    say(*made["warnings"])
    if as_json:
        return print_json(made)
    until = f", good until {local_time(made['expires_at'])}" if made["expires_at"] else ""
    say(f"token {made['id']}, for {made['user']}{until}, is shown only now")
    if login := made["login_command"]:
        say(f"on another machine, sign in with: {login}")
    return line(made["token"])


@token.command("list")
@user_argument
@user_option
@format_option()
@examples("dibs token list")
def list_tokens(whose: str | None, user: str | None, as_json: bool) -> None:
    """List tokens, without their secrets."""
    tokens = connect().get(_TOKENS, user=whose or user)["tokens"]
    if as_json:
        return print_json(tokens)
    if not tokens:
        return line("No tokens yet. Try: dibs token create")
    headings = ("ID", "USER", "NAME", "STATE", "CREATED", "EXPIRES")
    return print_table(headings, [_row(each) for each in tokens], elastic=("NAME",))


@token.command()
@click.argument("number", metavar="ID")
@format_option()
@examples("dibs token revoke 3")
def revoke(number: str, as_json: bool) -> None:
    """End a token, and the browser sessions that were opened with it."""
    read_id(number, "give the token's ID, which `dibs token list` shows")
    revoked = connect().call("DELETE", f"{_TOKENS}/{number}")
    print_result(revoked, as_json, f"Revoked token {number} of {revoked['user']}.")


def _row(each: dict[str, Any]) -> list[object]:
    expired = each["expires_at"] and datetime.fromisoformat(each["expires_at"]) < datetime.now(UTC)
    state = "revoked" if each["revoked_at"] else "expired" if expired else "valid"
    created, expires = local_time(each["created_at"]), local_time(each["expires_at"])
    return [each["id"], each["user"], each["name"], state, created, expires]
