"""After a cancel, its owner's other jobs wait a moment, in case they are cancelled next."""

import math


class CancelPause:
    def __init__(self) -> None:
        self.until: dict[int, float] = {}  # by user, on the steady clock
        # Cancelled jobs that are still stopping: the wait starts over when their GPUs are free.
        self._stopping: dict[int, set[str]] = {}

    def cancelled(
        self, user_id: int, running_job: str | None, now: float, seconds: float | None
    ) -> None:
        """Notes a cancel. That of a waiting job frees no GPU, so it only prolongs a pause."""
        if running_job:
            self._stopping.setdefault(user_id, set()).add(running_job)
        if running_job or user_id in self.until:
            self._arm(user_id, now, seconds)

    def stopped(self, user_id: int, job_id: str, now: float, seconds: float | None) -> None:
        """Starts the pause over, if the job that has just stopped was cancelled."""
        if job_id in self._stopping.get(user_id, ()):
            self._stopping[user_id].remove(job_id)
            self._arm(user_id, now, seconds)

    def lift(self, user_id: int) -> None:
        self.until.pop(user_id, None)
        self._stopping.pop(user_id, None)

    def lift_all(self) -> None:
        self.until.clear()
        self._stopping.clear()

    def expire(self, now: float) -> None:
        if self.until:
            self.until = {user: end for user, end in self.until.items() if end > now}

    def copy(self) -> "CancelPause":
        twin = CancelPause()
        twin.until = dict(self.until)
        twin._stopping = {user: set(jobs) for user, jobs in self._stopping.items()}
        return twin

    def _arm(self, user_id: int, now: float, seconds: float | None) -> None:
        self.until[user_id] = math.inf if seconds is None else now + seconds
