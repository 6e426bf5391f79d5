"""Checks that a server has room for its files, may write them, and has them to itself."""

import os
import stat
from collections.abc import Iterator
from shlex import quote

from dibs.accounts import name_of
from dibs.client.login import login_file
from dibs.doctor.check import Finding, Setup, fail, fail_as, ok, warn
from dibs.home import account_name, refuse_network_path
from dibs.model.errors import Invalid
from dibs.model.units import format_size

_FULL_BYTES, _LOW_BYTES = 16 * 2**20, 2**30
_FEWEST_FILES = 100
_MAKE_ROOM = "make room; `dibs purge --older-than 30d` erases old jobs with their logs"


def check_disk(setup: Setup) -> Iterator[Finding]:
    home = setup.home
    try:
        refuse_network_path(home.path, "DIBS_HOME")
    except Invalid as error:
        yield fail_as(error)
    if home.notice:
        yield ok(home.notice)
    disks: dict[int, str] = {}
    for folder in map(_nearest_existing, _folders(setup)):
        disks.setdefault(os.stat(folder).st_dev, folder)
    yield from map(_room_in, disks.values())


def check_permissions(setup: Setup) -> Iterator[Finding]:
    home = setup.home
    own = [home.path, home.logs, home.snapshots, home.records, home.server_lock, home.start_lock]
    database = [setup.database + end for end in ("", "-wal", "-shm") if setup.database]
    secret = [*database[:1], home.cloud_file, login_file(), setup.tls_key]
    findings = [
        *filter(None, map(_unless_own, filter(os.path.exists, [*own, home.server_log, *database]))),
        *filter(None, map(_unless_writable, _folders(setup))),
        *_too_open(setup),
        *filter(None, (_unless_private(path) for path in secret if path and os.path.exists(path))),
    ]
    state = "is this account's alone" if os.path.exists(home.path) else "can be made"
    yield from findings or [ok(f"{home.path} {state}")]


def _folders(setup: Setup) -> list[str]:
    folders = [setup.home.path, setup.home.lasting]
    if setup.database:
        folders.append(os.path.dirname(setup.database))
    # A home that is missing or closed says all that there is to say about its logs.
    if setup.log_dir != setup.home.logs or os.path.exists(setup.log_dir):
        folders.append(setup.log_dir)
    return list(dict.fromkeys(folders))


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _room_in(folder: str) -> Finding:
    disk = os.statvfs(folder)
    free = disk.f_bavail * disk.f_frsize
    room = f"{format_size(free)} free in {folder}"
    if disk.f_files and disk.f_favail < _FEWEST_FILES:  # not every file system counts them
        return fail(f"{room}, but it can take only {disk.f_favail} more files", _MAKE_ROOM)
    if free < _FULL_BYTES:
        return fail(f"the disk is full, or as good as: {room}", _MAKE_ROOM)
    return warn(f"only {room}", _MAKE_ROOM) if free < _LOW_BYTES else ok(room)


def _unless_own(path: str) -> Finding | None:
    if (owner := os.stat(path).st_uid) == os.geteuid():
        return None
    return fail(
        f"{path} belongs to {name_of(owner) or owner}",
        f"run dibs as that account, or `sudo chown -R {account_name()} {quote(path)}`",
    )


def _unless_writable(folder: str) -> Finding | None:
    there, elsewhere = _nearest_existing(folder), "choose another DIBS_HOME, --db or --log-dir"
    if not os.path.isdir(there):
        return fail(f"{there} is not a folder", f"move it away, or {elsewhere}")
    if os.statvfs(there).f_flag & os.ST_RDONLY:
        return fail(f"{there} is on a read-only file system", f"remount it, or {elsewhere}")
    if not os.access(there, os.W_OK | os.X_OK):
        mine = os.stat(there).st_uid == os.geteuid()
        remedy = f"run `chmod u+rwx {quote(there)}`" if mine else elsewhere
        return fail(f"this account cannot write to {there}", remedy)
    return None


def _too_open(setup: Setup) -> Iterator[Finding]:
    home, logs = setup.home.path, setup.log_dir
    if (mode := _mode_of_folder(home)) & stat.S_ISVTX:
        yield fail(f"{home} is shared", "set DIBS_HOME to a folder inside it")
    elif mode & 0o077:
        yield warn(f"other accounts can get into {home}", f"run `chmod 700 {quote(home)}`")
    if _mode_of_folder(logs) & 0o022:
        remedy = f"run `chmod go-w {quote(logs)}`, or point --log-dir at a folder inside it"
        yield fail(f"other accounts can write to {logs}", remedy)


def _mode_of_folder(path: str) -> int:
    return os.stat(path).st_mode if os.path.isdir(path) else 0


def _unless_private(path: str) -> Finding | None:
    if not os.stat(path).st_mode & 0o007:  # a group may be meant, as for a TLS key
        return None
    return warn(f"{path} holds secrets, and is open to all", f"run `chmod 600 {quote(path)}`")
