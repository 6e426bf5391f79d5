"""The exact command, environment and files that an attempt gets."""

import os
from functools import cache

from dibs.accounts import PLAIN_PATH, Account
from dibs.configs import CONFIG_FILE, TrainingConfig
from dibs.home import account_name
from dibs.model.job import Job, Payload
from dibs.model.launch import AttemptRef, Launch
from dibs.model.node import Device, Node
from dibs.model.resources import AMD
from dibs.model.text import bytes_to_wire


def launch_for(
    job: Job,
    ref: AttemptRef,
    payload: Payload,
    devices: tuple[Device, ...],
    snapshot_folder: str,
    node: Node,
    account: str | None,
) -> Launch:
    spec = job.spec
    # Another account's plain variables are for its keeper to look up.
    env = {**({} if account else plain_environment()), **payload.inherited_env, "PWD": spec.cwd}
    env |= payload.config_env | payload.env
    env.setdefault("PYTHONUNBUFFERED", "1")
    env |= {"DIBS_JOB_ID": job.id, "DIBS_ATTEMPT": str(ref.number)}
    _show_only(devices, node, env)

    command, files = spec.command, {}
    if spec.config:
        snapshot = payload.config_files
        config = TrainingConfig(snapshot[CONFIG_FILE], spec.config.name)
        granted = config.render(snapshot, snapshot_folder, _cuda_names(devices))
        files = {
            os.path.join(snapshot_folder, name): text
            for name, text in (snapshot | {CONFIG_FILE: granted}).items()
        }
        env["DIBS_SNAPSHOT_DIR"] = folder = bytes_to_wire(os.fsencode(snapshot_folder))
        command = tuple(
            word.replace("{gpus}", str(len(devices))).replace("{dir}", folder) for word in command
        )
    return Launch(
        ref=ref,
        command=command,
        cwd=spec.cwd,
        env=env,
        umask=spec.umask,
        devices=devices,
        files=files,
        time_limit=spec.time_limit,
        grace=spec.grace,
        stop_signal=spec.stop_signal,
        account=account,
    )


def _show_only(devices: tuple[Device, ...], node: Node, env: dict[str, str]) -> None:
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    env["CUDA_VISIBLE_DEVICES"] = ",".join(_cuda_names(devices))
    if any(device.vendor == AMD for device in node.devices):
        env["ROCR_VISIBLE_DEVICES"] = ",".join(d.visible_as for d in devices if d.vendor == AMD)
        env.pop("HIP_VISIBLE_DEVICES", None)
        env.pop("GPU_DEVICE_ORDINAL", None)


def _cuda_names(devices: tuple[Device, ...]) -> list[str]:
    # HIP reads CUDA_VISIBLE_DEVICES too, and counts among what ROCR_VISIBLE_DEVICES has left.
    return [str(nth) if d.vendor == AMD else d.visible_as for nth, d in enumerate(devices)]


@cache
def plain_environment(account: Account | None = None) -> dict[str, str]:
    """All of the server's environment that a job may see."""
    plain = {"PATH": PLAIN_PATH, "LANG": "C.UTF-8"}
    if account:
        return plain | {"HOME": account.home, "USER": account.name}
    plain |= {"HOME": os.path.expanduser("~"), "USER": account_name()}
    return {
        name: bytes_to_wire(os.fsencode(os.environ.get(name) or fallback))
        for name, fallback in plain.items()
    }
