"""Puts `sitecustomize.py` on the PYTHONPATH of the jobs that may use a launcher."""

import json
import os
import re

from dibs.node.keeper.record import HookOrders

_LAUNCHER = re.compile(r"accelerate[-\s.]+(commands\.)?launch|simpletuner\s+train")

# Read now, since a keeper must go on working while the installation is upgraded.
with open(os.path.join(os.path.dirname(__file__), "sitecustomize.py")) as _file:
    _HOOK = _file.read()


def needs_hook(command: list[str], orders: HookOrders, env: dict[str, str]) -> bool:
    """Whether a job may run a launcher, as any job with GPUs may through its scripts."""
    return bool(
        env.get("CUDA_VISIBLE_DEVICES")
        or orders["gang"]
        or "DIBS_SNAPSHOT_DIR" in env
        or _LAUNCHER.search(" ".join(command))
    )


def install_hook(folder: str, orders: HookOrders, env: dict[str, str]) -> None:
    for name, text in (("sitecustomize.py", _HOOK), ("orders.json", json.dumps(orders))):
        with open(os.path.join(folder, name), "x") as file:
            file.write(text)
    env["PYTHONPATH"] = ":".join(filter(None, [folder, env.get("PYTHONPATH")]))
