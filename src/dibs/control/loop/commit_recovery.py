"""A commit that failed may have been made all the same. The reloaded state says whether it was."""

from dibs.control.state.live import Effects, State, live_refs
from dibs.model.backend_messages import AttemptRef
from dibs.model.job import Attempt
from dibs.model.transaction import Changes


def still_due(changes: Changes, effects: Effects, state: State) -> Effects:
    """Those of that commit's effects which the state, as it is stored, calls for.

    Releases, confirmations and greetings come of reports, which are kept and applied again.
    """

    def running(ref: AttemptRef) -> Attempt | None:
        job = state.jobs.get(ref.job_id)
        attempt = job.running_attempt if job else None
        return attempt if job and attempt and ref in live_refs(job, attempt) else None

    def stored(worker_id: str) -> bool:
        key = "worker", worker_id
        return key in changes.records and changes.records[key] == state.workers.get(worker_id)

    return Effects(
        disconnects=[farewell for farewell in effects.disconnects if stored(farewell[0])],
        launches=[launch for launch in effects.launches if running(launch.ref)],
        cloud_launches=[launch for launch in effects.cloud_launches if running(launch.ref)],
        stops=[ref for ref in effects.stops if (attempt := running(ref)) and attempt.stopping],
        retimings=[
            (ref, seconds)
            for ref, seconds in effects.retimings
            if running(ref) and state.jobs[ref.job_id].spec.keeper_limit == seconds
        ],
        strays=[stray for stray in effects.strays if stray[0] in state.strays],
        erasures=[erasure for erasure in effects.erasures if erasure[0] in state.unerased],
    )
