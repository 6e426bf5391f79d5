"""The exact command, environment and files that a replica gets."""

import math
import os
import re
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from dibs.configs import CONFIG_FILE, TrainingConfig
from dibs.control.drafting import output_files, scripts, simpletuner
from dibs.control.execution.variables.gpus import describe_gpus
from dibs.control.execution.variables.threads import thread_variables, without_thread_variables
from dibs.model.backend_messages import AttemptRef, GpuPart, Launch
from dibs.model.gpu_variables import without_gpu_variables
from dibs.model.job import JobRecord, Payload
from dibs.model.node import Device, Node, Place
from dibs.model.placeholders import fill
from dibs.model.resources import AMD, Request
from dibs.model.snapshots import TreeOrder
from dibs.model.text import os_to_wire
from dibs.model.units import UNIT
from dibs.node.inheritance import plain_environment
from dibs.node.keeper.record import PRIVATE_PREFIX

# torchrun kills its ranks this long after it has passed a stop signal on.
_TORCHRUN_PATIENCE_SECONDS = 30
_PLACEHOLDER = re.compile(r"\{(gpus|dir|accelerate_args)\}")
# Variables that describe the submitter's machine or login, and would mislead a job elsewhere.
_OF_HOST_OR_LOGIN = re.compile(
    r"HOST(NAME)?|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|MAIL|STY|WINDOW(ID)?|KRB5CCNAME|OLDPWD|SHLVL|_"
    r"|NVIDIA_VISIBLE_DEVICES|ROCR_VISIBLE_DEVICES|XDG_(RUNTIME_DIR|SEAT|VTNR|SESSION_.*)"
    r"|(SSH|DBUS|TMUX|GPG|SLURM|VSCODE).*"
)
# Variables that dibs and launchers set for a job. A job that it submits must not inherit them.
_OF_A_JOB = re.compile(
    r"DIBS_(RESULT|JOB_ID|JOB_PORT|ATTEMPT|ATTEMPT_ID|GROUP_ID|INDEX|STOP_AT|SNAPSHOT_DIR)"
    r"|DIBS_(JOB|GROUP)_NUMBER|DIBS_(RUNNER|SLURM)_.*|DIBS_JOB_SERVER|(NVIDIA|ROCR)_VISIBLE_DEVICES"
    r"|MASTER_(ADDR|PORT)|NNODES|NPROC_PER_NODE|((NODE|LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
    r"|ROLE_NAME|(PET|TORCHELASTIC|TORCH_ELASTIC|OMPI_COMM_WORLD|PMIX?)_.*"
    r"|ACCELERATE_(USE_.*|DYNAMO_.*|MIXED_PRECISION)"
)
# Libraries change course when they see these, so a job has none of another job's, whoever ran that.
_OF_AN_ALLOCATION = re.compile(r"SLURMD?_(?!CONF$).*|SRUN_DEBUG")
_OF_A_CONFIG_JOB = re.compile(
    r"ENV|CONFIG_PATH|SIMPLETUNER_(ENVIRONMENT|CONFIG_BACKEND)|ACCELERATE_EXTRA_ARGS"
    r"|TRAINING_NUM_(PROCESSES|MACHINES)"
)
# dibs sets these for each job, perhaps to the very values that its submitter has.
_SET_EVEN_IF_EQUAL = ("PYTHONUNBUFFERED", "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES")


class LaunchSite(Struct, frozen=True):
    """Where a replica runs, and what follows from that."""

    node: Node
    devices: tuple[Device, ...]
    snapshot_folder: str
    account: str | None = None
    pass_env: tuple[str, ...] = ()  # a worker's own choice
    fenced: bool = False
    port: int | None = None
    tree: TreeOrder | None = None


