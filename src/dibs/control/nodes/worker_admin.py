"""What admins do to workers: add, drain, resume and remove them, and replace their tokens."""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.nodes import lost_workers
from dibs.control.people.tokens import digest_of
from dibs.control.state.effects import DisconnectWorker
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, NotFound, WrongState
from dibs.model.people import User, check_handle
from dibs.model.states import Outcome
from dibs.model.text import check_labels, check_name, did_you_mean, listing, quote
from dibs.model.worker_protocol import Refused
from dibs.model.workers import TOKEN_PREFIX, Worker


class NewWorker(Struct, forbid_unknown_fields=True):
    name: str
    worker_type: str = "persistent"
    labels: dict[str, str] | None = None


def _find(state: StateView, reference: str) -> Worker:
    """Returns the worker with that id or name."""
    worker = state.workers.get(reference) or state.fleet.worker_named(reference)
    if worker is None or worker.removed:
        names = [each.name for each in state.workers.values() if not each.removed]
        hint = did_you_mean(reference, names) or "; `dibs node list` shows them"
        if state.fleet.is_taken(reference) and worker is None:
            hint = "; that node is not a worker, but `dibs node drain` takes any node"
        raise NotFound(f"there is no worker {quote(reference)}{hint}")
    return worker


def add(
    state: State, caller: User, form: NewWorker, repeat_key: str | None = None
) -> tuple[Worker, str, list[str]]:
    """Adds a worker. Returns it, its token, and warnings. A repeat gives it a new token."""
    name, labels = check_handle("the worker's name", form.name), check_labels(form.labels or {})
    if form.worker_type not in ("persistent", "ephemeral"):
        raise Invalid(f"worker_type must be persistent or ephemeral, not {quote(form.worker_type)}")
    if repeat_key and (made := state.fleet.worker_named(name)) and made.repeat_key == repeat_key:
        return rotate_token(state, caller, made.id)
    if state.fleet.is_taken(name):
        raise WrongState(f"there is a node {quote(name)} already; choose another name")
    token = _new_token(worker_id := f"w{secrets.token_hex(5)}")
    worker = Worker(
        id=worker_id,
        name=name,
        digest=digest_of(token),
        created_at=state.clock.wall(),
        persistent=form.worker_type == "persistent",
        labels=labels,
        repeat_key=repeat_key,
    )
    state.audit(caller, "node.add", name, form.worker_type)
    warnings = []
    if not state.directory.team_mode:
        warnings.append(
            "a personal server listens only on loopback; for a worker on another machine, add a "
            "user and restart it with --host"
        )
    return state.fleet.store(worker), token, warnings


def rotate_token(state: State, caller: User, reference: str) -> tuple[Worker, str, list[str]]:
    """Replaces a worker's token and disconnects the worker. Returns what `add` does.

    Its jobs run on, and are kept if it is back with the new token within the timeout.
    """
    worker = _find(state, reference)
    token = _new_token(worker.id)
    refusal = Refused(
        "this worker's token was replaced; start it again with the new one (a service's by --unit)"
    )
    state.effects.append(DisconnectWorker(worker.id, None, refusal))
    state.audit(caller, "node.rotate_token", worker.name)
    return state.fleet.store(replace(worker, digest=digest_of(token))), token, []


def drain(state: State, caller: User, reference: str, reason: str | None) -> Worker:
    worker = _find(state, reference)
    why = ": ".join(
        filter(None, [f"by {caller.name}", reason and check_name("the reason", reason)])
    )
    state.audit(caller, "node.drain", worker.name, reason or "")
    return state.fleet.store(replace(worker, draining=why, drained_of=()))


def resume(state: State, caller: User, reference: str) -> Worker:
    worker = _find(state, reference)
    state.audit(caller, "node.resume", worker.name)
    return state.fleet.store(replace(worker, draining=None, drained_of=(), failed_launches={}))


def remove(state: State, caller: User, reference: str, force: bool) -> Worker:
    """Removes a worker, and with `force` queues its jobs again.

    If the worker is connected, its jobs are stopped first. If not, they are given up at once.
    """
    worker = _find(state, reference)
    jobs = [state.jobs[job_id] for job_id in state.scheduler.jobs_on(worker.name)]
    connected = state.backends.workers.presence(worker.id).connected
    forced = f"`dibs node remove {worker.name} --force`"
    if jobs and not (force or connected):
        raise WrongState(
            f"{worker.name} is not connected, and may still run {listing([job.id for job in jobs])}"
            f"; once you know that they have stopped, {forced} queues them again"
        )
    if jobs and not force:
        raise WrongState(
            f"{worker.name} runs {listing([job.id for job in jobs])}; drain it and wait, or "
            f"{forced} stops them and queues them again"
        )
    unfetched = [tree.job_id for tree in state.trees.kept_on(worker.id) if tree.is_unfetched]
    if unfetched and not force:
        raise WrongState(
            f"{worker.name} has what {listing(unfetched)} wrote, which has not been fetched; after "
            f"{forced}, dibs cannot reach those files, and leaves them on that machine"
        )
    state.audit(caller, "node.remove", worker.name, listing([job.id for job in jobs]))
    worker, cause = state.fleet.store(replace(worker, removed=True)), f"{worker.name} was removed"
    for job in jobs:
        if not (attempt := job.attempts[-1]).stopping:
            attempt.stopping, attempt.detail = Outcome.LOST, f"lost: {cause}"
            state.stop_replicas(job)
            state.update(job, "stopping", caller.name, cause)
    if not connected:
        lost_workers.give_up(state, worker, cause, fenced=False)
    lost_workers.retire_if_done(state, worker.name)
    return worker


def _new_token(worker_id: str) -> str:
    return f"{TOKEN_PREFIX}{worker_id}_{secrets.token_hex(32)}"
