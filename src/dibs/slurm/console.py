"""What Slurm's commands share: their messages, and their connection to the server."""

import json
import os
import sys
from contextlib import suppress

from dibs import __version__
from dibs.client.connection import Connection
from dibs.client.endpoint import Endpoint, find_endpoints, parse_urls
from dibs.model.runners import ACCESS_FILE, FOLDER_VARIABLE, ServerAddress
from dibs.model.text import printable

# Tools choose their options by `--version`, so that names the release which dibs follows.
SLURM_RELEASE = "22.05.8"
VERSION_LINE = f"slurm {SLURM_RELEASE}"
ABOUT = f"This is dibs {__version__}, which takes the options of Slurm {SLURM_RELEASE}."

_command = "dibs"


def speak_as(command: str) -> None:
    """Sets the name that begins each message."""
    global _command
    _command = command


def say(*messages: str) -> None:
    """Prints remarks on standard error, as in `sbatch: MESSAGE`."""
    with suppress(OSError):  # a remark is not worth a failed command
        for message in messages:
            print(f"{_command}: {printable(message)}", file=sys.stderr, flush=True)


def error(message: str) -> None:
    """Prints an error on standard error, as in `sbatch: error: MESSAGE`."""
    say(f"error: {message}")


def connect(may_start: bool = True) -> Connection:
    """Returns a command's connection. One that may not start a server waits for none either."""
    return Connection(_endpoints_of_job() or find_endpoints(), say, may_start, patient=may_start)


def _endpoints_of_job() -> list[Endpoint]:
    """Returns the server of the job that this runs in, with its token, unless it has a user's."""
    if "DIBS_TOKEN" in os.environ or not (folder := os.environ.get(FOLDER_VARIABLE)):
        return []
    server: ServerAddress
    try:
        with open(os.path.join(folder, ACCESS_FILE), "rb") as file:
            token, server = json.load(file)
    except FileNotFoundError:  # the job has ended, and this has outlived it
        return []
    return [
        endpoint._replace(
            token=token,
            fingerprints=tuple(server["fingerprints"]),
            ca_cert=server["ca_cert"],
            plain_http=server["plain_http"],
        )
        for endpoint in parse_urls(server["url"], "the job's server")
    ]
