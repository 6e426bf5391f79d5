"""Builds, finds, cancels and reads predictions. One of dibs's is known by a mark in its config."""

import json
import math
import re
import time
from collections.abc import Iterator
from urllib.parse import quote

from dibs.backends.replicate.api import Json, Replicate, RequestRefused, time_of, with_retries
from dibs.model.cloud import TrainingInputs
from dibs.model.json_values import strings_in

# Any other status, known or not, is not an end.
ENDS = ("succeeded", "failed", "canceled", "aborted")
# The trainer sets this key of its config itself, so a value in it does no harm.
_MARK_KEY = "__job_id__"


def inputs_for(training: TrainingInputs, handle: str, hf_token: str | None) -> Json:
    inputs = {
        "config_json": json.dumps(training.config | {_MARK_KEY: _mark(handle)}),
        "dataloader_json": json.dumps(training.dataloader),
        "lycoris_config": training.lycoris and json.dumps(training.lycoris),
        "hf_token": hf_token,
        "hub_model_id": training.hub_model_id,
    }
    return {name: value for name, value in inputs.items() if value}


def unknown_inputs(inputs: Json, version: Json) -> list[str]:
    """Returns the inputs that a version's schema lacks, which its predictor would silently drop."""
    try:
        known = version["openapi_schema"]["components"]["schemas"]["Input"]["properties"]
    except (KeyError, TypeError):
        return []
    return [name for name in inputs if name not in known]


async def find(api: Replicate, handle: str, asked_at: float) -> Json | None:
    async for prediction in api.predictions_since(asked_at):
        inputs = prediction.get("input")
        if isinstance(inputs, dict) and _mark(handle) in str(inputs.get("config_json")):
            return prediction
    return None


async def cancel(api: Replicate, prediction_id: str, patience: float = math.inf) -> Json | None:
    """Cancels a prediction and returns it, or None if it no longer exists."""
    path = path_of(prediction_id)
    try:
        return await with_retries(lambda: api.call("POST", f"{path}/cancel"), patience)
    except RequestRefused as refusal:
        if refusal.status == 404:
            return None
        return await api.get(path, patience)  # it may have just ended


def path_of(prediction_id: str) -> str:
    return f"/predictions/{quote(prediction_id, safe='')}"


def billed_seconds(prediction: Json) -> float:
    """Returns a prediction's billed time. One cut short may lack metrics, but is still billed."""
    metrics = prediction.get("metrics")
    stated = metrics.get("predict_time") if isinstance(metrics, dict) else None
    if isinstance(stated, int | float) and 0 <= stated < 1e9:
        return float(stated)
    started = None if prediction.get("status") == "aborted" else time_of(prediction, "started_at")
    ended = time_of(prediction, "completed_at") or time.time()
    return max(0.0, ended - started) if started else 0.0


def output_urls(output: object) -> Iterator[str]:
    """The URLs in a prediction's output. The predictor may return a sentence instead."""
    return (text for text in strings_in(output) if re.match(r"[a-z0-9]+://", text))


def _mark(handle: str) -> str:
    return f"dibs-{handle}"
