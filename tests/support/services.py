"""The services that the API calls, over a `Rig`, for tests that count their work."""

import asyncio
import sys
from collections import Counter
from contextlib import contextmanager

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.facade import Service
from dibs.model.backend_messages import AttemptEnded, Ending


class Served:
    """A real control loop on a rig's store and back ends. Make it on a running event loop."""

    def __init__(self, rig):
        def backends(report):
            self._report = report
            return rig.state.backends

        self._rig, rig.workers.serve = rig, None
        self.loop = ControlLoop(rig.store, backends, rig.clock, rig.settings)
        self.loop.start()
        self.service = Service(self.loop, "/configs")

    async def end(self, job_id, exit_code=0, **facts):
        """Ends a running job's attempt."""
        ref = self._rig.backend.launches[job_id].ref
        self._report(AttemptEnded(ref=ref, ending=Ending.EXITED, exit_code=exit_code, **facts))
        while job_id in (jobs := self.loop.state.jobs) and _runs(jobs[job_id], ref):
            await asyncio.sleep(0)


def _runs(job, ref):
    return job.running_attempt and job.running_attempt.handle == ref.handle


@contextmanager
def counting_calls():
    """Yields a count, by name, of the Python functions that this thread calls or resumes."""
    calls = Counter()

    def note(frame, event, _):
        if event == "call":
            calls[frame.f_code.co_name] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