def launch_for(
    job: JobRecord, ref: AttemptRef, payload: Payload, site: LaunchSite, rendezvous: dict[str, str]
) -> Launch:
    spec, devices = job.spec, site.devices
    script = None if payload.script is None else scripts.copy_for(spec, ref, payload.script)
    given = {"port": str(site.port)} if site.port else {}
    given |= {"script": script.path} if script else {}
    values = (dict(spec.point.values) if spec.point else {}) | given
    command = tuple(fill(word, given) for word in spec.command) if given else spec.command
    # Whoever starts it elsewhere, or as another account, knows its plain variables better.
    env = plain_environment() if site.node.local and site.account is None else {}
    # A search path into the tree is as much a part of a snapshot's code as its files are.
    passed = (*spec.pass_env, *site.pass_env, *(["PYTHONPATH"] if site.tree else []))
    env = env | (inherited := _inherited_on(site.node, payload.inherited_env, passed))
    env |= {"PWD": spec.cwd} | rendezvous | payload.config_env
    env |= {name: fill(text, values) for name, text in payload.env.items()}
    if spec.replicas > 1:  # of these, a job may choose only torchrun's number of processes
        env |= {k: v for k, v in rendezvous.items() if not k.endswith("NPROC_PER_NODE")}
    env.setdefault("PYTHONUNBUFFERED", "1")
    options = spec.run_options
    if options.interactive and ref.rank:  # a gang's input goes to rank 0
        options = replace(options, interactive=False, terminal=None)
    if options.output or options.error:
        options = output_files.for_replica(options, job, ref)
    if options.terminal:
        env.setdefault("TERM", "xterm-256color")
        for name in {"LINES", "COLUMNS"} - payload.env.keys():  # these would hide a resize
            env.pop(name, None)
    if spec.grace > _TORCHRUN_PATIENCE_SECONDS:
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(math.ceil(spec.grace)))
    env |= {"DIBS_JOB_ID": job.id, "DIBS_ATTEMPT": str(ref.number)}
    env["DIBS_JOB_NUMBER"] = str(job.number)
    if job.group_number:
        env["DIBS_GROUP_NUMBER"] = str(job.group_number)
    for name, value in (("DIBS_GROUP_ID", job.group_id), ("DIBS_INDEX", values.get("index"))):
        if value is not None:
            env[name] = value
    if site.port:
        env["DIBS_JOB_PORT"] = given["port"]
    launch = Launch(
        ref=ref,
        command=scripts.with_interpreter(command, script) if script else command,
        cwd=spec.cwd,
        env=env,
        devices=devices,
        files={},
        gpu_part=part_of(spec.request, devices[0].memory) if devices else None,
        booking=spec.booking,
        options=options,
        memory=spec.request.memory,
        account=site.account,
        fenced=site.fenced,
        port=site.port,
        cwd_optional=spec.cwd_optional,
        shell=spec.shell,
        rlimits=payload.rlimits,
        nice=payload.nice,
        in_gang=spec.replicas > 1,
        pinned=tuple(payload.env),
        script=script,
    )
    if spec.config:
        launch = _with_config(launch, payload, site, values, rendezvous)
    launch.env.update(thread_variables(spec.request, launch.env, in_pod=bool(spec.image)))
    if payload.import_hook:
        search_path = filter(None, [launch.env.get("PYTHONPATH"), payload.import_hook])
        launch.env["PYTHONPATH"] = ":".join(search_path)
    _show_only(devices, site.node, launch.env)
    describe_gpus(launch, payload.config_env | payload.env)
    if site.tree:
        stated = {*payload.config_env, *payload.env, *_SET_EVEN_IF_EQUAL}
        personal = [
            name
            for name, value in inherited.items()
            if launch.env.get(name) == value
            and name not in stated
            and not any(fnmatchcase(name, glob) for glob in passed)
        ]
        launch = replace(launch, tree=replace(site.tree, personal=tuple(personal)))
    return launch


