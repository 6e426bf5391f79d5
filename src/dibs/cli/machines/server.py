"""`dibs server`: running, starting, stopping and backing up the server."""

import gc
import json
import os
import sys
from contextlib import suppress
from typing import Any

import click

from dibs.cli.common import (
    DURATION,
    connect,
    examples,
    format_option,
    log_format_option,
    stacked,
)
from dibs.cli.machines.server_options import defer_to, take_over_options, unsaved_options
from dibs.cli.machines.systemd_unit import systemd_unit
from dibs.cli.output import line, print_fields, print_json, print_result, say
from dibs.client.background import start_server, stop_server
from dibs.client.connection import Connection, ServerAway
from dibs.client.endpoint import personal_endpoint
from dibs.client.systemd import find_unit
from dibs.home import ON_DEMAND_VARIABLE, Home, find_home, read_server_lock
from dibs.model.db_url import is_postgres
from dibs.model.errors import DibsError, Invalid, Standby
from dibs.model.text import listing, plural

_server_options = stacked(
    click.option("--host", help="Beyond loopback only once there are users.  [default: 127.0.0.1]"),
    click.option("--port", type=click.IntRange(0, 65535), help="0 takes any.  [default: 8000]"),
    click.option(
        "--db", metavar="URL", help="A path, or postgresql://...  [default: in DIBS_HOME]"
    ),
    click.option("--config-dir", metavar="DIR", help="Named configs.  [default: DIBS_HOME/config]"),
    click.option("--log-dir", metavar="DIR", help="Jobs' output.  [default: DIBS_HOME/logs]"),
    log_format_option(),
    click.option(
        "--simulate-gpus", metavar="MODEL:N,...", help="Pretend to have these GPUs and no others."
    ),
    click.option(
        "--resources", metavar="NAME=QTY,...", help="Offer these too, or other cpu or memory."
    ),
    click.option("--labels", metavar="KEY=VALUE,...", help="This machine's, for queues' affinity."),
    click.option(
        "--ignore-gpu-processes", metavar="NAME,...", help="Programs that do not make a GPU busy."
    ),
    click.option(
        "--local-jobs/--no-local-jobs", default=None, help="Whether this machine runs any."
    ),
    click.option("--kubeconfig", metavar="FILE", help="Run jobs with an image on this cluster."),
    click.option("--namespace", metavar="NAME", help="For Pods. Alone: the cluster that it is in."),
    click.option(
        "--tolerations", metavar="KEY[=VALUE][:EFFECT],...", help="Taints to put up with."
    ),
    click.option("--volumes", metavar="CLAIM:/PATH[:ro],...", help="To mount in every Pod."),
    click.option("--pod-template", metavar="FILE", help="A Pod's YAML, to merge into every Pod."),
    click.option(
        "--pod-timeout", type=DURATION, help="For a Pod that cannot start.  [default: 30s]"
    ),
    click.option(
        "--sync-queues/--no-sync-queues", default=None, help="Take the cluster's Volcano Queues."
    ),
    click.option(
        "--tls-cert", metavar="FILE", help="For HTTPS.  [default beyond loopback: its own]"
    ),
    click.option("--tls-key", metavar="FILE", help="The certificate's key."),
    click.option(
        "--plain-http/--no-plain-http", default=None, help="Serve no HTTPS, even beyond loopback."
    ),
    click.option(
        "--team-socket",
        metavar="PATH",
        help="For all accounts, or none.  [default for root: /run/dibs/dibs.sock]",
    ),
    click.option("--public-url", metavar="URL", help="Where workers and webhooks can reach it."),
    click.option("--cloud-timeout", type=DURATION, help="For a call to Replicate.  [default: 20s]"),
)

_source_option = click.option("--db", metavar="PATH", help="The file.  [default: the server's]")


@click.group()
@examples("dibs server start --simulate-gpus a100:4")
def server() -> None:
    """Run, start, stop or inspect the server.

    Any command starts a personal server when it needs one, so this is for choosing its options.
    Each option is also a DIBS_* variable, and a key in DIBS_HOME/config.toml.
    """


