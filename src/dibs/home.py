"""Where a server keeps its state. Shared by the server and the clients that look for it."""

import errno
import fcntl
import json
import os
import pwd
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dibs.model.errors import Invalid

MOUNT_TABLE = "/proc/self/mounts"
LOCAL_FALLBACK_ROOT = "/var/tmp"
SHARED_SNAPSHOTS_ROOT = "/var/lib"
TEAM_SOCKET = "/run/dibs/dibs.sock"

# Set for a server that a command starts because it needs one. It holds, as JSON, the plain
# variables for jobs of the killed server that this one replaces, if there is one.
ON_DEMAND_VARIABLE = "DIBS_STARTED_ON_DEMAND"
# Set by a systemd unit that undoes, when it stops, what a memory limit does to its cgroup.
UNIT_VARIABLE = "DIBS_UNIT_RESETS_CGROUP"

# The files in a home that must outlast a clearing, and that no job writes.
KEPT_FILES = ("config.toml", "cloud.env", "config", "home.id")
# In a home that may be cleared, the link to its lasting folder.
LASTING_LINK = "lasting"

# These narrow the GPUs that a server manages.
VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

# SQLite's locks and shared memory cannot be trusted on these.
_NETWORK_FILESYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs", "wekafs", "panfs"}
    | {"fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs", "fuse.mfs"}
)
_LONGEST_SOCKET_PATH = 100


class Home:
    def __init__(self, path: str, notice: str | None = None, lasting: str | None = None) -> None:
        """`lasting` is where all that must last is kept, if the system may clear `path`."""
        self.path = path = os.path.abspath(os.path.expanduser(path))
        self.notice = notice  # why the home is not where the user would look
        self.lasting = lasting = lasting or path
        self.may_be_cleared = lasting != path
        self.database = os.path.join(path, "dibs.db")
        self.config_file = self._kept("config.toml")
        self.cloud_file = self._kept("cloud.env")
        self.configs = self._kept("config")
        self.logs = os.path.join(lasting, "logs")
        self.snapshots = os.path.join(lasting, "snapshots")
        self.locations_file = os.path.join(lasting, "locations.json")
        self.progress = os.path.join(path, "progress")
        self.records = os.path.join(path, "run")
        self.socket = os.path.join(path, "dibs.sock")
        self.server_log = os.path.join(path, "server.log")
        self.server_lock = os.path.join(path, "server.lock")
        self.start_lock = os.path.join(path, "start.lock")
        self.id_file = self._kept("home.id")

    def records_of(self, installation: str) -> str:
        """Returns the folder of one database's keeper records. A home can serve several."""
        return os.path.join(self.records, installation)

    def results_of(self, installation: str) -> str | None:
        """Returns where keepers copy their results, if their records may be cleared away."""
        return os.path.join(self.lasting, "results", installation) if self.may_be_cleared else None

    def mirror_of(self, database: str) -> str | None:
        """Returns where a database has its lasting copy, if the database may be cleared away."""
        folder, name = os.path.split(database)
        if self.may_be_cleared and folder == os.path.realpath(self.path):
            return os.path.join(self.lasting, f"{name}.mirror")
        return None

    def create(self) -> None:
        refuse_network_path(self.path, "DIBS_HOME")
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            found = os.stat(self.path)
            if found.st_uid != os.geteuid():
                raise Invalid(f"{self.path} belongs to another account; choose another DIBS_HOME")
            if found.st_mode & stat.S_ISVTX:
                raise Invalid(f"{self.path} is shared; set DIBS_HOME to a folder inside it")
            if stat.S_IMODE(found.st_mode) != 0o700:
                os.chmod(self.path, 0o700)
            for folder in (self.lasting, self.logs, self.snapshots, self.records):
                os.makedirs(folder, 0o700, exist_ok=True)
                os.chmod(folder, 0o700)
        except OSError as error:
            raise Invalid(
                f"cannot keep state in {error.filename or self.path}: {error.strerror}; "
                "choose another DIBS_HOME"
            ) from None

    def _kept(self, name: str) -> str:
        """Returns the path of one of `KEPT_FILES`, which is in `path` until a server moves it."""
        near = os.path.join(self.path, name)
        if self.may_be_cleared and os.path.exists(near) and not os.path.islink(near):
            return near
        return os.path.join(self.lasting, name)


