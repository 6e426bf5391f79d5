"""What SimpleTuner's trainer must be told, to train a config on just the GPUs that it was given."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from dibs.configs import CONFIG_FILE, ENV_FILE, TrainingConfig
from dibs.model.errors import Invalid
from dibs.model.job import JobSpec, Payload
from dibs.model.text import quote

ACCELERATE_ARGS = "ACCELERATE_EXTRA_ARGS"
_BACKEND_VARIABLES = ("SIMPLETUNER_CONFIG_BACKEND", "CONFIG_BACKEND", "CONFIG_TYPE")
_SHARDING_FLAGS = frozenset({"--use_deepspeed", "--use_fsdp", "--use_megatron_lm"})
_MULTI_GPU = "--multi_gpu"
_DEFAULT_CHECKPOINT_STEPS = 500
# SimpleTuner fills these in from the job's environment.
_FROM_ENVIRONMENT = re.compile(r"\{env:([^{}]+)\}")
_STEPS_OF_A_TRIAL = 10  # so short a run has nothing to lose


def config_of(payload: Payload) -> TrainingConfig:
    return TrainingConfig.of(payload.config_files, payload.environment, "the config")


def output_dir(payload: Payload) -> str | None:
    """Returns the config's `output_dir`, with the variables that it names filled in."""
    folder, env = config_of(payload).values.get("output_dir"), payload.environment
    if not (folder and isinstance(folder, str)):
        return None
    return _FROM_ENVIRONMENT.sub(lambda found: env.get(found[1], found[0]), folder)


def trains_snapshot(command: Sequence[str]) -> bool:
    """Whether a command, with its placeholders still in it, gives SimpleTuner the snapshot."""
    return all(any(mark in word for word in command) for mark in ("simpletuner", "{dir}"))


def variables(folder: str, snapshot: dict[str, str], processes: int) -> dict[str, str]:
    """Returns every variable by which SimpleTuner picks its config, since a shell may set any."""
    return {
        **dict.fromkeys(("ENV", "SIMPLETUNER_ENVIRONMENT", "CONFIG_PATH"), folder),
        "SIMPLETUNER_CONFIG_BACKEND": "json" if CONFIG_FILE in snapshot else "env",
        "TRAINING_NUM_PROCESSES": str(processes),
    }


def accelerate_args(own: str, gpus: int, rendezvous: dict[str, str]) -> str:
    """Returns the flags for `accelerate launch`: the config's, then the grant's, which win."""
    nodes = int(rendezvous.get("PET_NNODES", 1))
    processes = nodes * max(gpus, 1)
    flags = [flag for flag in _split(own) if flag.replace("multi-gpu", "multi_gpu") != _MULTI_GPU]
    if processes > 1 and _SHARDING_FLAGS.isdisjoint(flags):
        flags.append(_MULTI_GPU)
    flags += [f"--num_processes={processes}", f"--num_machines={nodes}", "--gpu_ids=all"]
    if port := rendezvous.get("PET_MASTER_PORT"):
        flags.append(f"--main_process_port={port}")
    if nodes > 1:
        flags.append(f"--main_process_ip={rendezvous['PET_MASTER_ADDR']}")
        flags += [f"--machine_rank={rendezvous['PET_NODE_RANK']}", "--same_network"]
    return shlex.join(flags)


def safe_defaults(config: TrainingConfig) -> dict[str, Any]:
    """Returns the default that writes checkpoints atomically, so that a stop leaves no half one.

    SimpleTuner's rename fails if that checkpoint exists, as when a run starts over, or when a step
    and an epoch call for the same one.
    """
    is_safe = _resumes_from(config) == "latest" and not _count(config, "checkpoint_epoch_interval")
    is_stated = "checkpointing_use_tempdir" in config.values
    return {"checkpointing_use_tempdir": True} if is_safe and not is_stated else {}


def check_variables(own: dict[str, str], snapshot: dict[str, str]) -> None:
    """Refuses a config.env that would have SimpleTuner read another file than dibs did."""
    chosen = next(filter(None, map(own.get, _BACKEND_VARIABLES)), "").lower()
    if chosen == "env" and CONFIG_FILE in snapshot:
        raise Invalid(
            f"{ENV_FILE} chooses the backend env, and has another config beside it; remove one of "
            f"the two, or submit the path of {ENV_FILE}"
        )
    _split(own.get(ACCELERATE_ARGS, ""))


def warnings(spec: JobSpec, config: TrainingConfig) -> Iterator[str]:
    """Warns if an eviction would lose the training: SimpleTuner saves nothing when stopped."""
    if not (spec.preemptible and trains_snapshot(spec.command)) or spec.cloud:
        return
    start, steps = _resumes_from(config), _count(config, "max_train_steps")
    interval = _count(config, "checkpoint_step_interval", "checkpointing_steps")
    if interval is None:
        interval = _DEFAULT_CHECKPOINT_STEPS
    intervals = [n for n in (interval, _count(config, "checkpointing_rolling_steps")) if n]
    saves = _count(config, "checkpoint_epoch_interval") or any(
        not steps or n < steps or steps <= _STEPS_OF_A_TRIAL for n in intervals
    )
    if start != "latest":
        again, remedy = quote(start) if start else "step 0", 'resume_from_checkpoint to "latest"'
    elif not saves:
        again, remedy = "step 0", "checkpoint_step_interval, so that it saves before its end"
    else:
        return
    yield f"if it is evicted, it starts again from {again}; set {remedy}, or use --no-preempt"


def _resumes_from(config: TrainingConfig) -> str:
    value = config.values.get("resume_from_checkpoint")
    text = "latest" if value is None else str(value).strip()
    return "" if text.lower() in ("false", "none") else text


def _count(config: TrainingConfig, *keys: str) -> int | None:
    texts = (str(config.values.get(key)).strip().removesuffix(".0") for key in keys)
    return next((int(t) for t in texts if t.isascii() and t.isdigit() and len(t) < 16), None)


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise Invalid(f"{ACCELERATE_ARGS} cannot be split into words: {error}") from None
