"""What the nodes last found amiss on their GPUs. It is not stored, since they keep repeating it."""

import math

from dibs.model.backend_messages import GpuFinding


class GpuFindings:
    def __init__(self) -> None:
        # By handle. With each finding of idleness is when it came, on the steady clock.
        self.idle: dict[str, tuple[GpuFinding, float]] = {}
        self.trespasses: dict[str, GpuFinding] = {}
        self.idle_reviewed_at = -math.inf

    def note(self, finding: GpuFinding, now: float) -> None:
        self.forget(handle := finding.ref.handle)
        if finding.idle:
            self.idle[handle] = finding, now
        if finding.trespassed:
            self.trespasses[handle] = finding

    def forget(self, handle: str) -> None:
        self.idle.pop(handle, None)
        self.trespasses.pop(handle, None)