def create_log_folder(path: str) -> None:
    """Makes the log folder. Refuses one that others can write to, and so could plant links in."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        if os.stat(path).st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise Invalid(f"others can write to {path}; point --log-dir at a folder inside it")
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise Invalid(f"cannot keep logs in {path}: {error.strerror}") from None


def replace_file(path: str, content: bytes) -> None:
    """Writes a private file, which appears whole and survives a power cut."""
    partial = f"{path}.partial"
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)
    sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shared_snapshots_of(installation: str) -> str:
    """Returns a root server's folder for the snapshots of jobs that run as other accounts.

    It is outside the home, which those jobs cannot enter.
    """
    return os.path.join(SHARED_SNAPSHOTS_ROOT, f"dibs-snapshots-{installation}")


def former_shared_snapshots_of(installation: str) -> str:
    """Returns where the first release kept the snapshots of jobs that run as other accounts."""
    return os.path.join(LOCAL_FALLBACK_ROOT, f"dibs-snapshots-{installation}")


def account_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in a container that is run with a bare user id
        return str(os.geteuid())


def find_home() -> Home:
    chosen = os.environ.get("DIBS_HOME")
    local = os.path.join(LOCAL_FALLBACK_ROOT, f"dibs-{os.geteuid()}")
    if chosen and os.path.normpath(chosen) != local:  # which a systemd unit names
        return Home(chosen)
    data = os.environ.get("XDG_DATA_HOME", "")
    default = Home(os.path.join(data if os.path.isabs(data) else "~/.local/share", "dibs"))
    filesystem = _network_filesystem(default.path)
    if filesystem is None:
        return Home(chosen) if chosen else default
    # Anyone can make this name first, and would then be sent the environment of every job.
    if os.path.lexists(local) and os.lstat(local).st_uid != os.geteuid():
        raise Invalid(f"{local} belongs to another account; set DIBS_HOME to a local folder")
    # Machines that share the default home each have a queue. The link outlasts a change of name.
    lasting = os.path.join(default.path, "hosts", os.uname().nodename)
    with suppress(OSError):
        lasting = os.readlink(os.path.join(local, LASTING_LINK))
    notice = (
        f"{default.path} is on {filesystem}, where SQLite is not safe, so dibs works in {local}, "
        f"and keeps this machine's jobs and logs in {lasting}"
    )
    return Home(local, notice, lasting)


def refuse_network_path(path: str, what: str) -> None:
    if filesystem := _network_filesystem(path):
        raise Invalid(
            f"{path} is on {filesystem}, where SQLite is not safe; point {what} at a local disk"
        )


def _network_filesystem(path: str) -> str | None:
    try:
        with open(MOUNT_TABLE, errors="surrogateescape") as table:
            mounts = [line.split()[1:3] for line in table]
    except OSError:
        return None
    if not any(kind in _NETWORK_FILESYSTEMS for _, kind in mounts):
        return None
    path = os.path.realpath(path) + "/"
    deepest, filesystem = "", ""
    for escaped, kind in mounts:
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped).rstrip("/")
        if path.startswith(point + "/") and len(point) >= len(deepest):
            deepest, filesystem = point, kind
    return filesystem if filesystem in _NETWORK_FILESYSTEMS else None


@contextmanager
def socket_address(path: str) -> Iterator[str]:
    """Yields a name for the socket that `bind` and `connect` accept, however long its path is."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH or sys.platform != "linux":
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def read_server_lock(path: str) -> tuple[bool, dict[str, Any]]:
    """Returns whether a server holds the lock, and the note that it wrote there.

    A server that stops in good order clears its note, so a note without a holder means
    that it was killed.
    """
    try:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                held = False
            except BlockingIOError:
                held = True
            text = file.read()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return False, {}
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    try:
        return held, json.loads(text)
    except ValueError:
        return held, {}
