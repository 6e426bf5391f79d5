"""The entry point of Slurm's commands. Only the module of the command that is used is imported."""

import os
import sys
from importlib import import_module
from typing import NoReturn

from dibs.model.errors import DibsError
from dibs.model.text import quote
from dibs.slurm import COMMANDS, console
from dibs.slurm.parser import BadOption, BadValue

# These exit with 255 for an option that they cannot read, and the others with 1.
_ALLOCATING = ("sbatch", "srun", "salloc")


def main(name: str, arguments: list[str]) -> NoReturn:
    # Python gives None for a stream that the caller closed.
    sys.stdout, sys.stderr = (s or open(os.devnull, "w") for s in (sys.stdout, sys.stderr))  # noqa: SIM115
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        status = _run(name, arguments)
        sys.stdout.flush()
    except OSError as error:
        # Python would otherwise fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0 if isinstance(error, BrokenPipeError) else 1
        if status:
            console.error(str(error))
    sys.exit(status)


def _run(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        console.error(f"{quote(name)} is none of {', '.join(COMMANDS)}")
        return 2
    console.speak_as(name)
    usage_status = 255 if name in _ALLOCATING else 1
    try:
        status: int = import_module(f"dibs.slurm.{COMMANDS[name]}").main(arguments)
    except BadOption as error:
        console.say(str(error))
        print(f'Try "{name} --help" for more information', file=sys.stderr)
        return usage_status
    except DibsError as error:
        console.error(str(error))
        return usage_status if isinstance(error, BadValue) else 1
    except KeyboardInterrupt:
        return 130
    return status
