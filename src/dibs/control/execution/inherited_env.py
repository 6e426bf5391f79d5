"""Which of its submitter's variables a job inherits."""

import re
from fnmatch import fnmatchcase

from dibs.model.node import Node, Place
from dibs.node.keeper.record import PRIVATE_PREFIX

# Variables that describe the submitter's machine or login, and would mislead a job elsewhere.
_OF_HOST_OR_LOGIN = re.compile(
    r"HOST(NAME)?|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|MAIL|STY|WINDOW(ID)?|KRB5CCNAME|OLDPWD|SHLVL|_"
    r"|NVIDIA_VISIBLE_DEVICES|ROCR_VISIBLE_DEVICES|XDG_(RUNTIME_DIR|SEAT|VTNR|SESSION_.*)"
    r"|(SSH|DBUS|TMUX|GPG|SLURM|VSCODE).*"
)
# Variables that dibs and launchers set for a job. A job that it submits must not inherit them.
_OF_A_JOB = re.compile(
    r"DIBS_(JOB_ID|ATTEMPT|ATTEMPT_ID|GROUP_ID|INDEX|SNAPSHOT_DIR)|(NVIDIA|ROCR)_VISIBLE_DEVICES"
    r"|MASTER_(ADDR|PORT)|NNODES|NPROC_PER_NODE|((NODE|LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
    r"|ROLE_NAME|(PET|TORCHELASTIC|TORCH_ELASTIC|OMPI_COMM_WORLD|PMIX?)_.*"
    r"|ACCELERATE_(USE_.*|DYNAMO_.*|MIXED_PRECISION)"
)
_OF_A_CONFIG_JOB = re.compile(
    r"ENV|CONFIG_PATH|SIMPLETUNER_(ENVIRONMENT|CONFIG_BACKEND)|ACCELERATE_EXTRA_ARGS"
    r"|TRAINING_NUM_(PROCESSES|MACHINES)"
)


def inherited_on(node: Node, submitted: dict[str, str], passed: tuple[str, ...]) -> dict[str, str]:
    """Returns the submitter's variables that go to a node. Those matching `passed` go to any."""
    if "DIBS_JOB_ID" in submitted or "TORCHELASTIC_RUN_ID" in submitted:
        submitted = _without_job_variables(submitted)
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
    # The submitting job's private folders are removed when it ends, so paths in them are dropped.
    for name in [name for name, value in kept.items() if f"/{PRIVATE_PREFIX}" in value]:
        others = [path for path in kept.pop(name).split(":") if f"/{PRIVATE_PREFIX}" not in path]
        if others:
            kept[name] = ":".join(others)
    return kept
