"""`user` and `team`."""

from typing import Any

import click

from dibs.cli.common import (
    ROLE,
    TEXT,
    confirm,
    connect,
    examples,
    format_option,
    name_argument,
    named_path,
    or_none,
    read_input,
)
from dibs.cli.output import line, print_json, print_result, print_table, say
from dibs.model.errors import DibsError, Invalid, NotFound
from dibs.model.text import quote

_USERS, _TEAMS = "/api/v1/users", "/api/v1/teams"


@click.group()
@examples("dibs user add ada --role researcher --team vision --unix-user ada")
def user() -> None:
    """Add, import, list, change and disable users."""


@user.command("add")
@name_argument
@click.option(
    "--role", type=ROLE, default="researcher", show_default=True, help="What they may do."
)
@click.option("--team", type=TEXT, help="Their team, which is made if it is new.")
@click.option("--unix-user", type=TEXT, help="Their account on the server's machine.")
@format_option()
@examples("dibs user add ada --role researcher --team vision --unix-user ada")
def add_user(as_json: bool, **form: Any) -> None:
    """Add a user, and show their token, this once. The first user turns team mode on."""
    added = connect().call("POST", _USERS, form)
    if as_json:
        print_json(added)
    else:
        line(f"Added {added['name']} as {added['role']}. Their token is shown only now:")
        line(added["token"])
        if login := added["login_command"]:
            say(f"on another machine, they sign in with: {login}")
    say(*added["warnings"])


@user.command("import")
@click.argument("path", metavar="FILE")
@click.option("--link", is_flag=True, help="Link users to the Unix accounts of their names.")
@click.option("--tokens", is_flag=True, help="Make and show a token for each who never had one.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@format_option()
@examples("dibs user import lab.csv --link --dry-run")
def import_users(path: str, as_json: bool, **form: bool) -> None:
    """Add or change the users in a CSV file: all of them, or none.

    Its header names the columns: name, and any of role, team, unix_user, gpu_hours, usd, per and
    action. An empty cell changes nothing, so the file can be imported again. - is stdin.
    """
    text, source = read_input(path)
    reply = connect().call("POST", "/api/v1/user-imports", {"csv": text, "source": source, **form})
    if as_json:
        print_json(reply)
    else:
        _print_import(reply["users"], form["dry_run"])
        if form["dry_run"]:
            say("this was a dry run, and nothing was changed")
    say(*reply["warnings"])


@user.command("list")
@format_option()
@examples("dibs user list")
def list_users(as_json: bool) -> None:
    """List the users."""
    users = connect().get(_USERS)["users"]
    return print_json(users) if as_json else _print_users(users)


@user.command("set")
@name_argument
@click.option("--role", type=ROLE, help="What they may do.")
@click.option("--team", type=TEXT, help="Their team, or none.")
@click.option("--unix-user", type=TEXT, help="Their account on the server's machine, or none.")
@format_option()
@examples("dibs user set ada --role lead")
def set_user(name: str, as_json: bool, **form: str | None) -> None:
    """Change a user. Jobs that they have submitted keep their team and priority."""
    change = {key: or_none(value) for key, value in form.items() if value is not None}
    if not change:
        raise click.UsageError("say what to change: --role, --team or --unix-user")
    _change(name, change, as_json)


@user.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, type=TEXT)
@click.option("--all", "everyone", is_flag=True, help="Everyone who lost a link, if not disabled.")
@click.option("--force", is_flag=True, help="Do not ask first.")
@format_option()
@examples("dibs user relink ada", "dibs user relink --all")
def relink(names: tuple[str, ...], everyone: bool, force: bool, as_json: bool) -> None:
    """Link users again to Unix accounts that were renumbered or made anew.

    Whoever has such an account then gets that user's jobs, logs and role.
    """
    if bool(names) == everyone:
        raise click.UsageError("name the users, or give --all")
    connection = connect()
    users = {each["name"]: each for each in connection.get(_USERS)["users"]}
    if missing := [name for name in names if name not in users]:
        raise NotFound(f"there is no user {quote(missing[0])}; `dibs user list` shows them")
    if intact := [name for name in names if not users[name]["lost_link"]]:
        raise Invalid(f"{quote(intact[0])} has lost no link; `dibs user set` makes one")
    chosen = [users[name] for name in dict.fromkeys(names)]
    if everyone and (chosen := _to_relink(list(users.values()))):
        losses = "".join(f"{u['name']}: {_loss_of(u)}\n" for u in chosen)
        confirm(f"{losses}Is each of these accounts still the same person's?", force)
    done, failures = [], []
    for each in chosen:
        change = {"unix_user": each["lost_link"]["account"]}
        try:
            done.append(connection.call("PATCH", named_path(_USERS, each["name"]), change))
        except Invalid as error:  # its account is gone for good, which must not hold up the others
            failures.append(f"{each['name']} is not linked: {error}")
    if as_json:
        print_json(done)
    elif done:
        _print_users(done)
    elif not failures:
        line("Nobody has a link to renew.")
    say(*(warning for each in done for warning in each["warnings"]), *failures[:-1])
    if failures:
        raise DibsError(failures[-1])