@server.command()
@_server_options
@click.option("--detach", is_flag=True, hidden=True)
@examples("dibs server run --port 8001 --config-dir ~/SimpleTuner/config")
def run(detach: bool, **flags: Any) -> None:
    """Run the server in the foreground."""
    if sys.platform != "linux":
        raise Invalid("a dibs server needs Linux; set DIBS_URL to use one on another machine")
    notice = None
    if ON_DEMAND_VARIABLE in os.environ:
        from dibs.server.starter import shed_starter

        notice = shed_starter()  # before the fork, which cuts it off from its ancestors
    if detach and os.fork():
        os._exit(0)
    from dibs.server.lean_imports import importing_leanly

    with importing_leanly():
        from dibs.server.logs import logging_a_fatal_error
        from dibs.server.run import run as run_server
    gc.set_threshold(10_000, 2, 200)  # a pass over a long backlog stops everything
    # A turn lets go of the GIL at each statement, and a busy thread would then keep it for 5 ms.
    sys.setswitchinterval(0.0002)
    with logging_a_fatal_error():
        try:
            run_server(find_home(), flags, notice, _report_to_starter if detach else None)
        except DibsError as error:
            if detach:
                _report_to_starter({"error": str(error)})
            raise


@server.command()
@_server_options
@format_option()
@examples("dibs server start --simulate-gpus a100:4,v100:4")
def start(as_json: bool, **flags: Any) -> None:
    """Start the server in the background."""
    home = find_home()
    if managing := find_unit(home):
        defer_to(managing, home, bool(_as_arguments(flags)))
    _start(home, as_json, flags)


def _start(home: Home, as_json: bool, flags: dict[str, Any]) -> None:
    # Anyone can read a process's arguments, so a URL with a password goes in its environment.
    url = flags["db"] if is_postgres(flags["db"] or "") else None
    arguments = _as_arguments(flags | {"db": None} if url else flags)
    started = start_server(home, arguments, os.environ | ({"DIBS_DB": url} if url else {}), say)
    info = _describe(Connection([personal_endpoint(home)], say, may_start=False))
    note = read_server_lock(home.server_lock)[1]
    running = note.get("flags", {})
    if url:
        running["db"] = note.get("variables", {}).get("DIBS_DB")
    if not started and any(v is not None and running.get(k) != v for k, v in flags.items()):
        raise DibsError(
            f"a server with other options is already running (pid {info['pid']}); "
            "`dibs server restart` takes the same options, and leaves jobs running"
        )
    state = "started" if started else "was already running"
    role = " as a standby" if info["standby"] else ""
    news = f"The server {state}{role} at {info['url']} (pid {info['pid']})."
    print_result({"running": True} | info, as_json, news)


@server.command()
@_server_options
@format_option()
@examples("dibs server restart --simulate-gpus a100:4")
def restart(as_json: bool, **flags: Any) -> None:
    """Stop the server if it runs, and start it with its options and any given here."""
    from dibs.server.options import load_options

    home = find_home()
    if managing := find_unit(home):
        defer_to(managing, home, bool(_as_arguments(flags)))
    else:
        take_over_options(home)
    load_options(home, flags)  # checked first, so that a mistake leaves the server running
    if managing:
        managing.control("stop")  # first too, in case systemd cannot be reached
    stop_server(home)
    _start(home, as_json, flags)


@server.command()
@format_option()
@examples("dibs server stop")
def stop(as_json: bool) -> None:
    """Stop the server. Running jobs go on, and waiting ones start when it is back."""
    home = find_home()
    unsaved, pid = unsaved_options(home), stop_server(home)
    if pid and unsaved:
        say(
            f"the next server will lack this one's {listing(unsaved, most=20)}, unless it is given "
            f"them again, or finds them in {home.config_file} or in its unit"
        )
    if pid is None and (managing := find_unit(home)):
        managing.control("stop")  # systemd may be about to start it again
    elif pid is None and (other := connect(may_start=False).endpoint).home is None:
        say(f"your commands use {other.url}, which only the account that runs it can stop")
    news = f"Stopped the server (pid {pid}). Running jobs go on."
    result = {"stopped": pid is not None, "pid": pid}
    print_result(result, as_json, news if pid else "No server of yours runs.")


