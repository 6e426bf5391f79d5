"""What is in a home's files, and a home as it is when the default one is on NFS."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.lab import Lab

_AS_IF_ON_NFS = """\
import dibs.home
dibs.home.MOUNT_TABLE, dibs.home.LOCAL_FALLBACK_ROOT = {table!r}, {local!r}
"""


def files_with(secret, *folders):
    found = set()
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(FileNotFoundError):
            if path.is_file() and secret.encode() in path.read_bytes():
                found.add(path.name)
    return found


@contextmanager
def other_disk():
    """A folder to which nothing in pytest's can be renamed."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


class NfsLab(Lab):
    """Only the table of mounts and the place of /var/tmp are not real."""

    def __init__(self, folder, nfs):
        self.var_tmp, self.hook = folder / "var-tmp", folder / "hook"
        super().__init__(folder, home=self.var_tmp / f"dibs-{os.geteuid()}")
        self.lasting = nfs / "dibs" / "hosts" / os.uname().nodename
        self.var_tmp.mkdir()
        self.hook.mkdir()
        (table := folder / "mounts").write_text(f"nas:/home {nfs} nfs4 rw 0 0\n")
        source = _AS_IF_ON_NFS.format(table=str(table), local=str(self.var_tmp))
        (self.hook / "sitecustomize.py").write_text(source)
        # As a systemd unit names it. Without the variable, the machine's own server could be used.
        self.env |= {"XDG_DATA_HOME": str(nfs), "PYTHONPATH": str(self.hook)}

    def clear(self):
        # In one step, since a running server would make its files anew half-way.
        shutil.rmtree(self.home.rename(self.var_tmp / "cleared"))
