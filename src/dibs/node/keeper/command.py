"""Starts a job's command, or says why it cannot start."""

import errno
import os
import subprocess
from contextlib import nullcontext

from dibs.node.keeper import process_setup
from dibs.node.keeper.account import JobAccount
from dibs.node.keeper.record import Order


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # as a shell would report it


def spawn(
    order: Order, env: dict[str, str], account: JobAccount | None, output: int
) -> subprocess.Popen[bytes]:
    """`output` is its standard output and error."""
    command, cwd = order["command"], order["cwd"]
    with account.assumed() if account else nullcontext():
        if order.get("shell"):
            command = [_shell(env), *command[1:]]
        try:
            return subprocess.Popen(
                command,
                executable=None if account else _on_path(command[0], env),
                cwd=cwd,
                env=env,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=order["options"]["umask"],
                user=account.uid if account else None,
                group=account.gid if account else None,
                preexec_fn=process_setup.shaping(order.get("rlimits", {}), order.get("nice", 0)),
            )
        except OSError as error:
            raise _explain(error, command[0], cwd) from None
        except subprocess.SubprocessError:
            raise CannotStart("its submitter's resource limits cannot be set here") from None


def _shell(env: dict[str, str]) -> str:
    if _on_path("bash", env):
        return "bash"
    return "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"


def _on_path(program: str, env: dict[str, str]) -> str | None:
    """Popen's own search is several times slower. None leaves an odd case to it."""
    for folder in env.get("PATH", "").split(":") if "/" not in program else ():
        if not folder.startswith("/"):
            return None
        if os.access(path := f"{folder}/{program}", os.X_OK):
            return path if os.path.isfile(path) else None
    return None


def _explain(error: OSError, program: str, cwd: str) -> CannotStart:
    if error.filename == cwd and not (
        os.path.isdir(cwd) and os.access(cwd, os.X_OK, effective_ids=True)
    ):
        return CannotStart(f"cannot enter the working directory {cwd}: {error.strerror}")
    if error.errno == errno.ENOEXEC:
        return CannotStart(f"cannot run {program}: it is not a program, and has no #! line")
    if error.errno != errno.ENOENT:
        return CannotStart(f"cannot run {program}: {error.strerror}")
    beside = os.path.join(cwd, program)
    if "/" in program and os.path.exists(beside):
        cause = "the interpreter on its #! line is missing, or it has Windows line endings"
        return CannotStart(f"cannot run {program}: {cause}")
    hints = (
        (os.path.isfile(beside), f" (for the file here, write ./{program})"),
        (" " in program, " (for a line of shell, use --shell)"),
        ("=" in program, " (for a variable, use --env)"),
    )
    hint = next((text for applies, text in hints if applies), "")
    return CannotStart(f"command not found: {program.partition('=')[0]}{hint}", 127)
