"""Acting for a job that runs as another Unix account."""

import os
import pwd
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PLAIN = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}


class NoAccount(Exception):
    pass


class JobAccount:
    def __init__(self, name: str) -> None:
        if not name:
            raise NoAccount("this worker runs as root, and the job's submitter has no Unix account")
        try:
            entry = pwd.getpwnam(name)
        except KeyError:
            raise NoAccount(f"this machine has no Unix account {name}") from None
        if entry.pw_uid == 0:
            raise NoAccount(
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
