"""Starts a job's command, or says why it cannot start."""

import errno
import os
import pwd
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from dibs.node.keeper import process_setup
from dibs.node.keeper.record import Order

_PLAIN = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # as a shell would report it


class JobAccount:
    def __init__(self, name: str) -> None:
        if not name:
            raise CannotStart(
                "this worker runs as root, and the job's submitter has no Unix account"
            )
        try:
            entry = pwd.getpwnam(name)
        except KeyError:
            raise CannotStart(f"this machine has no Unix account {name}") from None
        if entry.pw_uid == 0:
            raise CannotStart(
                f"the Unix account {name} is root, and only root's own jobs run as root"
            )
        self.uid, self.gid = entry.pw_uid, entry.pw_gid
        self._groups = os.getgrouplist(name, self.gid)
        self.plain_env = _PLAIN | {"HOME": entry.pw_dir, "USER": name}

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """With its rights only. The real id stays root's, so that it cannot signal the keeper.

        Popen's own `user` is not enough, since it enters the directory before it drops rights.
        """
        gid, groups = os.getegid(), os.getgroups()
        try:
            os.setgroups(self._groups)
            os.setegid(self.gid)
            os.seteuid(self.uid)
            yield
        finally:
            os.seteuid(0)
            os.setegid(gid)
            os.setgroups(groups)

    def hand_over(self, files: dict[str, str]) -> None:
        """Writes files into a new folder that is the account's alone, inside one for the attempt.

        The parent of both is in a place that all can write to, so that must be root's.
        """
        (folder,) = {os.path.dirname(path) for path in files}
        of_attempt = os.path.dirname(folder)
        parent = os.path.dirname(of_attempt)
        with suppress(FileExistsError):
            os.mkdir(parent)
        above = os.open(parent, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(above).st_uid != 0:
                raise PermissionError(f"{parent} belongs to another account")
            os.fchmod(above, 0o711)
        finally:
            os.close(above)
        shutil.rmtree(of_attempt, ignore_errors=True)  # of a launch that never began
        os.mkdir(of_attempt)
        os.chmod(of_attempt, 0o711)
        os.mkdir(folder, 0o700)
        for path, text in files.items():
            with open(path, "xb") as file:
                file.write(text.encode())
                os.fchown(file.fileno(), self.uid, self.gid)
        os.chown(folder, self.uid, self.gid)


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
    if "/" in program:
        return None
    for folder in env.get("PATH", "").split(":"):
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
