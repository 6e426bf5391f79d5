"""The GPU-hours that each user has had lately. An hour counts half after each half-life."""

import math
from collections.abc import Mapping


def decayed_gpu_hours(gpus: float, seconds: float, ago: float, half_life: float) -> float:
    """Returns what it counts now to have held `gpus` for `seconds`, until `ago` seconds ago."""
    rate = math.log(2) / half_life
    return gpus * -math.expm1(-rate * seconds) * math.exp(-rate * ago) / rate / 3600


class RecentUse:
    def __init__(self, at: float = -math.inf, gpu_hours: Mapping[int, float] = {}) -> None:
        self.at, self.gpu_hours = at, dict(gpu_hours)
        self.holding: dict[int, float] = {}  # GPUs, since `at`

    def advance(self, now: float, half_life: float) -> None:
        if now > self.at:
            elapsed, self.at = now - self.at, now
            fading = 0.5 ** (elapsed / half_life)
            hours = self.gpu_hours = {user: used * fading for user, used in self.gpu_hours.items()}
            for user, gpus in self.holding.items():
                added = decayed_gpu_hours(gpus, elapsed, 0.0, half_life)
                hours[user] = hours.get(user, 0.0) + added

    def standings(self) -> dict[int, int]:
        """Returns each user's place, from 1 for the least use. Users with no use are left out."""
        amounts = sorted(set(self.gpu_hours.values()))
        standing = {amount: nth for nth, amount in enumerate(amounts, 1)}
        return {user: standing[used] for user, used in self.gpu_hours.items() if used}
