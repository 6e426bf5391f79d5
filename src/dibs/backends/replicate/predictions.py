"""Reading a prediction, and knowing one of ours among all of an account's."""

import json
import math
import time
from urllib.parse import quote

from dibs.backends.replicate.api import Json, Refused, Replicate, persistently, time_of
from dibs.model.launch import CloudLaunch

# Any other status, known or not, is not an end.
ENDS = ("succeeded", "failed", "canceled", "aborted")
# The trainer sets this key of its config itself, so a value in it does no harm.
_MARK_KEY = "__job_id__"


def inputs_for(launch: CloudLaunch, dataloader: object, archive_url: str | None) -> Json:
    inputs = {
        "config_json": json.dumps(launch.config | {_MARK_KEY: _mark(launch.ref.handle)}),
        "dataloader_json": json.dumps(dataloader),
        "lycoris_json": launch.lycoris,
        "images": archive_url,
        "hf_token": launch.hf_token,
        "hub_model_id": launch.config.get("hub_model_id"),
    }
    return {name: value for name, value in inputs.items() if value and isinstance(value, str)}


async def find(api: Replicate, handle: str, asked_at: float) -> Json | None:
    async for prediction in api.predictions_since(asked_at):
        inputs = prediction.get("input")
        if isinstance(inputs, dict) and _mark(handle) in str(inputs.get("config_json")):
            return prediction
    return None


async def cancel(api: Replicate, prediction_id: str, patience: float = math.inf) -> Json | None:
    """None if it no longer exists."""
    path = path_of(prediction_id)
    try:
        return await persistently(lambda: api.call("POST", f"{path}/cancel"), patience)
    except Refused as refusal:
        if refusal.status == 404:
            return None
        return await api.get(path, patience)  # it may have just ended


def path_of(prediction_id: str) -> str:
    return f"/predictions/{quote(prediction_id, safe='')}"


def billed_seconds(prediction: Json) -> float:
    """One that was cut short may have no metrics, and is billed all the same."""
    metrics = prediction.get("metrics")
    stated = metrics.get("predict_time") if isinstance(metrics, dict) else None
    if isinstance(stated, int | float) and 0 <= stated < 1e9:
        return float(stated)
    started = None if prediction.get("status") == "aborted" else time_of(prediction, "started_at")
    return (
        max(0.0, (time_of(prediction, "completed_at") or time.time()) - started) if started else 0.0
    )


def outputs(prediction: Json) -> tuple[str, ...]:
    output = prediction.get("output")
    return tuple(
        url for url in (output if isinstance(output, list) else [output]) if isinstance(url, str)
    )


def _mark(handle: str) -> str:
    return f"dibs-{handle}"
