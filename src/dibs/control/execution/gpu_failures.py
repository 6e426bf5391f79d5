"""Rests a GPU on which unrelated jobs keep failing fast, before the whole backlog fails on it.

Jobs mostly fail for their owners' mistakes, and those must not take a sound card away. So a run of
failures only makes a card the last choice. It is rested when no single mistake explains them.
"""

import logging
import signal

from msgspec.structs import replace

from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import NotFound
from dibs.model.job import Attempt, JobRecord, Replica
from dibs.model.node import FastFailure, GpuHealth, Place
from dibs.model.people import User
from dibs.model.states import Outcome
from dibs.model.text import did_you_mean, quote
from dibs.model.units import format_duration

log = logging.getLogger(__name__)

# Long enough for a trainer to load its libraries and reach its first CUDA call.
_FAST_SECONDS = 120
_REMEMBERED_SECONDS, _MOST_REMEMBERED = 3600, 50
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 600, 86400
# The exit codes of a usage error, and of a shell's "cannot run it" and "not found".
_EXIT_CODES_OF_TYPOS = (2, 126, 127)
# The signals of a crash. Any other signal comes from a person, or from lack of memory.
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
# A job submitted this long after its owner's last one failed is another try at the same thing.
_REACTION_SECONDS = 5
# One person's failures on two cards within this time are taken for one mistake.
_MISTAKE_SECONDS = 600


def after_attempt(state: State, job: JobRecord, attempt: Attempt, rank: int) -> None:
    """Updates the health of an ended attempt's GPUs. `rank` is the replica that decided its end."""
    # A Pod's GPUs are made up: the kubelet chooses the real ones.
    if not attempt.gpu_uuids or not _picks_gpus(state, attempt.parts[rank].place):
        return
    fast = (attempt.ended_at or attempt.started_at) - attempt.started_at < _FAST_SECONDS
    if attempt.outcome is Outcome.COMPLETED or not fast:
        for uuid in attempt.gpu_uuids:
            if health := state.gpu_health.get(uuid):
                state.fleet.set_gpu_health(uuid, GpuHealth(dismissed_xid=health.dismissed_xid))
    elif attempt.outcome is Outcome.FAILED and _could_be_the_card(attempt):
        replica = attempt.parts[rank]
        if not _was_outlived(state, job, attempt, replica):
            _count_failure(state, job, replica)


def resume(state: State, caller: User, name: str, index: int) -> str | None:
    """Ends a GPU's rest, and dismisses its Xid. Returns the fault that it still has, if any."""
    if name not in (nodes := state.scheduler.nodes):
        hint = did_you_mean(name, nodes) or "; `dibs node list` shows them"
        raise NotFound(f"there is no node {quote(name)}{hint}")
    device = next((d for d in nodes[name].devices if d.index == index), None)
    if device is None:
        raise NotFound(f"{name} has no GPU {index}")
    state.audit(caller, "node.resume", name, f"GPU {index}")
    state.fleet.set_gpu_health(device.uuid, GpuHealth(dismissed_xid=device.xid))
    return next(d.fault for d in nodes[name].devices if d.index == index)


def _could_be_the_card(attempt: Attempt) -> bool:
    if attempt.signal is not None:
        return attempt.signal in _CRASH_SIGNALS
    return attempt.exit_code not in _EXIT_CODES_OF_TYPOS


def _was_outlived(state: State, job: JobRecord, attempt: Attempt, replica: Replica) -> bool:
    """Whether a job that began no later than this attempt still runs on the card that they share.

    The card then works, and the attempt more likely lacked memory. On a broken card the sharers
    fail in the order of their starts, so their failures still count.
    """
    holders = state.scheduler.gpu_holders(state.fleet.node_of(replica))
    neighbours = {other for uuid in replica.gpu_uuids for other in holders.get(uuid, ())} - {job.id}
    running = (state.jobs[other].running_attempt for other in neighbours if other in state.jobs)
    return any(other and other.started_steady <= attempt.started_steady for other in running)


def _count_failure(state: State, job: JobRecord, replica: Replica) -> None:
    if not (most := state.settings.drain_after_launch_failures):
        return
    now = state.now()
    same_mistake_since = now - _MISTAKE_SECONDS
    other_gpus = {
        uuid: health
        for uuid, health in state.gpu_health.items()
        if uuid not in replica.gpu_uuids
        and job.user_id in _owners(_failures_since(health, same_mistake_since))
    }
    for uuid, health in other_gpus.items():
        # This person's jobs fail wherever they run, so they prove nothing against that card.
        if health.rest and _owners(health.failures) == {job.user_id}:
            lifted = replace(health, rest=None, rest_until=None, rests=health.rests - 1)
            state.fleet.set_gpu_health(uuid, lifted)
    for uuid in replica.gpu_uuids:
        health = state.gpu_health.get(uuid, GpuHealth())
        if health.rest:  # the job shared the card with the one whose failure began that rest
            continue
        earlier = _failures_since(health, now - _REMEMBERED_SECONDS)[-max(most, _MOST_REMEMBERED) :]
        failures = (*earlier, _failure_of(job, earlier, now, state.clock.wall()))
        health = replace(health, failures=failures)
        kinds = len({failure.kind for failure in failures})
        owner_explains = bool(other_gpus) and _owners(failures) == {job.user_id}
        if kinds >= most and not owner_explains and _has_other_gpu(state, replica):
            health = _rested(health, kinds, job, now)
            log.warning("%s of %s: %s", uuid, replica.node, health.rest)
        state.fleet.set_gpu_health(uuid, replace(health, suspect=len(failures) >= most))


def _failure_of(
    job: JobRecord, earlier: tuple[FastFailure, ...], now: float, wall: float
) -> FastFailure:
    """Returns the record of a job's fast failure.

    If the job was submitted after its owner's last failure on this GPU, it is probably another try
    at the same thing, and gets that failure's kind.
    """
    spec = job.spec
    program = str(job.user_id), spec.snapshot_of or spec.cwd, *spec.command[:1]
    kind = job.group_id or "\n".join(program)
    last = next((each for each in reversed(earlier) if each.user_id == job.user_id), None)
    if last and wall - job.queued_at < now - last.at - _REACTION_SECONDS:
        kind = last.kind
    return FastFailure(job.user_id, kind, now)


def _rested(health: GpuHealth, kinds: int, job: JobRecord, now: float) -> GpuHealth:
    seconds = min(_FIRST_REST_SECONDS * 2**health.rests, _LONGEST_REST_SECONDS)
    # Everyone can read this text, so it names the job but not why the job failed.
    why = (
        f"rested for {format_duration(seconds)}: {kinds} unlike jobs in a row failed fast on it; "
        f"the last was {job.id}"
    )
    return replace(health, rest=why, rest_until=now + seconds, rests=health.rests + 1)


def _failures_since(health: GpuHealth, moment: float) -> tuple[FastFailure, ...]:
    return tuple(each for each in health.failures if each.at > moment)


def _owners(failures: tuple[FastFailure, ...]) -> set[int]:
    return {failure.user_id for failure in failures}


def _has_other_gpu(state: StateView, replica: Replica) -> bool:
    """Whether any GPU but the replica's own is left to run jobs on."""
    return any(
        not device.fault and device.uuid not in replica.gpu_uuids
        for node in state.scheduler.nodes.values()
        if not node.closed and _picks_gpus(state, node.place)
        for device in node.devices
    )


def _picks_gpus(state: StateView, place: Place) -> bool:
    return state.backends.capabilities(place).picks_gpus
