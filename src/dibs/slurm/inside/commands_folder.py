"""Puts Slurm's commands where a job finds them, whether or not anyone has installed them."""

import os
import sys
import zlib
from collections.abc import Mapping, Sequence

from dibs.slurm import COMMANDS

_LONGEST_FIRST_LINE = 127  # that every Linux reads


def make_commands(folder: str, env: Mapping[str, str]) -> str:
    """Writes the commands, as this installation's, and returns the folder that has them."""
    program, commands = _program(), os.path.join(folder, "bin")
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        cache = env.get("XDG_CACHE_HOME") or os.path.join(env["HOME"], ".cache")
        commands = os.path.join(cache, "dibs", f"slurm-{zlib.crc32(program):08x}")
        os.symlink(commands, os.path.join(folder, "bin"))
    os.makedirs(commands, 0o700, exist_ok=True)
    draft = os.path.join(commands, os.urandom(8).hex())
    for name in COMMANDS:  # each is moved into place, since other jobs may share the folder
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(program)
        os.replace(draft, os.path.join(commands, name))
    return commands


def for_login_shell(
    command: Sequence[str], folder: str, commands: str, env: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that keep the commands on the PATH of `#!/bin/bash -l`.

    /etc/profile may set the PATH anew, and bash reads the file in BASH_ENV after that.
    """
    flags = [word for word in " ".join(command[1:2]).split() if word.startswith("-")]
    if not any(word == "--login" or (word[1:2] != "-" and "l" in word) for word in flags):
        return {}
    from shlex import quote

    former = env.get("BASH_ENV")
    restore = f'BASH_ENV={quote(former)}; . "$BASH_ENV"' if former else "unset BASH_ENV"
    with open(path := os.path.join(folder, "bash_env"), "wb") as file:
        file.write(os.fsencode(f'PATH={quote(commands)}:"$PATH"\n{restore}\n'))
    return {"BASH_ENV": path}


def _program() -> bytes:
    """Returns a script that runs the command whose name it has."""
    first = f"#!{sys.executable} -IS"
    if len(os.fsencode(first)) > _LONGEST_FIRST_LINE or len(first.split()) > 2:
        from shlex import quote

        # To sh the second line is a command, and to Python a string.
        first = f"#!/bin/sh\n'''exec' {quote(sys.executable)} -IS \"$0\" \"$@\"\n'''"
    return os.fsencode(
        f"{first}\nimport sys\nsys.path[:] = {sys.path!a}\nfrom dibs.slurm.main import main\n"
        "main(sys.argv[0].rpartition('/')[2], sys.argv[1:])\n"
    )
