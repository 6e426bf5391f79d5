"""The data of a cloud job: what it reads must be in reach, and its weights must leave its machine.

No file can be sent to SimpleTuner's predictor. It ignores an archive of images when it is given a
dataloader, and without one it rejects every path in the archive as unsafe.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from msgspec.structs import replace

from dibs.accounts import Account, output_of
from dibs.model.addresses import is_private_url
from dibs.model.cloud import TrainingInputs
from dibs.model.errors import Invalid, Rejected
from dibs.model.json_values import read_json, strings_in
from dibs.model.text import did_you_mean, listing, quote

# The dataset types that the trainer downloads, and the keys that it requires of each.
_REMOTE_TYPES = {
    "aws": ("aws_bucket_name", "aws_endpoint_url", "aws_access_key_id", "aws_secret_access_key"),
    "huggingface": ("dataset_name",),
    "webshart": ("source",),
}
# A csv dataset's table must be a local file, even if it lists URLs.
_LOCAL_TYPES = ("local", "csv", "memory")
_USE_REMOTE = "the dataset types that work in the cloud are aws, huggingface and webshart"
# The trainer fills these itself, so they may be folders on its own machine.
_CACHES = ("text_embeds", "image_embeds", "conditioning_image_embeds", "distillation_cache")

# Keys whose text is the name of a file, unless it is JSON.
_FILE_KEYS = re.compile(
    r"user_prompt_library|peft_lora_target_modules|init_lora(_ema)?"
    r"|(deepspeed|distillation|publishing|quantization|validation_adapter)_config"
)
# Keys whose text is either a path, or a name that the trainer's machine can look up.
_PATH_KEYS = re.compile(r".+_(name_or_path|lora_path|adapter_path|script)")

_REPOSITORY = re.compile(r"((https?://)?huggingface\.co/)?(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# The trainer's other providers need packages that the predictor's image does not install.
_S3_PROVIDERS = ("s3", "s3-compatible", "backblaze_b2", "b2")
# What an S3 destination needs, and the other spelling of each.
_S3_KEYS = {
    "bucket": "bucket",
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
}
# The trainer publishes after a validation, and at its end only if this variable is set. The
# predictor has no input for variables, so `accelerate launch` starts the trainer through `env`.
_PUBLISH_AT_END = "--no_python env SIMPLETUNER_PUBLISH_FINAL_ARTIFACTS=true python"

Dataset = dict[str, Any]


def check(training: TrainingInputs) -> None:
    """Makes the checks that need no look at the disk."""
    datasets = _enabled_datasets(training)
    for dataset in datasets:
        _check_dataset(dataset)
    if all(map(_is_cache, datasets)):
        raise Rejected(f"data_backend_config names no dataset to train on; {_USE_REMOTE}")
    _check_lycoris(training)
    for key, value in training.config.items():
        if _FILE_KEYS.fullmatch(key) and _is_set(value) and value.lstrip()[0] not in "[{":
            _refuse_path(key)
    resume = training.config.get("resume_from_checkpoint")
    if _is_set(resume) and resume != "latest" and "://" not in str(resume):
        _refuse_path("resume_from_checkpoint")
    for where, path in _possible_paths(training):
        if path.startswith(("/", "~", "./", "../", "file:")):
            _refuse_path(where)


def check_relative_paths(training: TrainingInputs, cwd: str, account: Account | None) -> None:
    """Refuses a name such as `models/base` that is a path here, and not a repository on the Hub."""
    for where, path in _possible_paths(training):
        path = os.path.join(cwd, path)
        # A refusal must not tell of a file that the submitter's account cannot see.
        if os.path.exists(path) and output_of(["test", "-e", path], account) is not None:
            _refuse_path(where)


def check_addresses(training: TrainingInputs) -> None:
    """Refuses a store, of data or for weights, that is not on the internet."""
    stores = [(_name_of(dataset), dataset) for dataset in _enabled_datasets(training)]
    if isinstance(buckets := training.config.get("publishing_config"), list):
        stores += [("publishing_config", bucket) for bucket in buckets]
    for name, store in stores:
        for key in ("aws_endpoint_url", "endpoint_url", "source"):
            if _is_set(url := _option(store, key)) and is_private_url(url):
                raise Rejected(
                    f"{key} of {name} is on a private network, which a machine at Replicate "
                    "cannot reach"
                )


def warnings(training: TrainingInputs) -> Iterator[str]:
    for dataset in _enabled_datasets(training):
        has_prefix = dataset.get("type") == "aws" and dataset.get("aws_data_prefix")
        if has_prefix and not _is_cache(dataset):
            yield (
                f"{_name_of(dataset)} has an aws_data_prefix, and SimpleTuner "
                "4.10.1 fails on images under one; Replicate's version may too"
            )


def _enabled_datasets(training: TrainingInputs) -> list[Dataset]:
    if not all(isinstance(entry, dict) for entry in training.dataloader):
        raise Invalid("each dataset in data_backend_config must be a JSON object")
    return [e for e in training.dataloader if not (e.get("disabled") or e.get("disable"))]


def _is_cache(dataset: Dataset) -> bool:
    return str(dataset.get("dataset_type")).strip().lower() in _CACHES


def _check_dataset(dataset: Dataset) -> None:
    name, kind = _name_of(dataset), str(dataset.get("type") or "local")
    if kind not in (known := (*_REMOTE_TYPES, *_LOCAL_TYPES)):
        hint = did_you_mean(kind.lower(), known) or f"; {_USE_REMOTE}"
        raise Invalid(f"{name} has the unknown type {quote(kind)}{hint}")
    if kind in _LOCAL_TYPES and not _is_cache(dataset):
        raise Rejected(
            f"{name} has the type {kind}, and SimpleTuner's predictor on Replicate cannot be sent "
            f"files; {_USE_REMOTE}"
        )
    if missing := [key for key in _REMOTE_TYPES.get(kind, ()) if not _option(dataset, key)]:
        raise Rejected(f"{name} needs {listing(missing)}")
    if _is_set(dataset.get("caption_filter_list")):
        _refuse_path(f"caption_filter_list of {name}")


def _check_lycoris(training: TrainingInputs) -> None:
    if str(training.config.get("lora_type")).lower() != "lycoris":
        return
    if training.lycoris is None:
        raise Rejected("lora_type is lycoris, so the config needs a lycoris_config")
    needed = ["algo", "multiplier", "linear_alpha"]
    if training.lycoris.get("full_matrix") is not True:
        needed.append("linear_dim")
    if missing := [key for key in needed if key not in training.lycoris]:
        raise Rejected(f"lycoris_config needs {listing(missing)}")


def _possible_paths(training: TrainingInputs) -> Iterator[tuple[str, str]]:
    """Yields each value that may be a path, after the words that name it in a message."""
    for key, value in training.config.items():
        if _PATH_KEYS.fullmatch(key) and _is_set(value):
            yield key, value.split()[0] if key.endswith("_script") else value
    for dataset in _enabled_datasets(training):
        name = _name_of(dataset)
        if dataset.get("type") in ("huggingface", "webshart"):
            for key in ("dataset_name", "source", "metadata"):
                if _is_set(value := _option(dataset, key)):
                    yield f"{key} of {name}", value
            for path in strings_in(_option(dataset, "data_files")):
                if path.startswith(("/", "~", "file:")):  # any other is a path in its repository
                    yield f"data_files of {name}", path


def _name_of(dataset: Dataset) -> str:
    return f"the dataset {quote(dataset.get('id'))}"


def _option(dataset: Dataset, key: str) -> Any:
    """Returns a dataset's option, which may also stand in a block named after its type."""
    block = dataset.get(str(dataset.get("type")))
    return dataset.get(key) or (block.get(key) if isinstance(block, dict) else None)


