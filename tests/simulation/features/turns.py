"""Jobs of one name that run one at a time."""

from tests.simulation.features.feature import Feature


class Turns(Feature):
    def shape(self, options):
        if self._chance.random() < 0.8:
            options |= {"name": "same", "one_at_a_time": self._chance.random() < 0.8}

    def committed(self, before, added):
        for job in (replica.job for replica in added if replica.job.asked("one_at_a_time")):
            for other in self._judge.jobs.values():
                if _are_namesakes(job, other) and _place(other) < _place(job):
                    self._seen["start after a namesake"] += 1
                    if not other.has_ended:
                        self._fail(f"{job.id} was started before its namesake {other.id} ended")

    def run_began(self, run):
        job = self._judge.jobs[run.job_id]
        for other in self._judge.living() if job.asked("one_at_a_time") else ():
            its = self._judge.jobs[other.job_id]
            takes_turns = its.asked("one_at_a_time") and _are_namesakes(job, its)
            if takes_turns and not {run.handle, other.handle} & self._judge.may_overlap:
                self._fail(f"two namesakes run at once: {other}, and {run}")


def _are_namesakes(job, other):
    is_other = (job.group_id or job.id) != (other.group_id or other.id)
    return is_other and (job.user_id, job.asked("name")) == (other.user_id, other.asked("name"))


def _place(job):
    return job.group_number or job.number
