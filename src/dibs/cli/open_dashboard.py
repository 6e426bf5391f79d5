"""`dibs open`."""

import html
import os
import re
import socket
import sys
from typing import Any

import click

from dibs.cli.common import JOB, connect, examples, format_option
from dibs.cli.output import line, print_json, say
from dibs.client.connection import Connection
from dibs.client.login import login_file, write_private
from dibs.model.errors import DibsError


@click.command("open")
@click.argument("job", type=JOB, required=False)
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@format_option()
@examples("dibs open")
def open_dashboard(job: str | None, no_browser: bool, as_json: bool) -> None:
    """Open the dashboard in a browser, signed in; with JOB, at that job or sweep."""
    connection = connect()
    server = connection.get("/api/v1/server")  # of several servers, this finds the active one
    url = f"{_address(connection, server)}/#/{_page(connection, job) if job else ''}"
    ticket = connection.call("POST", "/api/v1/dashboard/tickets")
    url += f"{'&' if '?' in url else '?'}ticket={ticket['ticket']}"
    if as_json:
        return print_json({"url": url, "expires_in": ticket["expires_in"]})
    line(url)
    say(f"the link signs you in once, within {ticket['expires_in'] // 60} minutes")
    if server["own_certificate"]:
        say(
            "a browser warns of the certificate that the server made; go on only if its SHA-256 "
            f"fingerprint is {server['fingerprint'].removeprefix('sha256:')}"
        )
    if not no_browser and not _launch(url):
        say("found no browser to start" + _tunnel_advice(url))
    return None


def _address(connection: Connection, server: dict[str, Any]) -> str:
    if not connection.endpoint.socket_path:
        return connection.endpoint.url.rstrip("/")
    if server["public_url"] and connection.get("/api/v1/dashboard/viewer")["team_mode"]:
        return str(server["public_url"]).rstrip("/")
    return re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)", socket.gethostname(), server["url"])


def _page(connection: Connection, name: str) -> str:
    found = connection.get("/api/v1/find", name=name)
    if found["group"]:
        return f"jobs?group={found['group']['group_id']}"
    return f"jobs/{found['job']['job_id']}"


def _launch(url: str) -> bool:
    import webbrowser
    from pathlib import Path

    # Without a screen, Python would start a text browser, which runs no script.
    has_screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    if not (has_screen or os.environ.get("BROWSER") or sys.platform == "darwin"):
        return False
    # Every account on the machine can read a browser's arguments, so it is given a file.
    path = os.path.abspath(os.path.join(os.path.dirname(login_file()), "open.html"))
    try:
        write_private(path, f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    except OSError as error:
        raise DibsError(f"cannot write {path}: {error.strerror}; use the link above") from None
    sys.stdout.flush()
    return webbrowser.open(Path(path).as_uri())


def _tunnel_advice(url: str) -> str:
    if found := re.match(r"https?://(127\.[0-9.]+|\[::1\]):([0-9]+)", url):
        host, port = found.groups()
        return (
            f"; from another machine, first run: ssh -L {port}:{host}:{port} {socket.gethostname()}"
        )
    return ""
