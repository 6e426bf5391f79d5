"""`login`, `logout` and `whoami`."""

import os
import sys
from contextlib import suppress
from typing import Any

import click

from dibs.cli.common import connect, examples, format_option, has_terminal, stacked
from dibs.cli.output import line, print_fields, print_json, print_result, say
from dibs.client.connection import Connection, ServerAway
from dibs.client.endpoint import (
    Endpoint,
    Untrusted,
    check_token,
    parse_urls,
    refuse_plain_http,
    stored_login_for,
)
from dibs.client.http import Exchange, connect_tcp
from dibs.client.login import Login, forget_login, write_login
from dibs.model.errors import Invalid
from dibs.model.fingerprints import parse_fingerprints

# The options that the lines for signing in and for joining may carry.
trust_options = stacked(
    click.option(
        "--fingerprint",
        metavar="SHA256,...",
        envvar="DIBS_FINGERPRINT",
        help="Trust only the certificates that have these.",
    ),
    click.option(
        "--plain-http",
        is_flag=True,
        envvar="DIBS_PLAIN_HTTP",
        help="Accept an http:// URL beyond this machine, unencrypted.",
    ),
)


@click.command()
@click.argument("url")
@click.option("--token", help="Without it: DIBS_TOKEN, or a question, or standard input.")
@trust_options
@click.option(
    "--ca-cert", type=click.Path(exists=True, dir_okay=False), help="A certificate to trust."
)
@format_option()
@examples("dibs login https://gpu-box.lab.example:8000 --fingerprint sha256:...")
def login(
    url: str,
    token: str | None,
    fingerprint: str | None,
    plain_http: bool,
    ca_cert: str | None,
    as_json: bool,
) -> None:
    """Check a token with a server, and use both from now on.

    URL may name several servers that share a database, with commas between them.
    """
    ca_cert = ca_cert or os.environ.get("DIBS_CA_CERT")
    ca_cert = os.path.abspath(ca_cert) if ca_cert else None
    pins = parse_fingerprints(fingerprint or "", "--fingerprint")
    endpoints = [
        endpoint._replace(ca_cert=ca_cert, fingerprints=pins, plain_http=plain_http)
        for endpoint in parse_urls(url, "the URL")
    ]
    for endpoint in endpoints:
        refuse_plain_http(endpoint)
    pins = _settle_pins(url, [endpoint for endpoint in endpoints if endpoint.tls]) or pins
    secret = check_token(token or os.environ.get("DIBS_TOKEN") or _ask(), "the token")
    if secret is None:
        raise Invalid("no token was given; an admin gets one from `dibs user add`")
    endpoints = [endpoint._replace(token=secret, fingerprints=pins) for endpoint in endpoints]
    me = Connection(endpoints, say, may_start=False).get("/api/v1/me")
    path = write_login(Login(url.strip(), secret, ca_cert, pins, plain_http))
    if os.environ.get("DIBS_URL", url) != url:
        say("DIBS_URL names another server, and wins for as long as it is set")
    news = f"Signed in to {url} as {_describe(me)}. The token is kept in {path}."
    print_result(me, as_json, news)


@click.command()
@examples("dibs logout")
def logout() -> None:
    """Forget the stored server and token. The token itself stays valid."""
    line("Signed out." if forget_login() else "No login is stored.")


@click.command()
@format_option()
@examples("dibs whoami")
def whoami(as_json: bool) -> None:
    """Say which server is used, and who it takes you for."""
    connection = connect()
    me = connection.get("/api/v1/me")
    if as_json:
        return print_json(me)
    fields = [
        ("User", _describe(me)),
        ("Unix account", me["unix_user"]),
        ("Priority", me["priority"]),
        ("Server", connection.endpoint.url),
    ]
    return print_fields(fields)


def _settle_pins(url: str, endpoints: list[Endpoint]) -> tuple[str, ...]:
    """Returns the fingerprints to pin for servers whose certificates are not yet trusted.

    Standbys are tried too, so that a mistake shows now and not in a failover.
    """
    answering, refusals = [], {}
    for endpoint in endpoints:
        try:
            with Exchange(endpoint):
                answering.append(endpoint)
        except Untrusted as refusal:
            if endpoint.fingerprints or endpoint.ca_cert:
                raise
            answering.append(endpoint)
            refusals[endpoint] = refusal
        except OSError:
            if endpoint.has_peers:
                say(f"{endpoint.url} does not answer, so its certificate was not checked")
    if not refusals:
        return ()
    known: tuple[str, ...] = ()
    with suppress(Invalid):  # a damaged login is about to be written anew
        known = stored.fingerprints if (stored := stored_login_for(url)) else ()
    shown = {endpoint: _fingerprint_at(endpoint) for endpoint in answering}
    for endpoint, unknown in refusals.items():
        if shown[endpoint] not in known:
            _confirm(endpoint._replace(fingerprints=known), shown[endpoint], unknown)
    # The pin of a standby that is away just now is kept.
    return tuple(dict.fromkeys([*shown.values(), *(known if len(shown) < len(endpoints) else ())]))


def _fingerprint_at(endpoint: Endpoint) -> str:
    from dibs.client.tls import fetch_fingerprint

    try:
        return fetch_fingerprint(connect_tcp(endpoint), endpoint)
    except OSError as error:
        raise ServerAway(f"cannot reach the server at {endpoint.url}: {error}") from None


def _confirm(endpoint: Endpoint, fingerprint: str, refusal: Untrusted) -> None:
    """Asks a person whether to trust the certificate. A script gets the refusal."""
    if endpoint.fingerprints:
        say(f"the certificate of {endpoint.url} has changed since you signed in there")
    if not has_terminal():
        raise refusal
    say(f"the certificate of {endpoint.url} has the fingerprint {fingerprint}")
    if not click.confirm("Does `dibs server status` on the server show the same?", err=True):
        raise Untrusted("the certificate was not accepted, and no token was sent")


def _ask() -> str:
    if has_terminal():
        return str(click.prompt("Token", hide_input=True, err=True))
    return sys.stdin.readline(4096) if sys.stdin else ""


def _describe(me: dict[str, Any]) -> str:
    return f"{me['name']} ({me['role']}" + (f", team {me['team']})" if me["team"] else ")")
