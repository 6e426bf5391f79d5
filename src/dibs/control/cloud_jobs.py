"""A config as a cloud job: checking it at submission, and what is sent when it starts."""

import json
import os
from typing import Any

from msgspec.structs import replace

from dibs.accounts import Account
from dibs.configs import CONFIG_FILE, TrainingConfig
from dibs.model.cloud import (
    DATA_FOLDER,
    DEFAULT_PROFILE,
    SHORTEST_DEADLINE_SECONDS,
    Machine,
    Remote,
    local_datasets,
    split_profile,
)
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import Job, JobSpec, Payload
from dibs.model.launch import AttemptRef, CloudLaunch
from dibs.model.limits import check_json_nesting
from dibs.model.resources import Request, Target
from dibs.model.settings import Settings
from dibs.model.submission import JobOptions
from dibs.model.text import did_you_mean, quote, wire_to_os

_DATALOADER, _LYCORIS = "data_backend_config", "lycoris_config"
# They speak of this side, or are sent apart.
_NOT_SENT = (_DATALOADER, _LYCORIS, "accelerate_visible_devices", "command", "hf_token")
_HF_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_LOCAL_OPTIONS = ("gpus", "gpu_memory", "devices", "cpus", "memory", "resource", "resources")


def for_cloud(
    spec: JobSpec,
    payload: Payload,
    options: JobOptions,
    settings: Settings,
    account: Account | None,
) -> tuple[JobSpec, list[str]]:
    """The spec, on its machine; and warnings. What would fail after it was paid for is refused."""
    if spec.config is None:
        raise Rejected("the cloud runs training configs, not commands; give a config's name")
    if stated := [name for name in _LOCAL_OPTIONS if getattr(options, name)]:
        raise Invalid(f"{stated[0]} is not for cloud jobs; hardware_profile chooses their machine")
    if spec.replicas > 1:
        raise Invalid("a cloud job runs on one machine; hardware_profile chooses its size")
    if spec.time_limit and spec.time_limit < SHORTEST_DEADLINE_SECONDS:
        raise Invalid(f"a cloud job's time limit must be at least {SHORTEST_DEADLINE_SECONDS}s")
    profile = options.hardware_profile or (spec.cloud.profile if spec.cloud else DEFAULT_PROFILE)
    card, gpus = split_profile(profile := profile.strip().lower())
    config, dataloader = _read(payload)
    datasets = local_datasets(dataloader)
    for entry in datasets:
        folder = os.path.join(wire_to_os(spec.cwd), entry[DATA_FOLDER])
        if not (account.can_enter(folder) if account else os.path.isdir(folder)):
            rights = f" that {account.name} can enter" if account else ""
            raise Rejected(f"the dataset {quote(folder)} is not a folder on the server{rights}")
    warnings = [] if dataloader else ["the config names no dataset in data_backend_config"]
    for entry in (entry for entry in dataloader if isinstance(entry, dict)):
        kind = str(entry.get("type") or "local").strip().lower()
        if kind != "local" and (hint := did_you_mean(kind, ["local"])):
            raise Invalid(f"the dataset {quote(entry.get('id'))} has the type {quote(kind)}{hint}")
    if config.command:
        warnings.append("the config's command is not run in the cloud, which has its own trainer")
    price = getattr(settings, f"{card}_usd_per_gpu_second")
    machine = Machine(profile, gpus, price, sends_files=bool(datasets))
    return replace(
        spec, cloud=machine, request=Request(gpus=gpus, target=Target.CLOUD, portable=True)
    ), warnings


def cloud_launch_for(
    job: Job, ref: AttemptRef, payload: Payload, account: str | None, remote: Remote
) -> CloudLaunch:
    assert job.spec.cloud is not None
    config, dataloader = _read(payload)
    env = payload.inherited_env | payload.config_env | payload.env
    hf_tokens = (*map(env.get, _HF_VARIABLES), config.values.get("hf_token"))
    values = {key: value for key, value in config.values.items() if key not in _NOT_SENT}
    return CloudLaunch(
        ref=ref,
        model=job.spec.cloud.model,
        config=values | {"num_processes": job.spec.cloud.gpus},
        dataloader=dataloader,
        lycoris=config.text_of(_LYCORIS, payload.config_files),
        hf_token=next((token for token in hf_tokens if token and isinstance(token, str)), None),
        cwd=job.spec.cwd,
        account=account,
        remote=remote,
    )


def _read(payload: Payload) -> tuple[TrainingConfig, list[Any]]:
    snapshot = payload.config_files
    config = TrainingConfig(snapshot[CONFIG_FILE], "the config")
    for key, path in config.named_files().items():
        if config.text_of(key, snapshot) is None:
            raise Rejected(f"{key} names {quote(path)}, which was not found")
    if (text := config.text_of(_DATALOADER, snapshot)) is None:
        inline = config.values.get(_DATALOADER)
        return config, inline if isinstance(inline, list) else []
    source = quote(config.named_files()[_DATALOADER])
    check_json_nesting(text.encode(), source)
    try:
        dataloader = json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise Invalid(f"{source} is not valid JSON: {error}") from None
    if not isinstance(dataloader, list):
        raise Invalid(f"{source} must hold a JSON list of datasets")
    return config, dataloader
