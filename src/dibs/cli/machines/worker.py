"""`dibs worker`, which runs the agent or prints its systemd unit."""

import os
import sys
from typing import Any

import click

from dibs.cli.common import examples, log_format_option
from dibs.cli.machines.systemd_unit import systemd_unit
from dibs.cli.output import say
from dibs.cli.people.login import trust_options
from dibs.home import find_home
from dibs.model.errors import Invalid

_TOKEN_VARIABLE = "DIBS_WORKER_TOKEN"


@click.command()
@click.option(
    "--orchestrator-url",
    metavar="URL,...",
    envvar="DIBS_ORCHESTRATOR_URL",
    required=True,
    help="The server, and any standbys.",
)
@click.option("--worker-token", envvar=_TOKEN_VARIABLE, help="From `dibs node add`.")
@click.option("--token-file", metavar="FILE", help="A file that holds the token.")
@click.option("--name", help="Another name than the one that it was added under.")
@click.option("--persistent", is_flag=True, help="Stay after the first job.")
@click.option("--shared-fs", is_flag=True, help="It sees the submitters' files, at the same paths.")
@click.option(
    "--trust",
    metavar="USER,...",
    multiple=True,
    help="Unless it is root: other users whose jobs may run as your account, or all.",
)
@click.option("--label", metavar="KEY=VALUE", multiple=True, help="For jobs to choose it by.")
@click.option(
    "--pass-env",
    metavar="NAME,...",
    multiple=True,
    help="Submitters' variables that every job gets here.",
)
@click.option(
    "--workdir",
    metavar="DIR",
    help="For jobs that chose no directory, if it lacks the server's.  [default: here]",
)
@click.option(
    "--address",
    metavar="HOST",
    help="At which other nodes reach it.  [default: its own, towards the server]",
)
@trust_options
@click.option("--ca-cert", metavar="FILE", envvar="DIBS_CA_CERT", help="A certificate to trust.")
@click.option(
    "--simulate-gpus",
    metavar="MODEL:N,...",
    envvar="DIBS_SIMULATE_GPUS",
    help="Pretend to have these GPUs and no others.",
)
@click.option(
    "--resources",
    metavar="NAME=QTY,...",
    envvar="DIBS_RESOURCES",
    help="Offer these too, or other cpu or memory.",
)
@click.option(
    "--ignore-gpu-processes",
    metavar="NAME,...",
    envvar="DIBS_IGNORE_GPU_PROCESSES",
    help="Programs that do not make a GPU busy.",
)
@log_format_option("DIBS_LOG_FORMAT")
@click.option("--unit", is_flag=True, help="Only store the token, and print a systemd unit.")
@examples(
    "dibs worker --orchestrator-url https://lab:8000 --fingerprint sha256:... --token-file FILE"
)
def worker(unit: bool, **flags: Any) -> None:
    """Join this machine to a server. Stopping it leaves its jobs running."""
    if sys.platform != "linux":
        raise Invalid("a dibs worker needs Linux")
    if bool(flags["worker_token"]) == bool(flags["token_file"]):
        raise click.UsageError("give either --worker-token or --token-file")
    if not unit and (token := flags["worker_token"]) and token != os.environ.get(_TOKEN_VARIABLE):
        _start_over_without(token)
    from dibs.worker.options import read_options

    options = read_options(flags)
    if not unit:
        from dibs.worker.run import run

        return run(options)
    if not options.persistent:
        say("without --persistent, this unit runs one job, and its worker is then removed")
    options.home.create()
    folder = os.path.join(find_home().lasting, "workers", os.path.basename(options.home.path))
    os.makedirs(folder, 0o700, exist_ok=True)
    token_file = os.path.join(folder, "token")
    with open(os.open(token_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(options.token)
    lasting = {"worker_token": None, "token_file": token_file, "workdir": options.workdir}
    lasting["ca_cert"] = options.servers[0].ca_cert
    home = os.path.dirname(os.path.dirname(options.home.path))
    arguments = _as_arguments(flags | lasting)
    return print(systemd_unit("worker", arguments, {"DIBS_HOME": home}), end="")


def _start_over_without(token: str) -> None:
    """Execs again with the token in the environment, since anyone can read the arguments."""
    secret = ("--worker-token", token, f"--worker-token={token}")
    words = [word for word in sys.orig_argv if word not in secret]
    os.execve(sys.executable, words, os.environ | {_TOKEN_VARIABLE: token})


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    stated = ((f"--{key.replace('_', '-')}", value) for key, value in flags.items() if value)
    return [
        flag if each is True else f"{flag}={each}"
        for flag, value in stated
        for each in (value if isinstance(value, tuple) else [value])
    ]
