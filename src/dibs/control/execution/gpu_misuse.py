"""Acts on what a node finds amiss on its GPUs: overuse of a part, trespass and idleness."""

from collections.abc import Collection

from dibs.control.execution import attempts, idle_jobs, interventions
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.backend_messages import GpuFinding, Overuse
from dibs.model.job import JobRecord, Replica
from dibs.model.states import Outcome
from dibs.model.text import listing
from dibs.model.units import UNIT, format_duration, format_size

_IDLE_WARNING_SECONDS = 3600.0
# Idle time is stored once it has grown by this share, or by this long on all the replica's GPUs.
_UNSTORED_SHARE, _UNSTORED_SECONDS = 0.25, 600.0


def take(state: State, finding: GpuFinding) -> None:
    if (found := attempts.running(state, finding.ref)) is None:
        return
    job, attempt = found
    replica = attempt.parts[finding.ref.rank]
    state.gpu_findings.note(finding, state.now())
    _store_idle_time(state, job, replica, finding.idle_gpu_seconds)
    if attempt.stopping:
        return
    if finding.trespassed:
        cards = _name_gpus(state, replica, finding.trespassed)
        cause = (
            f"it computed on {cards}, which it was not given; its programs must leave "
            "CUDA_VISIBLE_DEVICES as dibs sets it"
        )
        interventions.warn(state, job, cause, subject="trespass")
    if finding.overuse:
        _answer_overuse(state, job, replica, finding.overuse)
    if finding.idle:
        _warn_of_idleness(state, job, replica, finding)
        idle_jobs.review(state)


def _store_idle_time(state: State, job: JobRecord, replica: Replica, gpu_seconds: float) -> None:
    stored, gpus = replica.idle_gpu_seconds, len(replica.gpu_uuids) * replica.gpu_amount / UNIT
    if gpu_seconds - stored > min(stored * _UNSTORED_SHARE, gpus * _UNSTORED_SECONDS):
        replica.idle_gpu_seconds = gpu_seconds
        state.touch(job)


def _answer_overuse(state: State, job: JobRecord, replica: Replica, overuse: Overuse) -> None:
    card = _name_gpus(state, replica, replica.gpu_uuids)
    held, promised = format_size(overuse.held), format_size(overuse.promised)
    if held == promised:
        held = f"over {held}"
    if job.spec.booking:
        cause = f"programs outside dibs held {held} of {card}, of which {promised} is booked"
        return interventions.warn(state, job, cause, subject="overuse")
    figures = f"it held {held} of {card}, where its part is {promised}"
    if overuse.must_go:
        cause = f"{figures}, and so took memory that another job was promised"
        interventions.warn(state, job, cause, subject="overuse")  # if it grew too fast to get one
        return interventions.stop(state, job, Outcome.STOPPED, cause)
    cause = f"{figures}; it will be stopped if it takes memory that another job was promised"
    return interventions.warn(state, job, cause, subject="overuse")


def _warn_of_idleness(state: State, job: JobRecord, replica: Replica, finding: GpuFinding) -> None:
    """Warns after an hour or, if the job could be stopped sooner, halfway to that."""
    after, timeout = _IDLE_WARNING_SECONDS, idle_jobs.timeout_of(state, job)
    if timeout and finding.idle.keys() == set(replica.gpu_uuids):
        after = min(after, timeout / 2)
    if idle := {uuid: seconds for uuid, seconds in finding.idle.items() if seconds >= after}:
        lasted = format_duration(round(min(idle.values()), 1))
        cause = f"it left {_name_gpus(state, replica, idle)} idle for {lasted}"
        if timeout:
            cause += (
                f"; once all its GPUs have idled for {format_duration(timeout)}, it is stopped "
                "if another job waits for them"
            )
        interventions.warn(state, job, cause, subject="idle")


def _name_gpus(state: StateView, replica: Replica, uuids: Collection[str]) -> str:
    node = state.scheduler.nodes.get(replica.node, state.fleet.local)
    indices = [device.index for device in node.devices if device.uuid in uuids]
    return f"GPU {listing(indices or list(uuids), most=16)}" + (
        "" if node.local else f" of {node.name}"
    )
