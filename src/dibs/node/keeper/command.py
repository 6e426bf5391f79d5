"""Starts a job's command, as another Unix account if need be, or says why it cannot start."""

import errno
import fcntl
import os
import pwd
import shutil
import subprocess
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from dibs.node.keeper import process_setup
from dibs.node.keeper.record import Order, RunnerOrders

_PLAIN_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
CANNOT_ENTER = "cannot enter the working directory"
_PATH_STAYED = (
    " (this machine does not share your disk, so your PATH and venv stayed behind; give its own "
    "program by its path, or --env PATH=...)"
)


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # as a shell would report it


class JobAccount:
    """The Unix account that a keeper running as root starts a job as."""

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
        self.plain_env = _PLAIN_ENV | {"HOME": entry.pw_dir, "USER": name}

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """Acts with only the account's rights, for the length of the block.

        The real id stays root's, so that the account cannot signal the keeper. Popen's own `user`
        is not enough, since it enters the directory before it drops rights.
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

    def become(self) -> None:
        """Takes on the account for good, with no way back."""
        os.setgroups(self._groups)
        os.setgid(self.gid)
        os.setuid(self.uid)

    def write_files(self, files: dict[str, str]) -> None:
        """Writes files into a new folder that only the account can read.

        That folder is inside one for the attempt, whose parent lies where anyone can write, and so
        must belong to root.
        """
        (folder,) = {os.path.dirname(path) for path in files}
        attempt_folder = os.path.dirname(folder)
        parent = os.path.dirname(attempt_folder)
        with suppress(FileExistsError):
            os.mkdir(parent)
        parent_fd = os.open(parent, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(parent_fd).st_uid != 0:
                raise PermissionError(f"{parent} belongs to another account")
            os.fchmod(parent_fd, 0o711)
        finally:
            os.close(parent_fd)
        shutil.rmtree(attempt_folder, ignore_errors=True)  # left by a launch that never began
        os.mkdir(attempt_folder)
        os.chmod(attempt_folder, 0o711)
        os.mkdir(folder, 0o700)
        for path, text in files.items():
            with open(path, "xb") as file:
                file.write(text.encode())
                os.fchown(file.fileno(), self.uid, self.gid)
        os.chown(folder, self.uid, self.gid)


def spawn(
    order: Order,
    env: dict[str, str],
    account: JobAccount | None,
    output: int,
    errors: int,
    stdin: int | None,
    runner: RunnerOrders | None = None,
    log: int | None = None,
) -> subprocess.Popen[bytes]:
    """Starts the command in a new session, whose terminal is `stdin` if that is one.

    A `runner` is started in its place, and inherits `log`.
    """
    command, cwd = order["command"], order["cwd"]
    prepare = process_setup.limit_setter(order.get("rlimits", {}), order.get("nice", 0))
    if stdin is not None and os.isatty(stdin):
        prepare = _taking_terminal(prepare)
    with account.assumed() if account else nullcontext():
        if order.get("shell"):
            command = [_shell(env), *command[1:]]
        if runner:
            _check_installation(runner)
            command = [*runner["command"], *command]
            env = env | {runner["log_variable"]: str(log or 1)}
        try:
            return subprocess.Popen(
                command,
                executable=None if account else _find_on_path(command[0], env),
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=output,
                stderr=errors,
                pass_fds=[log] if log else (),
                start_new_session=True,
                umask=order["options"]["umask"],
                user=account.uid if account else None,
                group=account.gid if account else None,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise _start_error(error, command[0], cwd, order.get("path_stayed", False)) from None
        except subprocess.SubprocessError:
            raise CannotStart("its submitter's resource limits cannot be set here") from None


def _check_installation(runner: RunnerOrders) -> None:
    for path in (runner["command"][0], runner["installation"]):
        if not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
            raise CannotStart(
                f"its account needs this machine's dibs, and cannot reach {path}; install dibs "
                "where all can read it, as in /opt"
            )


def _taking_terminal(set_limits: Callable[[], None] | None) -> Callable[[], None]:
    """Returns a function for between fork and exec, which makes standard input the terminal."""

    def prepare() -> None:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if set_limits:
            set_limits()

    return prepare


def _shell(env: dict[str, str]) -> str:
    if _find_on_path("bash", env):
        return "bash"
    return "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"


def _find_on_path(program: str, env: dict[str, str]) -> str | None:
    """Finds a program several times faster than Popen. None leaves an odd case to Popen."""
    if "/" in program:
        return None
    for folder in env.get("PATH", "").split(":"):
        if not folder.startswith("/"):
            return None
        if os.access(path := f"{folder}/{program}", os.X_OK):
            return path if os.path.isfile(path) else None
    return None


def _start_error(error: OSError, program: str, cwd: str, path_stayed: bool) -> CannotStart:
    if error.filename == cwd and not (
        os.path.isdir(cwd) and os.access(cwd, os.X_OK, effective_ids=True)
    ):
        return CannotStart(f"{CANNOT_ENTER} {cwd}: {error.strerror}")
    if error.errno == errno.ENOEXEC:
        return CannotStart(f"cannot run {program}: it is not a program, and has no #! line")
    if error.errno != errno.ENOENT:
        return CannotStart(f"cannot run {program}: {error.strerror}")
    in_cwd = os.path.join(cwd, program)
    if "/" in program and os.path.exists(in_cwd):
        cause = "the interpreter on its #! line is missing, or it has Windows line endings"
        return CannotStart(f"cannot run {program}: {cause}")
    hints = (
        (os.path.isfile(in_cwd), f" (for the file here, write ./{program})"),
        (" " in program, " (for a line of shell, use --shell)"),
        ("=" in program, " (for a variable, use --env)"),
        (path_stayed, _PATH_STAYED),
    )
    hint = next((text for applies, text in hints if applies), "")
    return CannotStart(f"command not found: {program.partition('=')[0]}{hint}", 127)
