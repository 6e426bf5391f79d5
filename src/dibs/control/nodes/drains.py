"""What admins do to take nodes and cards from the queue, now or at a stated time, and give back."""

import math

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.execution import advance_bookings, gpu_failures, interruptions
from dibs.control.nodes import worker_admin
from dibs.control.state.closures import in_order
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, NotFound, Rejected, WrongState
from dibs.model.job import JobRecord
from dibs.model.maintenance import Card, Drain, NodeKey
from dibs.model.node import Place
from dibs.model.options import naming
from dibs.model.people import User
from dibs.model.start_times import Moment, read_future_moment, read_zone
from dibs.model.text import check_name, did_you_mean, listing, quote
from dibs.model.units import parse_duration, unit_warnings

_MOST_DRAINS = 1000


class Which(Struct, forbid_unknown_fields=True):
    """The nodes that are meant: `node`, perhaps with one `gpu`, or `all`."""

    node: str | None = None
    all: bool = False
    gpu: int | None = None


class NewDrain(Which):
    """With `at`, a maintenance window. Without, running jobs finish. `duration` ends either."""

    at: str | None = None
    duration: int | float | str | None = None
    timezone: str | None = None
    reason: str | None = None


class Resumption(Which):
    """What to resume. With `id`, only that drain is ended or called off."""

    id: int | None = None


class Drained(Struct, frozen=True):
    node: str | None
    drain: Drain | None  # None for a worker's plain drain, which the worker's record holds
    interrupted: list[JobRecord]
    warnings: list[str]


class Resumed(Struct, frozen=True):
    node: str | None
    ended: list[Drain]
    left: list[Drain]


def drain(state: State, caller: User, form: NewDrain, repeat_key: str | None = None) -> Drained:
    name, card = _resolve(state, form)
    # A repeat keeps the times of its first try, since one such as +2h has moved on.
    tries = (d for d in state.closures.drains.values() if repeat_key and d.repeat_key == repeat_key)
    first = next(tries, None)
    starts, ends = (first.starts, first.ends) if first else _read_span(form, state.clock.wall())
    reason = form.reason and check_name("the reason", form.reason)
    if name and state.fleet.worker_named(name) and not (card or starts or ends):
        worker_admin.drain(state, caller, name, reason)
        return Drained(name, None, [], [])
    closures, key = state.closures, state.closures.key_of(name) if name else None
    # A repeated request makes no second drain, and a new plain drain replaces the last.
    for old in list(closures.drains.values()):
        same_time = old.starts == starts and (starts is None or old.ends == ends)
        if same_time and (old.node, old.card) == (key, card):
            number = old.id
            break
    else:
        if len(closures.drains) >= _MOST_DRAINS:
            raise Rejected(f"there are {_MOST_DRAINS:,} drains already; resume some, or use --all")
        number = state.next_id("drain")
    zone = form.timezone or "UTC"
    made = Drain(
        id=number, node=key, card=card, starts=starts, ends=ends, zone=zone, by=caller.name,
        reason=reason or None, repeat_key=repeat_key,
    )  # fmt: skip
    closures.drains.put(made.id, made)
    closures.publish(state.scheduler)
    state.audit(caller, "node.drain", name or "all nodes", _for_audit(state, made))
    what = closures.describe(made)
    stops = ((job, interruptions.of(state, job)) for job in state.running_jobs())
    interrupted = [job for job, stop in stops if stop and stop.blackout.what == what]
    warnings = unit_warnings("the duration", form.duration) + _warnings(interrupted)
    return Drained(name, made, interrupted, warnings + advance_bookings.move_all(state))


def resume(state: State, caller: User, form: Resumption) -> Resumed:
    """Ends the drains that are in force. If nothing is, calls off the next window instead.

    A node's own drains go before those of its cards, so that a bad card outlasts a reboot.
    """
    closures = state.closures
    if form.id is not None and not (form.node or form.all):
        form = replace(form, all=True)
    name, card = _resolve(state, form)
    drains = closures.drains_of(name) if name else in_order(closures.drains.values())
    drains = [each for each in drains if not card or (each.card and each.card.uuid == card.uuid)]
    if form.id is not None:
        chosen = [each for each in drains if each.id == form.id]
        if not chosen:
            whose = f" of {name}" if name else ""
            raise NotFound(f"there is no drain {form.id}{whose}; `dibs node list` shows them")
    else:
        chosen = _to_end(drains, state.clock.wall(), _resume_others(state, caller, name, card))
    for each in chosen:
        state.audit(caller, "node.resume", name or "all nodes", _for_audit(state, each))
        if name and each.node is None:
            resumed = (*each.resumed, closures.key_of(name))
            closures.drains.put(each.id, replace(each, resumed=resumed))
        else:
            closures.drains.remove(each.id)
    closures.publish(state.scheduler)
    left = closures.drains_of(name) if name else in_order(closures.drains.values())
    return Resumed(name, chosen, left)