def _is_set(value: object) -> bool:
    """Whether a value is text, and not one of the trainer's spellings of nothing."""
    return isinstance(value, str) and value.strip().lower() not in ("", "none", "false")


def _refuse_path(where: str) -> NoReturn:
    raise Rejected(
        f"{where} names a local file or folder, which SimpleTuner's predictor on Replicate cannot "
        "be sent; name a repository on the Hub, write the JSON into the config, or leave it out"
    )


def with_destinations(training: TrainingInputs, has_hf_token: bool) -> TrainingInputs:
    """Returns the training, set up to upload its weights, since its disk goes when it ends."""
    config = dict(training.config)
    repository, buckets = _hub_repository(config), _buckets(config.get("publishing_config"))
    if not (repository or buckets):
        raise Rejected(
            "its weights would be lost with the cloud's machine; give the config a hub_model_id "
            "with push_to_hub true, or a publishing_config"
        )
    if repository and not has_hf_token:
        raise Rejected(
            "pushing to hub_model_id needs a token that may write there; set HF_TOKEN where you "
            "submit the job"
        )
    config["push_to_hub"] = bool(repository)
    if buckets:
        # Unless a destination is required, a failed upload still ends as a success.
        config["publishing_config"] = [{"required": not repository} | each for each in buckets]
        extra = config.get("accelerate_extra_args") or ""
        config["accelerate_extra_args"] = f"{extra} {_PUBLISH_AT_END}".strip()
    # Given a repository as an input, the predictor pushes checkpoints whatever the config says.
    if _switch(config, "push_checkpoints_to_hub") is False:
        repository = None
    return replace(training, config=config, hub_model_id=repository)


