"""Refuses a cloud job that would read what its machine at Replicate cannot reach.

No file can be sent to SimpleTuner's predictor. It ignores an archive of images when it is given a
dataloader, and without one it rejects every path in the archive as unsafe.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from dibs.accounts import Account, output_of
from dibs.model.addresses import is_private_url
from dibs.model.cloud import TrainingInputs
from dibs.model.errors import Invalid, Rejected
from dibs.model.json_values import strings_in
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
        if (
            dataset.get("type") == "aws"
            and dataset.get("aws_data_prefix")
            and not _is_cache(dataset)
        ):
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
