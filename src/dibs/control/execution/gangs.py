"""Gangs: how the replicas of a job find each other, and how their ends become one."""

from msgspec.structs import replace

from dibs.control.state.live import State
from dibs.control.state.ports import master_port
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.job import SYSTEM, Attempt, JobRecord, live_refs, ref_to
from dibs.model.loopback import is_loopback
from dibs.model.node import Place
from dibs.model.states import Outcome

_LOOPBACK = "127.0.0.1"


def rendezvous(state: State, job: JobRecord, attempt: Attempt) -> list[dict[str, str]]:
    """Returns each rank's variables for finding the others, by PyTorch's and torchrun's names."""
    size, first, gpus = len(attempt.parts), attempt.parts[0], job.spec.request.gpus
    if size == 1 and gpus < 2:
        return [{}]
    first.port = master_port(state, job, attempt)
    if size == 1:  # only torchrun's names, since the plain ones make other tools distribute
        return [{"PET_NPROC_PER_NODE": str(gpus), "PET_MASTER_PORT": str(first.port)}]
    shared = {
        "MASTER_ADDR": _master_address(state, job, attempt),
        "MASTER_PORT": first.port,
        "NNODES": size,
        "NPROC_PER_NODE": gpus or 1,
    }
    return [
        {f"{prefix}{name}": str(value) for prefix in ("", "PET_") for name, value in own.items()}
        for own in (shared | {"NODE_RANK": rank} for rank in range(size))
    ]


def end_replica(
    state: State, job: JobRecord, attempt: Attempt, report: AttemptEnded
) -> AttemptEnded | None:
    """Records a replica's end, and stops the other replicas if it failed.

    Once all have ended, returns the end that decides the attempt's outcome.
    """
    replica = attempt.parts[report.ref.rank]
    replica.end = report
    if _failed(report) and not attempt.stopping:
        replica.first_to_fail = True
        attempt.stopping = Outcome.FAILED
        attempt.detail = f"rank {report.ref.rank} on {replica.node} has failed"
        if live_refs(job, attempt):
            state.stop_replicas(job)
            state.update(job, "stopping", SYSTEM, f"{attempt.detail}, so the others are stopped")
    state.changes.changed_jobs[job.number] = job
    ends = [each.end for each in attempt.parts if each.end]
    if len(ends) == len(attempt.parts):
        _look_past_complaint(attempt)
        return _decisive_end(attempt, ends)
    if any(state.is_unreachable(each) for each in attempt.parts if not each.end):
        allow_for_silence(attempt)
        state.reschedule(job)
    return None


def allow_for_silence(attempt: Attempt) -> None:
    """Frees the GPUs of a gang's ended replicas, while another replica is out of reach.

    A replica that failed is assumed to have failed because of the silent one, and counts as lost.
    """
    silent = next((replica.node for replica in attempt.parts if replica.silent), None)
    for replica in attempt.parts:
        if not replica.end:
            continue
        replica.vacated = True
        if silent and replica.first_to_fail and replica.end.ending is Ending.EXITED:
            detail = f"it failed while {silent} was silent"
            replica.end = replace(replica.end, ending=Ending.LOST, detail=detail)


def _failed(report: AttemptEnded) -> bool:
    was_stopped = report.timed_out or bool(report.memory_stop)
    return report.ending is not Ending.EXITED or report.exit_code != 0 or was_stopped


def _look_past_complaint(attempt: Attempt) -> None:
    """Moves `first_to_fail` from a replica that only complained of its peer to that peer.

    The one at fault often takes longer to exit than the others take to notice.
    """
    first = next((replica for replica in attempt.parts if replica.first_to_fail), None)
    if not (first and first.end and first.end.error_line and first.end.error_line.blames_peer):
        return
    for replica in attempt.parts:
        if (end := replica.end) is None or end.ending is not Ending.EXITED or end.exit_code == 0:
            continue
        line = end.error_line
        if (line and line.is_fatal) or (end.ended_by_itself and not (line and line.blames_peer)):
            first.first_to_fail, replica.first_to_fail = False, True
            return


def _decisive_end(attempt: Attempt, ends: list[AttemptEnded]) -> AttemptEnded:
    """Returns the end that stands for the whole gang.

    A lost replica counts first, since the others fail because of it long before it is noticed.
    """
    if all(end.ending is Ending.UNSTARTED for end in ends):
        return ends[0]
    in_order = [
        *(end for end in ends if end.ending is Ending.LOST),
        *(end for end in ends if end.timed_out),
        # The others may fail of its stop before it has ended.
        *(end for end in ends if end.memory_stop or (end.oom_killed and _failed(end))),
        *(replica.end for replica in attempt.parts if replica.first_to_fail and replica.end),
        *(end for end in ends if end.ending is not Ending.UNSTARTED),
    ]
    end = in_order[0]
    return replace(
        end,
        ending=Ending.LOST if end.ending is Ending.UNSTARTED else end.ending,
        ended_by_itself=all(each.ended_by_itself for each in ends),
        started_at=None,
        ended_at=max((each.ended_at for each in ends if each.ended_at), default=None),
    )


def _master_address(state: StateView, job: JobRecord, attempt: Attempt) -> str:
    """Returns rank 0's address or, on the server's machine, the address that workers dialled."""
    if job.spec.image and (cluster := state.backends.cluster):
        return cluster.address_of(ref_to(job, attempt))
    named = state.fleet.worker_named
    workers = [named(p.node) if p.place is Place.WORKER else None for p in attempt.parts]
    own = workers[0] and workers[0].facts and workers[0].facts.address
    dialled = (state.backends.workers.presence(each.id).server_address for each in workers if each)
    # A server that was reached on loopback shares its machine with the proxy that they dialled.
    proxies = (each.facts.dialled for each in workers if each and each.facts)
    known = (own, *dialled, *proxies)
    return next((str(a) for a in known if a and not is_loopback(str(a))), _LOOPBACK)
