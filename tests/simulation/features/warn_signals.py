"""Jobs that are warned of their time limit, of which some then requeue themselves and exit."""

from dibs.control.jobs import requeue
from tests.simulation.features.feature import Feature


class WarnSignals(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._to_run_again = set()  # the attempts whose own requeue was acknowledged

    def shape(self, options):
        if self._chance.random() < 0.7:
            options |= {"time_limit": 2, "warn_signal": "USR1", "warn_before": 1}
            options["command"][1] = self._chance.choice(("3", "11"))
            options["command"] += ["requeues"] if self._chance.random() < 0.5 else []

    def run_warned(self, run):
        if "requeues" in run.traits and run.attempt == 1:
            self._people.begin(self._requeue_itself(run))

    def check_attempt(self, job, attempt, runs):
        name, run = f"{job.id}.{attempt.number}", runs[0]
        if (job.id, attempt.number) in self._to_run_again:
            self._seen["requeue at a job's own request"] += 1
            if attempt.outcome not in ("requeued", "evicted", "cancelled", "error"):
                self._fail(f"{name} asked to run again, and is stored as {attempt.outcome}")
        if not run or run.handle in self._judge.excused or "error" in attempt.parts[0]:
            return
        if attempt.outcome == "timed_out" and job.asked("warn_signal"):
            self._seen["timeout after a warning"] += 1
            if not any(each and each.was_warned for each in runs):
                self._fail(f"{name} timed out, and was not warned")

    async def _requeue_itself(self, run):
        """As a script's trap does, which then exits with 0."""
        job_id, owner = run.job_id, self._people.owner_of(self._judge.jobs[run.job_id])
        self._judge.requeue_asked(job_id, run.attempt, force=False)
        if await self._people.ask(
            f"{run} requeues itself",
            lambda s: s.do(requeue.requeue, owner, job_id, False, run.attempt, by_job=True),
        ):
            self._to_run_again.add((job_id, run.attempt))
            run.machine.kernel.call_later(0, lambda: run.end("itself", exit_code=0))
