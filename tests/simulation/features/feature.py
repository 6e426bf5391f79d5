"""The moments at which a feature adds to the load, or checks a promise."""


class Feature:
    def __init__(self, world):
        self._world, self._chance, self._fail = world, world.chance, world.timeline.fail
        self._judge, self._people, self._seen = world.judge, world.people, world.judge.seen

    def shape(self, options):
        """Changes the options of a job that is about to be submitted."""

    def errands(self):
        """Returns what people do besides, each with the share of the storm in which it begins."""
        return []

    async def tidy_up(self):
        """Does what people must do, once the faults have stopped, for all jobs to end."""

    def committed(self, before, added):
        """Judges a commit, given the jobs as they were and the replicas that it has added."""

    def run_began(self, run):
        """Judges a replica whose processes have started."""

    def run_warned(self, run):
        """Acts for a replica that has been sent its warn signal."""

    def stop_arrived(self, run):
        """Judges a stop from the server that has reached a replica."""

    def permit_taken(self, job, predecessor):
        """Judges a keeper that is about to start a successor, given the run that it has ended."""

    def successor_locked(self, handle):
        """Notes that the server can no longer withdraw a successor."""

    def successor_withdrawn(self, handle):
        """Judges a recall that has taken a successor from the keeper that had its permit."""

    def successor_claimed(self, predecessor):
        """Notes that a successor's entry is on disk, with the end of that run."""

    def check_attempt(self, job, attempt, runs):
        """Judges an attempt at the end, given its ranks' runs, with None for any that had none."""

    def leftovers(self):
        """Returns what is yet to be removed from the machines, after all jobs have ended."""
        return []
