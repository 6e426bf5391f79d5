"""`login`, `logout` and `whoami`."""

import os
import sys
from typing import Any

import click

from dibs.cli.common import connect, format_option
from dibs.cli.output import line, print_fields, print_json, say
from dibs.client.connection import Connection
from dibs.client.endpoint import check_token, parse_urls
from dibs.client.login import Login, forget_login, write_login
from dibs.model.errors import Invalid


@click.command()
@click.argument("url")
@click.option("--token", help="Without it: DIBS_TOKEN, or a question, or standard input.")
@click.option(
    "--ca-cert", type=click.Path(exists=True, dir_okay=False), help="A certificate to trust."
)
@format_option()
def login(url: str, token: str | None, ca_cert: str | None, as_json: bool) -> None:
    """Check a token with a server, and use both from now on.

    URL may name several servers that share a database, with commas between them.

    \b
    Example:
      dibs login https://gpu-box.lab.example:8000
    """
    endpoints = parse_urls(url, "the URL")
    secret = check_token(token or os.environ.get("DIBS_TOKEN") or _ask(), "the token")
    if secret is None:
        raise Invalid("no token was given; an admin gets one from `dibs user add`")
    ca_cert = ca_cert or os.environ.get("DIBS_CA_CERT")
    ca_cert = os.path.abspath(ca_cert) if ca_cert else None
    endpoints = [endpoint._replace(token=secret, ca_cert=ca_cert) for endpoint in endpoints]
    me = Connection(endpoints, say, may_start=False).get("/api/v1/me")
    path = write_login(Login(url.strip(), secret, ca_cert))
    if os.environ.get("DIBS_URL", url) != url:
        say("DIBS_URL names another server, and wins for as long as it is set")
    if as_json:
        print_json(me)
    else:
        line(f"Signed in to {url} as {_describe(me)}. The token is kept in {path}.")


@click.command()
def logout() -> None:
    """Forget the stored server and token. The token itself stays valid.

    \b
    Example:
      dibs logout
    """
    line("Signed out." if forget_login() else "No login is stored.")


@click.command()
@format_option()
def whoami(as_json: bool) -> None:
    """Say which server is used, and who it takes you for.

    \b
    Example:
      dibs whoami
    """
    connection = connect()
    me = connection.get("/api/v1/me")
    if as_json:
        return print_json(me)
    fields = [
        ("User", _describe(me)),
        ("Unix account", me["unix_user"]),
        ("Priority", me["priority"]),
    ]
    return print_fields([*fields, ("Server", connection.endpoint.url)])


def _ask() -> str:
    if sys.stdin and sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True))
    return sys.stdin.readline(4096) if sys.stdin else ""


def _describe(me: dict[str, Any]) -> str:
    return f"{me['name']} ({me['role']}" + (f", team {me['team']})" if me["team"] else ")")
