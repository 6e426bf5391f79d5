"""The folder with `sitecustomize.py` that a job which may run a launcher has on its PYTHONPATH."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from dibs.node.keeper.process_setup import remove_private_folders
from dibs.node.keeper.record import HookOrders
from dibs.node.keeper.sitecustomize import THREADS_MARK

# A keeper that has had no job for this long removes the folder of its last one.
KEPT_SECONDS = 0.1

_CODE_FILE, _ORDERS_FILE = "sitecustomize.py", "orders.json"
_LAUNCHER = re.compile(r"accelerate[-\s.]+(commands\.)?launch|simpletuner\s+train")

# Read now, since a keeper must go on working while the installation is upgraded.
with open(os.path.join(os.path.dirname(__file__), "sitecustomize.py")) as _file:
    _HOOK = _file.read()


def needs_hook(command: list[str], orders: HookOrders, env: dict[str, str]) -> bool:
    """Whether a job may run a launcher, as any with GPUs or several CPUs may in its scripts."""
    return bool(
        env.get("CUDA_VISIBLE_DEVICES")
        or orders["gang"]
        or env.get(THREADS_MARK, "1") != "1"
        or "DIBS_SNAPSHOT_DIR" in env
        or _LAUNCHER.search(" ".join(command))
    )


class HookFolder:
    """A keeper's folder, which jobs that follow one another at once share if they can.

    Making and removing one takes longer than all else that a keeper does for a short job.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self._made_for: tuple[int, HookOrders] | None = None  # with the id of its account
        self._as_made: object = None

    def provide(self, orders: HookOrders, private: Callable[[], str]) -> str:
        """Returns a folder for these orders. Call it with the rights of the job's account.

        If the one that it has will not do, it forgets that, so the caller must remove it.
        """
        wanted = os.geteuid(), orders
        if self.path and self._made_for == wanted and _stamp(self.path) == self._as_made:
            return self.path
        folder = private()
        for name, text in ((_CODE_FILE, _HOOK), (_ORDERS_FILE, json.dumps(orders))):
            with open(os.path.join(folder, name), "x") as file:
                file.write(text)
        self.path, self._made_for, self._as_made = folder, wanted, _stamp(folder)
        return folder

    def remove(self) -> None:
        if self.path:
            remove_private_folders([self.path])
            self.path = None


def _stamp(folder: str) -> object:
    """Returns what differs once anyone has changed the folder, or added or changed a file in it."""
    with suppress(OSError):
        found = [os.lstat(f"{folder}/{name}") for name in (_CODE_FILE, _ORDERS_FILE)]
        files = [(each.st_uid, each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
        # A file that a job adds would be imported by the next, and the folder's times are coarse.
        itself = os.lstat(folder)
        return itself.st_uid, itself.st_mode, set(os.listdir(folder)), files
    return object()  # which equals nothing