def part_of(request: Request, card_memory: int | None) -> GpuPart | None:
    """Returns what a request is promised of a card with that much memory, unless it takes all."""
    if not request.shares_gpu:
        return None
    amount = request.amount_of(card_memory)
    return GpuPart(amount, request.gpu_share or (card_memory and card_memory * amount // UNIT))


def _with_config(
    launch: Launch,
    payload: Payload,
    site: LaunchSite,
    values: dict[str, str],
    rendezvous: dict[str, str],
) -> Launch:
    """Adds to a launch its own copy of the config's files, and all that points at the copy."""
    # SimpleTuner would take the attempt's own folder for a file, since its name has a dot.
    folder, gpus = os.path.join(site.snapshot_folder, "config"), len(launch.devices)
    snapshot, shown = payload.config_files, os_to_wire(folder)
    trains = simpletuner.trains_snapshot(launch.command)
    variables = {name: text for name, text in payload.config_env.items() if name not in payload.env}
    if CONFIG_FILE in snapshot:
        config = TrainingConfig.of(snapshot, {}, "the config")
        defaults = simpletuner.safe_defaults(config) if trains else {}
        snapshot = snapshot | {CONFIG_FILE: config.render(snapshot, folder, gpus, defaults)}
    else:
        variables = {name: fill(text, values) for name, text in variables.items()}
        config = TrainingConfig.of(snapshot, launch.env | variables, "the config")
        defaults = simpletuner.safe_defaults(config) if trains else {}
        rendered = config.render_variables(snapshot, shown, defaults)
        variables = {name: rendered.get(name, text) for name, text in variables.items()}
    variables["DIBS_SNAPSHOT_DIR"] = shown
    if trains:
        variables |= simpletuner.variables(shown, snapshot, gpus or 1)
    own_flags = launch.env.get(simpletuner.ACCELERATE_ARGS, "")
    filling = {
        "{gpus}": str(gpus),
        "{dir}": shown,
        "{accelerate_args}": simpletuner.accelerate_args(own_flags, gpus, rendezvous),
    }
    return replace(
        launch,
        command=tuple(_PLACEHOLDER.sub(lambda m: filling[m[0]], word) for word in launch.command),
        env=launch.env | variables,
        files={os.path.join(folder, name): text for name, text in snapshot.items()},
        pinned=(*launch.pinned, *variables),
    )


def _show_only(devices: tuple[Device, ...], node: Node, env: dict[str, str]) -> None:
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    # HIP reads CUDA_VISIBLE_DEVICES too, and counts among what ROCR_VISIBLE_DEVICES has left.
    names = (str(nth) if d.vendor == AMD else d.visible_as for nth, d in enumerate(devices))
    env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    if any(device.vendor == AMD for device in node.devices):
        env["ROCR_VISIBLE_DEVICES"] = ",".join(d.visible_as for d in devices if d.vendor == AMD)
        env.pop("HIP_VISIBLE_DEVICES", None)
        env.pop("GPU_DEVICE_ORDINAL", None)


def _inherited_on(node: Node, submitted: dict[str, str], passed: tuple[str, ...]) -> dict[str, str]:
    """Returns the submitter's variables that go to a node. Those matching `passed` go to any."""
    submitted = without_gpu_variables(submitted)
    if "DIBS_JOB_ID" in submitted or "TORCHELASTIC_RUN_ID" in submitted:
        submitted = _without_job_variables(submitted)
    if "SLURM_JOB_ID" in submitted or "SLURM_JOBID" in submitted:
        submitted = {k: v for k, v in submitted.items() if not _OF_AN_ALLOCATION.fullmatch(k)}
        if submitted.get("ENVIRONMENT") == "BATCH":
            del submitted["ENVIRONMENT"]
    if node.local:
        return submitted
    takes_all = node.place is Place.WORKER and node.shared_fs
    return {
        name: value
        for name, value in submitted.items()
        if (takes_all and not _OF_HOST_OR_LOGIN.fullmatch(name))
        or any(fnmatchcase(name, glob) for glob in passed)
    }


def _without_job_variables(env: dict[str, str]) -> dict[str, str]:
    """Returns a job's environment as its own submitter had it, as far as that can be told."""
    kept = {name: value for name, value in env.items() if not _OF_A_JOB.fullmatch(name)}
    if "DIBS_SNAPSHOT_DIR" in env:
        kept = {name: value for name, value in kept.items() if not _OF_A_CONFIG_JOB.fullmatch(name)}
    if "TORCHELASTIC_RUN_ID" in env and env.get("OMP_NUM_THREADS") == "1":  # torchrun's default
        del kept["OMP_NUM_THREADS"]
    kept = without_thread_variables(kept)
    # The submitting job's private folders are removed when it ends, so paths in them are dropped.
    for name in [name for name, value in kept.items() if f"/{PRIVATE_PREFIX}" in value]:
        others = [path for path in kept.pop(name).split(":") if f"/{PRIVATE_PREFIX}" not in path]
        if others:
            kept[name] = ":".join(others)
    return kept