def _to_relink(users: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the enabled users who have lost an account that no other user has got since."""
    taken = {each["unix_user"] for each in users}
    lost = (each for each in users if each["lost_link"] and not each["disabled"])
    return [each for each in lost if each["lost_link"]["account"] not in taken]


@user.command()
@name_argument
@format_option()
@examples("dibs user disable ada")
def disable(name: str, as_json: bool) -> None:
    """Shut a user out. Their running jobs go on, and their waiting ones do not start."""
    _change(name, {"disabled": True}, as_json)


@user.command()
@name_argument
@format_option()
@examples("dibs user enable ada")
def enable(name: str, as_json: bool) -> None:
    """Let a disabled user in again, with the tokens that they had."""
    _change(name, {"disabled": False}, as_json)


@click.group()
@examples("dibs team set vision --queue vision")
def team() -> None:
    """Add, list, change and delete teams. `dibs user set --team` moves people."""


@team.command("add")
@name_argument
@click.option("-q", "--queue", type=TEXT, help="For its members' jobs that name none.")
@format_option()
@examples("dibs team add vision")
def add_team(as_json: bool, **form: Any) -> None:
    """Add a team."""
    added = connect().call("POST", _TEAMS, form)
    return print_json(added) if as_json else _print_teams([added])


@team.command("set")
@name_argument
@click.option("-q", "--queue", type=TEXT, required=True, help="For jobs that name none; or none.")
@format_option()
@examples("dibs team set vision --queue research")
def set_team(name: str, queue: str, as_json: bool) -> None:
    """Choose the queue that a team's jobs go to. Without one, that is the queue of its name."""
    changed = connect().call("PUT", named_path(_TEAMS, name), {"queue": or_none(queue)})
    return print_json(changed) if as_json else _print_teams([changed])


@team.command("list")
@format_option()
@examples("dibs team list")
def list_teams(as_json: bool) -> None:
    """List the teams, with their members."""
    teams = connect().get(_TEAMS)["teams"]
    if as_json:
        return print_json(teams)
    return _print_teams(teams) if teams else line("No teams yet. Try: dibs team add NAME")


@team.command("delete")
@name_argument
@format_option()
@examples("dibs team delete vision")
def delete_team(name: str, as_json: bool) -> None:
    """Delete a team that has no members."""
    done = connect().call("DELETE", named_path(_TEAMS, name))
    print_result(done, as_json, f"Deleted the team {name}.")


def _change(name: str, change: dict[str, Any], as_json: bool) -> None:
    changed = connect().call("PATCH", named_path(_USERS, name), change)
    if as_json:
        print_json(changed)
    else:
        _print_users([changed])
    say(*changed["warnings"])


def _loss_of(user: dict[str, Any]) -> str:
    return "the account {account} {cause}".format_map(user["lost_link"])


def _print_users(users: list[dict[str, Any]]) -> None:
    def note(each: dict[str, Any]) -> str:
        if each["owner"] or each["disabled"]:
            return "runs the server" if each["owner"] else "disabled"
        return _loss_of(each) if each["lost_link"] else ""

    rows = [(u["id"], u["name"], u["role"], u["team"], u["unix_user"], note(u)) for u in users]
    print_table(("ID", "NAME", "ROLE", "TEAM", "UNIX USER", "NOTE"), rows, wrapped="NOTE")


def _print_import(users: list[dict[str, Any]], dry_run: bool) -> None:
    columns = {"name": "NAME", "result": "WOULD BE" if dry_run else "RESULT", "role": "ROLE"}
    columns |= {"team": "TEAM", "queue": "QUEUE", "unix_user": "UNIX USER", "budgets": "BUDGET"}
    shown = (each | {"budgets": ", ".join(each["budgets"]) or None} for each in users)
    rows = [[*(each[key] for key in columns), each["note"]] for each in shown]
    print_table([*columns.values(), "NOTE"], rows, wrapped="NOTE")
    # These are not in the table, which loses columns in a narrow terminal.
    if tokens := [f"{each['name']} {each['token']}" for each in users if each["token"]]:
        for text in ("", "These tokens are shown only now:", *tokens):
            line(text)


def _print_teams(teams: list[dict[str, Any]]) -> None:
    rows = [(t["name"], t["effective_queue"], ", ".join(t["members"]) or None) for t in teams]
    print_table(("TEAM", "QUEUE", "MEMBERS"), rows, wrapped="MEMBERS")
