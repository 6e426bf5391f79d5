"""Makes sure that a cloud job's weights leave its machine, whose disk goes with the prediction."""

import re
from typing import Any

from msgspec.structs import replace

from dibs.model.cloud import TrainingInputs
from dibs.model.errors import Invalid, Rejected
from dibs.model.json_values import read_json
from dibs.model.text import listing, quote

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


def with_destinations(training: TrainingInputs, has_hf_token: bool) -> TrainingInputs:
    """Returns the training, set up to upload its weights. Refuses one with nowhere to put them."""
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
        missing = [
            key for key, alias in _S3_KEYS.items() if not (bucket.get(key) or bucket.get(alias))
        ]
        if missing:
            raise Rejected(
                f"publishing_config needs {listing(missing)}; a value such as "
                "{env:AWS_SECRET_ACCESS_KEY} is taken from the job's environment"
            )
    return buckets
