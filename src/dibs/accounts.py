"""Unix accounts other than the server's own, and looking at files with just their rights."""

import grp
import os
import pwd
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import quote

PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_PATIENCE_SECONDS = 20


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str

    @property
    def groups(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)

    def read(self, path: str, most_bytes: int) -> bytes | None:
        """Returns the start of a file, or None if the account sees no such file."""
        if output_of(["test", "-f", path], self) is None:
            return None
        if (raw := output_of(["head", "-c", str(most_bytes), "--", path], self)) is None:
            raise Invalid(f"the Unix account {self.name} cannot read {quote(path)}")
        return raw

    def groups_among(self, names: Iterable[str]) -> list[str]:
        """Returns those of the named groups that it is in, as its primary group or otherwise."""
        own = self.groups
        return [name for name in names if group_id(name) in own]

    def can_enter(self, folder: str) -> bool:
        return output_of(["test", "-d", os.path.join(folder, ".")], self) is not None


def output_of(command: Sequence[str], account: Account | None) -> bytes | None:
    """Runs a command as an account, and returns its output, or None if it fails.

    It takes a process, since a change of account would affect every thread of this one.
    """
    try:
        done = subprocess.run(
            command,
            user=account and account.uid,
            group=account and account.gid,
            extra_groups=account and account.groups,
            env={"PATH": PLAIN_PATH, "HOME": account.home} if account else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            timeout=_PATIENCE_SECONDS,
        )
    except (subprocess.TimeoutExpired, ValueError, FileNotFoundError):
        return None
    return None if done.returncode else done.stdout


# Stands in for a user who has no Unix account. It may read only what everyone may.
NOBODY = Account("nobody", 65534, 65534, "/")


def look_up(name: str) -> Account:
    """Returns the account of this name, if a root server may run jobs as it."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise Invalid(f"the server's machine has no Unix account {quote(name)}") from None
    if entry.pw_uid == 0:
        raise Invalid(f"{quote(name)} is root, and only root's own jobs run as root")
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def group_id(name: str) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return None


def name_of(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None
