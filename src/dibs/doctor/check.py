"""What the checks are given, a `Setup`, and what they give back, `Finding`s."""

from contextlib import suppress
from typing import Literal, NamedTuple

from dibs.client.systemd import find_unit
from dibs.home import VISIBILITY_VARIABLES, Home, read_server_lock
from dibs.model.db_url import is_postgres
from dibs.model.errors import Invalid
from dibs.node.gpus.source import GpuSource
from dibs.node.gpus.survey import sources_for
from dibs.server.options import is_option, load_options

_PREFIX = "DIBS_"


class Finding(NamedTuple):
    status: Literal["ok", "warn", "fail"]
    message: str
    remedy: str | None = None


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warn(message: str, remedy: str) -> Finding:
    """Returns a warning: dibs works, but not as well or as safely as it should."""
    return Finding("warn", message, remedy)


def fail(message: str, remedy: str) -> Finding:
    return Finding("fail", message, remedy)


def fail_as(error: Exception) -> Finding:
    """Returns a failure made of an error whose message ends in its remedy."""
    message, _, remedy = str(error).rpartition("; ")
    return fail(message, remedy)


class Setup(NamedTuple):
    """How this account's server is set up, whether or not it runs."""

    home: Home
    database: str | None  # a file; None on PostgreSQL
    log_dir: str
    tls_key: str | None = None
    gpu_sources: list[GpuSource] | None = None  # None for the real ones
    visibility: tuple[tuple[str, str], ...] = ()  # the variables that narrow its GPUs


def read_setup(home: Home) -> tuple[Setup, Finding]:
    """Reads the options of the systemd unit, or else of the server that runs or was killed."""
    variables: dict[str, str] = {}
    with suppress(Invalid):  # the check of permissions says why
        variables = read_server_lock(home.server_lock)[1].get("variables", {})
    if unit := find_unit(home):
        variables = {name: value for name, value in unit.variables.items() if is_option(name)}
    own = (name for name in variables if name.startswith(_PREFIX))
    chosen = {name.removeprefix(_PREFIX).lower(): variables[name] for name in own}
    try:
        options = load_options(home, chosen)
        sources = sources_for(options.simulate_gpus)
    except Invalid as error:
        remedy = f"correct it in {home.config_file}, or in the DIBS_* variable that sets it"
        return Setup(home, home.database, home.logs), fail(str(error), remedy)
    setup = Setup(
        home,
        None if is_postgres(options.database) else options.database,
        options.log_dir,
        options.tls[1] if options.tls else None,
        sources,
        tuple((name, variables[name]) for name in VISIBILITY_VARIABLES if name in variables),
    )
    return setup, ok("the server's options are sound")