@server.command()
@format_option()
@examples("dibs server status --format json")
def status(as_json: bool) -> None:
    """Say whether the server runs, and where. Exits 1 if it does not."""
    connection = connect(may_start=False)
    try:
        info = _describe(connection)
    except ServerAway:
        if as_json:
            print_json({"running": False, "pid": None, "url": None})
        if (home := connection.endpoint.home) and not read_server_lock(home.server_lock)[0]:
            raise DibsError(
                f"no server runs in {home.path}; `dibs server start` starts one"
            ) from None
        raise
    if as_json:
        print_json({"running": True} | info)
    else:
        role = "standby" if info.pop("standby") else "active"
        info.pop("certificate", None)
        print_fields([("role", role), *((k, v) for k, v in info.items() if v is not False)])


@server.command()
@examples("dibs server certificate > dibs.pem")
def certificate() -> None:
    """Print the server's certificate, for other programs to trust."""
    info = _describe(connect(may_start=False))
    if not info.get("certificate"):
        raise DibsError(f"the server at {info['url']} serves no HTTPS, so it has no certificate")
    for row in info["certificate"].splitlines():
        line(row)


@server.command()
@_server_options
@examples("dibs server unit > ~/.config/systemd/user/dibs.service")
def unit(**flags: Any) -> None:
    """Print a systemd unit for the server, and how to enable it."""
    from dibs.server.options import load_options

    home = find_home()
    take_over_options(home)
    variables = {"DIBS_HOME": home.path} | load_options(home, flags).as_variables
    print(systemd_unit("server", [], variables), end="")


@server.command()
@click.argument("file", type=click.Path())
@_source_option
@click.option("-f", "--force", is_flag=True, help="Replace FILE if it exists.")
@format_option()
@examples("dibs server backup ~/dibs-backup.db")
def backup(file: str, db: str | None, force: bool, as_json: bool) -> None:
    """Copy the SQLite database to FILE, consistently, even while the server runs."""
    from dibs.server.storage.db_copy import back_up

    made = back_up(_database_of(find_home(), db), file, force)
    news = f"Copied {made['database']} to {made['file']}. It holds the jobs' environments."
    print_result(made, as_json, news)


@server.command("copy-db")
@click.argument("url")
@_source_option
@format_option()
@examples("dibs server copy-db postgresql://dibs@db.lab.example/dibs")
def copy_db(url: str, db: str | None, as_json: bool) -> None:
    """Move a stopped server's SQLite database to an empty PostgreSQL one. Jobs run on."""
    from dibs.server.storage.db_copy import move_to_postgres

    home = find_home()
    source = _database_of(home, db)
    # The server's options may name the new database already.
    moved = move_to_postgres(home, home.database if is_postgres(source) else source, url)
    if as_json:
        print_json(moved)
    else:
        jobs = plural(moved["rows"]["jobs"], "job")
        line(f"Copied {moved['source']}, with {jobs}, to {moved['target']}.")
        line("This home uses it from now on; run `dibs server start`.")
    if (managing := find_unit(home)) and "DIBS_DB" in managing.variables:
        say(f"first take DIBS_DB out of {managing.path}, which beats config.toml")


def _database_of(home: Home, chosen: str | None) -> str:
    from dibs.server.options import load_database

    take_over_options(home)
    return load_database(home, chosen)


def _describe(connection: Connection) -> dict[str, Any]:
    try:
        return {"standby": False, **connection.get("/api/v1/server")}
    except Standby:  # a standby tells nothing more, so the rest is read from its lock
        home = connection.endpoint.home
        note = read_server_lock(home.server_lock)[1] if home else {}
        url = note.get("url", connection.endpoint.url)
        noted = {name: note.get(name) for name in ("pid", "fingerprint", "certificate")}
        return {"standby": True, "url": url, **noted}


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    stated = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    return [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in stated.items()
    ]


def _report_to_starter(report: dict[str, Any]) -> None:
    """Sends one report to the process that started the server, and closes the pipe to it."""
    with suppress(OSError):  # the starter may have left
        os.write(1, json.dumps(report).encode() + b"\n")
    os.dup2(2, 1)