def uploads_weights(config: dict[str, Any]) -> bool:
    """Whether a config, as it is written, sends its weights off the machine that trains."""
    return bool(_switch(config, "push_to_hub") or config.get("publishing_config"))


def _hub_repository(config: dict[str, Any]) -> str | None:
    """Returns the repository to push to. Naming one is enough, unless push_to_hub is false."""
    push, repository = _switch(config, "push_to_hub"), config.get("hub_model_id")
    if push is False or not (push or repository):
        return None
    if not (repository := repository or config.get("tracker_project_name")):
        raise Rejected("push_to_hub is true, so the config needs a hub_model_id")
    if not _REPOSITORY.fullmatch(repository := str(repository).strip()):
        raise Invalid("hub_model_id must name a repository on the Hub, such as ada/flux-lora")
    return repository


def _switch(config: dict[str, Any], key: str) -> bool | None:
    """Returns a boolean of the config, or None if it is not stated."""
    if (value := config.get(key)) in (None, ""):
        return None
    return str(value).strip().lower() in ("true", "1", "yes", "on")


def _buckets(stated: object) -> list[dict[str, Any]]:
    if isinstance(stated, str) and stated.lstrip().startswith(("[", "{")):
        stated = read_json(stated, "publishing_config")
    if not stated or isinstance(stated, str):
        return []
    buckets: list[Any] = stated if isinstance(stated, list) else [stated]
    for bucket in buckets:
        if not isinstance(bucket, dict):
            raise Invalid("each destination in publishing_config must be a JSON object")
        provider = str(bucket.get("provider") or bucket.get("type") or "").strip().lower()
        if provider not in _S3_PROVIDERS:
            raise Rejected(
                f"publishing_config has the provider {quote(provider)}, and in the cloud it must "
                f"be one of {', '.join(_S3_PROVIDERS)}"
            )
        missing = [k for k, alias in _S3_KEYS.items() if not (bucket.get(k) or bucket.get(alias))]
        if missing:
            raise Rejected(
                f"publishing_config needs {listing(missing)}; a value such as "
                "{env:AWS_SECRET_ACCESS_KEY} is taken from the job's environment"
            )
    return buckets
