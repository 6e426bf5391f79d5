"""A real systemd, as an account's own manager, with a /run and a cgroup that no other sees."""

import os
import shutil
import signal
from contextlib import suppress

from dibs.node.keeper import cgroup
from tests.support.lab import DIBS, eventually

_BOOT = """
mount -t tmpfs none /run && mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR"
echo $$ > "$0/cgroup.procs" && mount -t cgroup2 none /sys/fs/cgroup
exec /lib/systemd/systemd --user --log-target=null
"""


def can_run():
    return os.geteuid() == 0 and shutil.which("systemctl") and cgroup.find_own()


class Systemd:
    def __init__(self, lab):
        self._lab = lab
        self._units = lab.folder / "config" / "systemd" / "user"
        self._units.mkdir(parents=True)
        lab.env |= {"XDG_CONFIG_HOME": str(lab.folder / "config"), "XDG_RUNTIME_DIR": "/run/own"}
        lab.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
        self._cgroup = f"{cgroup.find_own()}/dibs-test-systemd-{os.getpid()}"

    def __enter__(self):
        os.mkdir(self._cgroup)
        boot = ["unshare", "--mount", "sh", "-ec", _BOOT, self._cgroup]
        # A unit must carry all that its program needs.
        without = {name: None for name in self._lab.env if name.startswith("DIBS_")}
        pid = self._lab.spawn(boot, without).pid
        self._enter = ["nsenter", "--mount", f"--target={pid}", f"--wd={self._lab.work}"]
        eventually(lambda: self.control("show", code=None).returncode == 0, "systemd")
        return self

    def __exit__(self, *_):
        def is_gone():
            for pid in cgroup.members(self._cgroup):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            cgroup.remove(self._cgroup)
            return not os.path.exists(self._cgroup)

        eventually(is_gone, "systemd's processes to go")

    def run(self, *command, **options):
        """Runs a command among this systemd's mounts."""
        return self._lab.dibs(*command, program=self._enter, **options)

    def dibs(self, *args, **options):
        return self.run(*DIBS, *args, **options)

    def control(self, *args, **options):
        return self._lab.dibs(*args, program=[*self._enter, "systemctl", "--user"], **options)

    def enable(self, name, text):
        (self._units / f"{name}.service").write_text(text)
        self.control("enable", name)

    def main_pid(self, name):
        return int(self.control("show", "--property=MainPID", "--value", name).stdout)
