"""The GPU-hours that each user has had lately. An hour counts half after each half-life."""

import math
from collections.abc import Mapping


def decayed_gpu_hours(gpus: int, seconds: float, ago: float, half_life: float) -> float:
    """What is left of holding `gpus` for `seconds`, which ended `ago`."""
    rate = math.log(2) / half_life
    return gpus * -math.expm1(-rate * seconds) * math.exp(-rate * ago) / rate / 3600


class RecentUse:
    def __init__(self, at: float = -math.inf, gpu_hours: Mapping[int, float] = {}) -> None:
        self.at, self.gpu_hours = at, dict(gpu_hours)
        self.holding: dict[int, int] = {}  # GPUs, since `at`

    def advance(self, now: float, half_life: float) -> None:
        if now > self.at:
            elapsed, self.at = now - self.at, now
            fading = 0.5 ** (elapsed / half_life)
            hours = self.gpu_hours = {user: used * fading for user, used in self.gpu_hours.items()}
            for user, gpus in self.holding.items():
                hours[user] = hours.get(user, 0.0) + decayed_gpu_hours(
                    gpus, elapsed, 0.0, half_life
                )

    def standings(self) -> dict[int, int]:
        """From 1 for the lightest user. Those who are left out have used nothing."""
        amounts = sorted(set(self.gpu_hours.values()))
        standing = {amount: nth for nth, amount in enumerate(amounts, 1)}
        return {user: standing[used] for user, used in self.gpu_hours.items() if used}
