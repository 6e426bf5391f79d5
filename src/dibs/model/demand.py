"""How much a job, or a sweep, can use at most: what an approver says yes to."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dibs.model.accounting import Unit
from dibs.model.job import JobSpec
from dibs.model.text import plural
from dibs.model.units import format_duration


class Demand(Struct, frozen=True, omit_defaults=True):
    """The size of one job. `gpus` are those of all its nodes."""

    gpus: int
    time_limit: float | None = None
    retries: int = 0
    nodes: int = 1
    cloud_profile: str | None = None
    usd: float = 0.0

    @classmethod
    def of(cls, spec: JobSpec) -> "Demand":
        profile = spec.cloud.profile if spec.cloud else None
        limit = spec.own_time_limit
        return cls(spec.gpus, limit, spec.retries, spec.replicas, profile, spec.estimated_cost)

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours if every try takes all of its time; infinite without a time limit."""
        return self.gpus * self._seconds / 3600 if self.gpus else 0.0

    @property
    def _seconds(self) -> float:
        return (self.time_limit or math.inf) * (1 + self.retries)

    def exceeds(self, other: "Demand") -> bool:
        """Whether this demand is larger than the other in any respect."""
        return self.gpus > other.gpus or self._seconds > other._seconds or self.usd > other.usd

    def options(self) -> str:
        """Says what it asks for, such as `2 GPUs, up to 1h, 3 retries`."""
        where = self.cloud_profile or plural(self.gpus, "GPU")
        parts = [
            f"{where} on {self.nodes} nodes" if self.nodes > 1 else where,
            f"up to {format_duration(self.time_limit)}" if self.time_limit else "no time limit",
        ]
        if self.retries:
            parts.append("1 retry" if self.retries == 1 else f"{self.retries:,} retries")
        return ", ".join(parts)

    def describe(self) -> str:
        return describe_demands([self])


def describe_demands(demands: Sequence[Demand]) -> str:
    """Says what one job or several ask for, and the GPU-hours and dollars that this comes to."""
    total = describe_gpu_hours(sum(each.gpu_hours for each in demands))
    if usd := sum(each.usd for each in demands):
        total += f", {Unit.USD.describe(usd)}"
    first, count = demands[0], len(demands)
    if count == 1:
        return f"{first.options()} ({total})"
    if any(each != first for each in demands):
        return f"{count:,} jobs of different sizes ({total} in all)"
    return f"{count:,} jobs, each with {first.options()} ({total} in all)"


def describe_gpu_hours(hours: float) -> str:
    return "unbounded GPU-hours" if math.isinf(hours) else Unit.GPU_HOURS.describe(hours)