def _resume_others(state: State, caller: User, name: str | None, card: Card | None) -> bool:
    """Ends a card's rest, or workers' own drains. Returns whether any was out of use for that."""
    if name and card:
        device = next(d for d in state.scheduler.nodes[name].devices if d.uuid == card.uuid)
        gpu_failures.resume(state, caller, name, card.index)
        return bool(device.fault)
    workers = [w for w in state.workers.values() if not w.removed and name in (None, w.name)]
    for worker in workers:
        if worker.draining or name:
            worker_admin.resume(state, caller, worker.id)
    return any(worker.draining for worker in workers)


def _to_end(drains: list[Drain], now: float, has_resumed: bool) -> list[Drain]:
    in_force = [each for each in drains if each.is_in_force(now)]
    of_nodes = [each for each in in_force if not each.card]
    if of_nodes or (has_resumed and not all(each.card for each in drains)):
        return of_nodes
    return in_force if in_force or has_resumed else drains[:1]


def _resolve(state: StateView, form: Which) -> tuple[str | None, Card | None]:
    """Returns the node's name, or None for all, and the card."""
    if (form.node is None) != form.all:
        raise Invalid("name one node, or all of them (--all)")
    if form.node is None:
        if form.gpu is not None:
            raise Invalid("a GPU belongs to one node, so name that in place of all")
        return None, None
    nodes, name = state.scheduler.nodes, form.node
    if worker := state.workers.get(name) or state.fleet.worker_named(name):
        name = worker.name
    # A cluster's node may be gone for the very maintenance that it was drained for.
    away = NodeKey(Place.KUBERNETES, name) in (d.node for d in state.closures.drains.values())
    if (worker and worker.removed) or not (worker or name in nodes or away):
        known = {*nodes, *(each.name for each in state.workers.values() if not each.removed)}
        hint = did_you_mean(name, sorted(known - {name})) or "; `dibs node list` shows them"
        raise NotFound(f"there is no node {quote(name)}{hint}")
    if form.gpu is None:
        return name, None
    node = nodes.get(name)
    if node and not state.backends.capabilities(node.place).picks_gpus:
        raise WrongState(f"Kubernetes chooses the GPUs of {name}, so drain the whole node")
    devices = node.devices if node else ()
    if (device := next((d for d in devices if d.index == form.gpu), None)) is None:
        has = listing([each.index for each in devices], most=16) or "none"
        raise NotFound(f"{name} has no GPU {form.gpu}; it has {has}")
    return name, Card(device.uuid, device.index)


def _read_span(form: NewDrain, now: float) -> tuple[float | None, float | None]:
    if form.timezone is not None:
        read_zone(form.timezone)
    starts = ends = None
    if form.at is not None:
        with naming("at"):
            moment = read_future_moment(form.at, form.timezone, now)
        starts = moment.at
    if form.duration is not None:
        with naming("duration"):
            if not (seconds := parse_duration(form.duration)):
                raise Invalid("a drain must last longer than 0s")
        ends = starts + seconds if starts else float(math.ceil(now + seconds))
        if ends <= now:
            raise Invalid(f"that window is in the past: it ended on {Moment(ends, moment.zone)}")
    return starts, ends


def _for_audit(state: StateView, made: Drain) -> str:
    card = f", GPU {made.card.index}" if made.card else ""
    return f"drain {made.id}{card}: {state.closures.describe(made)}"


def _warnings(interrupted: list[JobRecord]) -> list[str]:
    fates: dict[str, list[str]] = {}
    for job in interrupted:
        if job.spec.booking:
            fate = "these bookings will be ended"
        elif not job.spec.preemptible:
            fate = "these jobs will be stopped and queued again, in spite of --no-preempt"
        elif job.spec.own_time_limit:
            fate = "these jobs will be stopped before their time limits, and queued again"
        else:
            fate = "these jobs have no time limit, and will be stopped and queued again"
        fates.setdefault(fate, []).append(f"{job.id} of {job.user}")
    return [f"{fate}: {listing(jobs, most=16)}" for fate, jobs in fates.items()]
