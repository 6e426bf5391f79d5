"""Jobs that run as predictions on Replicate."""

import re
from typing import Any

from msgspec import Struct

from dibs.model.errors import Invalid
from dibs.model.text import quote

LOCAL, REPLICATE = "local", "replicate"
WEBHOOK_PATH = "/api/cloud/webhook/replicate"
DEFAULT_PROFILE = "h100"
# How long a job without a time limit is taken to run, and the limit that a cloud job then gets.
ASSUMED_SECONDS = 3600.0
# The deadlines that Replicate accepts.
SHORTEST_DEADLINE_SECONDS, LONGEST_DEADLINE_SECONDS = 5, 24 * 3600
# How long Replicate lets a prediction run, unless its support has allowed more.
USUAL_TIMEOUT_SECONDS = 30 * 60


class CloudProfile(Struct, frozen=True):
    """What a cloud job runs on, at the price of the day that it was submitted."""

    profile: str
    gpus: int
    usd_per_gpu_second: float

    @property
    def model(self) -> str:
        return f"simpletuner/advanced-trainer-{self.profile}"

    def cost(self, seconds: float) -> float:
        return round(seconds * self.gpus * self.usd_per_gpu_second, 6)


class CloudProgress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far an attempt has got at the provider. Each step is committed before the next."""

    deadline: float | None = None  # seconds that the provider lets it live
    # Set before a create is sent. From then on a prediction may exist.
    asked_at: float | None = None
    log_start: int = 0  # where the prediction's own output begins in the log
    prediction: str | None = None
    trouble: str | None = None  # why it cannot be watched just now
    billed_seconds: float | None = None
    outputs: tuple[str, ...] = ()  # URLs
    files: tuple[str, ...] = ()  # the names of the outputs that have been downloaded


class TrainingInputs(Struct, frozen=True, kw_only=True):
    """A training config, as SimpleTuner's predictor takes it."""

    config: dict[str, Any]
    dataloader: list[Any]
    lycoris: dict[str, Any] | None
    hub_model_id: str | None = None  # makes the predictor push the weights and every checkpoint


def split_profile(profile: str) -> tuple[str, int]:
    """Returns a hardware profile's GPU model and number of GPUs."""
    match = re.fullmatch(r"(h100|l40s)(?:-x([248]))?", profile)
    if not match:
        raise Invalid(
            f"there is no hardware profile {quote(profile)}; use h100 or l40s, alone or with -x2, "
            "-x4 or -x8"
        )
    return match[1], int(match[2] or 1)
