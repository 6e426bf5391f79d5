"""Slices of one or two jobs, with which every change to a group is a bulk change."""

from dibs.control.state.bulk import steps
from dibs.model.bulk_changes import CHANGE_RECORD, SLICE_RECORD
from tests.simulation.features.feature import Feature


def jobs_in_slices(judge):
    """Returns the ids of the jobs that a stored change has yet to reach."""
    changes = judge.records(CHANGE_RECORD)
    return {
        job_id
        for key, part in judge.records(SLICE_RECORD).items()
        if key.partition(".")[0] in changes
        for job_id in part.get("job_ids", ())
    }


class Slices(Feature):
    def __init__(self, world):
        super().__init__(world)
        steps.SLICE_JOBS = self._chance.choice((1, 2))
        self._awaiting = set()  # the jobs that were in slices after the last commit

    def shape(self, options):
        if not options.keys() & {"nodes", "interactive"} and self._chance.random() < 0.6:
            options |= {"array": "1-4", "max_parallel": self._chance.choice((None, 1, 2))}
            options["command"][1] = self._chance.choice("01")

    def committed(self, before, added):
        was_awaiting, self._awaiting = self._awaiting, jobs_in_slices(self._judge)
        self._seen["commit during a bulk change"] += bool(self._judge.records(CHANGE_RECORD))
        for replica in added:
            if replica.job.id in was_awaiting & self._awaiting:
                self._fail(f"{replica.job.id} was started before a stored change reached it")

    def leftovers(self):
        return [*self._judge.records(CHANGE_RECORD), *self._judge.records(SLICE_RECORD)]

    def check_attempt(self, job, attempt, runs):
        members = [each for each in self._judge.jobs.values() if each.group_id == job.group_id]
        if job.group_id and len([each for each in members if not each.retry_of]) < 3:
            self._fail(f"only a part of {job.group_id} was ever added")
