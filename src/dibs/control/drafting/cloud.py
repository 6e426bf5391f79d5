"""A config as a cloud job: checking it at submission, and what is sent when it starts."""

import json
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from dibs.accounts import Account
from dibs.configs import CONFIG_FILE, TrainingConfig
from dibs.control.drafting import cloud_data
from dibs.control.drafting.resources import refuse_unhonoured
from dibs.model.backend_messages import AttemptRef, CloudLaunch
from dibs.model.cloud import (
    DEFAULT_PROFILE,
    LONGEST_DEADLINE_SECONDS,
    SHORTEST_DEADLINE_SECONDS,
    USUAL_TIMEOUT_SECONDS,
    CloudProfile,
    CloudProgress,
    TrainingInputs,
    split_profile,
)
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import JobRecord, JobSpec, Payload
from dibs.model.json_values import read_json
from dibs.model.resources import Request, Target
from dibs.model.settings import Settings
from dibs.model.size_limits import MAX_BODY_BYTES
from dibs.model.submission import JobOptions
from dibs.model.text import quote, wire_to_os
from dibs.model.units import format_duration

_DATALOADER, _LYCORIS = "data_backend_config", "lycoris_config"
_SENT_APART = (_DATALOADER, _LYCORIS, "hf_token")
# Keys that describe the lab's machines, or that the predictor sets. The trainer rejects some.
_NOT_SENT = (
    *("command", "output_dir", "webhook_config"),
    *("accelerate_config", "accelerate_strategy", "accelerate_visible_devices"),
    *("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
)
_HF_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# The predictor sets HF_TOKEN itself, from an input that Replicate keeps secret.
_PLACEHOLDER = re.compile(r"\{env:(?!HF_TOKEN\})([^{}]+)\}")


def for_cloud(
    spec: JobSpec,
    payload: Payload,
    options: JobOptions,
    settings: Settings,
    account: Account | None,
    cloud_is_private: bool,
) -> tuple[JobSpec, list[str]]:
    """Returns the spec with its machine, and warnings. Refuses what would fail once paid for."""
    if spec.config is None:
        raise Rejected("the cloud runs training configs, not commands; give a config's name")
    if CONFIG_FILE not in payload.config_files:
        raise Invalid("the cloud takes a config in JSON or TOML, and this one is only variables")
    refuse_unhonoured(Target.CLOUD, spec, options)
    if spec.replicas > 1:
        raise Invalid("a cloud job runs on one machine; hardware_profile chooses its size")
    least, most = SHORTEST_DEADLINE_SECONDS, LONGEST_DEADLINE_SECONDS
    if spec.time_limit and not least <= spec.time_limit <= most:
        raise Invalid(
            f"a cloud job's time limit must be at least {least}s, and at most {most // 3600}h"
        )
    profile = options.hardware_profile or (spec.cloud.profile if spec.cloud else DEFAULT_PROFILE)
    card, gpus = split_profile(profile := profile.strip().lower())
    config = _config(payload)
    training = _training(config, payload, gpus)
    cloud_data.check_relative_paths(training, wire_to_os(spec.cwd), account)
    if not cloud_is_private:
        cloud_data.check_addresses(training)
    warnings = list(cloud_data.warnings(training))
    if config.command:
        warnings.append("the config's command is not run in the cloud, which has its own trainer")
    machine = CloudProfile(profile, gpus, getattr(settings, f"{card}_usd_per_gpu_second"))
    request = Request(gpus=gpus, target=Target.CLOUD, portable=True)
    return replace(spec, cloud=machine, request=request), warnings


def time_limit_warnings(spec: JobSpec) -> list[str]:
    """Returns what a cloud job's submitter is told of its final time limit."""
    if not (spec.cloud and spec.time_limit):
        return []
    warnings = []
    if spec.limit_is_default:
        warnings.append(
            f"it gets the default time limit of {format_duration(spec.time_limit)}, and so costs "
            f"at most ${spec.estimated_cost:,.2f}; --time-limit sets another"
        )
    if spec.time_limit > USUAL_TIMEOUT_SECONDS:
        warnings.append(
            f"Replicate ends a prediction that has run for {USUAL_TIMEOUT_SECONDS // 60} minutes, "
            "unless its support has allowed longer"
        )
    return warnings


def cloud_launch_for(
    job: JobRecord, ref: AttemptRef, payload: Payload, remote: CloudProgress
) -> CloudLaunch:
    assert job.spec.cloud is not None
    config, training, refusal = _config(payload), None, None
    try:
        training = _training(config, payload, job.spec.cloud.gpus)
    except (Invalid, Rejected) as error:  # a server with fewer checks may have admitted it
        refusal = str(error)
    return CloudLaunch(
        ref=ref,
        model=job.spec.cloud.model,
        training=training,
        refusal=refusal,
        hf_token=_hf_token(config, payload.environment),
        remote=remote,
    )


def _training(config: TrainingConfig, payload: Payload, gpus: int) -> TrainingInputs:
    env = payload.environment
    left_out = (*_SENT_APART, *_NOT_SENT)
    values = {key: value for key, value in config.values.items() if key not in left_out}
    values["num_processes"] = gpus
    if extra := values.get("accelerate_extra_args"):
        # Of a flag that is given twice, accelerate takes the last.
        values["accelerate_extra_args"] = f"{extra} --num_processes={gpus} --gpu_ids=all"
    dataloader = _document(config, _DATALOADER, payload, list) or []
    names = _PLACEHOLDER.findall(json.dumps([values, dataloader], ensure_ascii=False))
    if sum(len(env.get(name, "")) for name in names) > MAX_BODY_BYTES:
        raise Invalid(f"its {{env:NAME}} values come to more than {MAX_BODY_BYTES // 2**20} MiB")
    training = TrainingInputs(
        config=_fill_variables(values, env),
        dataloader=_fill_variables(dataloader, env),
        lycoris=_document(config, _LYCORIS, payload, dict),
    )
    cloud_data.check(training)
    return cloud_data.with_destinations(training, has_hf_token=bool(_hf_token(config, env)))


def _config(payload: Payload) -> TrainingConfig:
    return TrainingConfig(payload.config_files[CONFIG_FILE], "the config")


def _hf_token(config: TrainingConfig, env: Mapping[str, str]) -> str | None:
    own = _fill_variables(config.values.get("hf_token"), env)
    tokens = (*map(env.get, _HF_VARIABLES), None if own == "{env:HF_TOKEN}" else own)
    return next((token.strip() for token in tokens if isinstance(token, str) and token), None)


def _document(config: TrainingConfig, key: str, payload: Payload, kind: type) -> Any:
    """Returns the JSON that a key of the config holds, or that is in the file which it names."""
    source, document = key, config.values.get(key) or None
    if path := config.named_files().get(key):
        if (text := config.text_of(key, payload.config_files)) is None:
            raise Rejected(f"{key} names {quote(path)}, which was not found")
        source = quote(path)
        document = read_json(text.removeprefix("\ufeff"), source)
    if not (document is None or isinstance(document, kind)):
        wanted = "list of datasets" if kind is list else "object"
        raise Invalid(f"{source} must hold a JSON {wanted}")
    return document


def _fill_variables(value: Any, env: Mapping[str, str]) -> Any:
    """Replaces SimpleTuner's `{env:NAME}`, since a prediction lacks the job's environment."""
    if isinstance(value, dict):
        return {key: _fill_variables(item, env) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_variables(item, env) for item in value]
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda match: env.get(match[1], ""), value)
    return value
