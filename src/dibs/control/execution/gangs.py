"""How the ranks of a job find each other, and how its replicas end as one."""

import ipaddress
from contextlib import suppress

from msgspec.structs import replace

from dibs.control.state.live import State, live_refs, ref_to
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.job import SYSTEM, Attempt, JobRecord
from dibs.model.node import Place
from dibs.model.states import Outcome
from dibs.model.workers import GANG_PORTS

_LOOPBACK = "127.0.0.1"


def rendezvous(state: State, job: JobRecord, attempt: Attempt) -> list[dict[str, str]]:
    """The variables for each rank, under PyTorch's names and under torchrun's."""
    size, first, gpus = len(attempt.parts), attempt.parts[0], job.spec.request.gpus
    if size == 1 and gpus < 2:
        return [{}]
    first.port = _free_port(state, job, attempt)
    if size == 1:  # only torchrun's: other tools take the plain names as a call to distribute
        return [{"PET_NPROC_PER_NODE": str(gpus), "PET_MASTER_PORT": str(first.port)}]
    shared = {
        "MASTER_ADDR": _address(state, job, attempt),
        "MASTER_PORT": first.port,
        "NNODES": size,
    }
    shared["NPROC_PER_NODE"] = gpus or 1
    return [
        {f"{prefix}{name}": str(value) for prefix in ("", "PET_") for name, value in own.items()}
        for own in (shared | {"NODE_RANK": rank} for rank in range(size))
    ]


def end_replica(
    state: State, job: JobRecord, attempt: Attempt, report: AttemptEnded
) -> AttemptEnded | None:
    """When one fails, the others are stopped. Returns the end that decides, once all have ended."""
    part = attempt.parts[report.ref.rank]
    part.end = report
    if _failed(report) and not attempt.stopping:
        part.first_to_fail = True
        attempt.stopping = Outcome.FAILED
        attempt.detail = f"rank {report.ref.rank} on {part.node} has failed"
        if others := live_refs(job, attempt):
            state.effects.stops += others
            state.update(job, "stopping", SYSTEM, f"{attempt.detail}, so the others are stopped")
    state.changes.changed_jobs[job.number] = job
    ends = [each.end for each in attempt.parts if each.end]
    if len(ends) == len(attempt.parts):
        return _decisive(attempt, ends)
    if any(state.is_unreachable(each) for each in attempt.parts if not each.end):
        allow_for_silence(attempt)
        state.reschedule(job)
    return None


def allow_for_silence(attempt: Attempt) -> None:
    """Frees the GPUs of the ranks that have ended, for a gang that has one out of reach.

    A rank that failed is taken to have failed for want of the silent one, which is a loss.
    """
    silent = next((part.node for part in attempt.parts if part.silent), None)
    for part in attempt.parts:
        if not part.end:
            continue
        part.vacated = True
        if silent and part.first_to_fail and part.end.ending is Ending.EXITED:
            detail = f"it failed while {silent} was silent"
            part.end = replace(part.end, ending=Ending.LOST, detail=detail)


def _failed(report: AttemptEnded) -> bool:
    return report.ending is not Ending.EXITED or report.exit_code != 0 or report.timed_out


def _decisive(attempt: Attempt, ends: list[AttemptEnded]) -> AttemptEnded:
    """A node's loss counts first: the others fail for want of it long before it is noticed."""
    if all(end.ending is Ending.UNSTARTED for end in ends):
        return ends[0]
    in_order = [
        *(end for end in ends if end.ending is Ending.LOST),
        *(end for end in ends if end.timed_out),
        *(part.end for part in attempt.parts if part.first_to_fail and part.end),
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


def _address(state: State, job: JobRecord, attempt: Attempt) -> str:
    """Rank 0's own. If that is the server's machine, the one that the others reach it at."""
    if job.spec.image and (cluster := state.backends.cluster):
        return cluster.address_of(ref_to(job, attempt))
    workers = [
        state.fleet.worker_named(p.node) if p.place is Place.WORKER else None for p in attempt.parts
    ]
    own = workers[0] and workers[0].facts and workers[0].facts.address
    dialled = (state.backends.workers.presence(each.id).server_address for each in workers if each)
    # A server that was reached on loopback shares its machine with the proxy that they dialled.
    proxies = (each.facts.dialled for each in workers if each and each.facts)
    known = (own, *dialled, *proxies)
    return next((str(a) for a in known if a and not _is_loopback(str(a))), _LOOPBACK)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def _free_port(state: State, job: JobRecord, attempt: Attempt) -> int:
    """Gangs on other nodes count too, since several workers may share one machine."""
    running = (state.jobs[job_id].running_attempt for job_id in state.scheduler.running)
    first, taken = attempt.parts[0], {other.parts[0].port for other in running if other}
    if first.place is Place.LOCAL:
        taken |= state.backends.local.busy_ports()
    elif worker := state.fleet.worker_named(first.node):
        taken |= state.backends.workers.presence(worker.id).busy_ports
    start = int(job.id, 16) + attempt.number
    ports = (GANG_PORTS[(start + n) % len(GANG_PORTS)] for n in range(len(GANG_PORTS)))
    return next((port for port in ports if port not in taken), GANG_PORTS[0])
