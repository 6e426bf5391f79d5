"""The exact command, environment and files that a replica gets."""

import os
import re
from fnmatch import fnmatchcase

from msgspec import Struct

from dibs.configs import CONFIG_FILE, TrainingConfig
from dibs.model.job import Job, Payload
from dibs.model.launch import AttemptRef, Launch
from dibs.model.node import Device, Node, Place
from dibs.model.placeholders import fill
from dibs.model.resources import AMD
from dibs.model.text import os_to_wire
from dibs.node.environment import plain_environment

# What describes the submitter's machine or login would mislead a job on another.
_OF_HOST_OR_LOGIN = re.compile(
    r"HOST(NAME)?|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|MAIL|STY|WINDOW(ID)?|KRB5CCNAME|OLDPWD|SHLVL|_"
    r"|NVIDIA_VISIBLE_DEVICES|ROCR_VISIBLE_DEVICES|XDG_(RUNTIME_DIR|SEAT|VTNR|SESSION_.*)"
    r"|(SSH|DBUS|TMUX|GPG|SLURM|VSCODE).*"
)


class Site(Struct, frozen=True, kw_only=True):
    """Where a replica runs, and what follows from that."""

    node: Node
    devices: tuple[Device, ...]
    snapshot_folder: str
    account: str | None = None
    pass_env: tuple[str, ...] = ()  # a worker's own choice
    fenced: bool = False


def launch_for(
    job: Job, ref: AttemptRef, payload: Payload, site: Site, gang: dict[str, str]
) -> Launch:
    spec, devices = job.spec, site.devices
    # Whoever starts it elsewhere, or as another account, knows its plain variables better.
    env = plain_environment() if site.node.local and site.account is None else {}
    # A job may ask torchrun for another number of processes.
    defaults = {name: value for name, value in gang.items() if name.endswith("NPROC_PER_NODE")}
    env = env | _inherited(job, payload, site) | {"PWD": spec.cwd} | gang
    values = dict(spec.point.values) if spec.point else {}
    stated = {name: fill(text, values) for name, text in payload.env.items()}
    env |= payload.config_env | stated | {k: v for k, v in gang.items() if k not in defaults}
    env.setdefault("PYTHONUNBUFFERED", "1")
    env |= {"DIBS_JOB_ID": job.id, "DIBS_ATTEMPT": str(ref.number)}
    for name, value in (("DIBS_GROUP_ID", job.group_id), ("DIBS_INDEX", values.get("index"))):
        env.pop(name, None)  # the submitter may be a job itself
        env |= {} if value is None else {name: value}
    _show_only(devices, site.node, env)
    command, files = spec.command, {}
    if spec.config:
        snapshot = payload.config_files
        config = TrainingConfig(snapshot[CONFIG_FILE], spec.config.name)
        granted = config.render(snapshot, site.snapshot_folder, _cuda_names(devices))
        files = {
            os.path.join(site.snapshot_folder, name): text
            for name, text in (snapshot | {CONFIG_FILE: granted}).items()
        }
        env["DIBS_SNAPSHOT_DIR"] = folder = os_to_wire(site.snapshot_folder)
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
        account=site.account,
        fenced=site.fenced,
        cwd_optional=spec.cwd_optional,
    )


def _inherited(job: Job, payload: Payload, site: Site) -> dict[str, str]:
    if site.node.local:
        return payload.inherited_env
    named, whole = (
        job.spec.pass_env + site.pass_env,
        site.node.place is Place.WORKER and site.node.shared_fs,
    )
    return {
        name: value
        for name, value in payload.inherited_env.items()
        if (whole and not _OF_HOST_OR_LOGIN.fullmatch(name))
        or any(fnmatchcase(name, g) for g in named)
    }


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
