"""One turn of the control loop: take what has piled up, decide, commit, and only then act."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dibs.backends import Backends
from dibs.control import approvals, doubt, elsewhere, inbox, queue_sync
from dibs.control.clock import Clock
from dibs.control.cluster_jobs import NO_CLUSTER
from dibs.control.dispatch import cloud_launch, dispatch
from dibs.control.event_log import log_committed
from dibs.control.notifications import notices
from dibs.control.settle import Settling
from dibs.control.state import Effects, State, live_refs
from dibs.control.tallies import Tallies
from dibs.model.changes import Changes
from dibs.model.errors import DibsError, Unavailable
from dibs.model.job import Job
from dibs.model.launch import Report
from dibs.model.node import Place
from dibs.model.text import listing
from dibs.store import Store

log = logging.getLogger(__name__)

# It must check first and change afterwards: one that raises a DibsError has changed nothing.
Command = Callable[[State], Any]

_RETRY_SECONDS = 1.0


class _Faulty(Exception):
    """A command broke in a way that may have left the state half changed."""

    def __init__(self, command: Command) -> None:
        self.command = command


class Controller:
    """Knows no event loop, so that a test or a simulation can drive it turn by turn."""

    def __init__(
        self, store: Store, backends: Backends, clock: Clock, configured: Mapping[str, Any]
    ) -> None:
        self._store, self._backends, self._clock = store, backends, clock
        self._configured = configured
        self._settling = Settling()
        self._state: State | None = None
        self._reports: list[Report] = []  # kept until what they say is committed
        self._trouble: str | None = None
        self._in_doubt: tuple[Changes, Effects] | None = None  # of a commit that failed
        self.version = 0  # rises with every change that could alter a decision
        self.touched: list[str] = []  # the ids of the jobs that the last turn changed
        self.tallies = Tallies()

    @property
    def is_stuck(self) -> bool:
        """Whether the last turn failed."""
        return self._trouble is not None

    @property
    def state(self) -> State:
        """Between turns, this is exactly what is committed."""
        if self._state is None:
            self._state = State(
                self._store, self._backends, self._clock, self._configured, self._settling.copy()
            )
            self._state.scheduler.backlog.advance(self._state.now())
            self._state.sync_pauses()
        return self._state

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def forget(self) -> None:
        """Has the state loaded again when it is next needed."""
        self._state = None

    def recover(self) -> None:
        running = [(job, a) for job in self.state.jobs.values() if (a := job.running_attempt)]
        local, cluster = self._backends.local, self._backends.cluster
        replicas = [(ref, a) for job, a in running for ref in live_refs(job, a)]
        replicas = [(ref, a) for ref, a in replicas if ref.handle not in self.state.elsewhere]
        at = {
            place: [(r, a.parts[r.rank]) for r, a in replicas if r.place is place]
            for place in Place
        }
        local.adopt([(ref, part.gpu_uuids) for ref, part in at[Place.LOCAL]])
        for ref, _ in at[Place.LOCAL]:
            if limit := self.state.jobs[ref.job_id].spec.keeper_limit:
                local.retime(ref, limit)  # it may have been edited just before a crash
        if cluster:
            cluster.adopt([ref for ref, _ in at[Place.KUBERNETES]])
        elif pods := [ref.job_id for ref, _ in at[Place.KUBERNETES]]:
            log.error("Pods may be running unwatched (%s): %s", listing(pods), NO_CLUSTER)
        self._pass_on_settings()
        for ref, part in at[Place.WORKER]:
            if worker := self.state.fleet.worker_named(ref.node):
                self._backends.workers.await_return(worker.id, ref.handle, part.lease)
        self._resume_cloud([job for job, _ in running if job.spec.cloud])
        for ref, attempt in replicas:
            if attempt.stopping:
                self._backends.stop(ref)
        if self.state.unerased:
            local.erase(list(self.state.unerased.items()))
        waiting = len(self.state.jobs) - len(running)
        log.info("took up %d running and %d waiting jobs", len(running), waiting)

    def turn(self, commands: Sequence[Command] = (), reports: Sequence[Report] = ()) -> list[Any]:
        """Returns each command's result, or the exception that it ended in."""
        self._reports += reports
        self.touched = []
        try:
            return self._turn(commands)
        except _Faulty as fault:
            self._state = None
            log.error("a request failed", exc_info=fault.__cause__)
            others = iter(self.turn([c for c in commands if c is not fault.command]))
            return [fault.__cause__ if c is fault.command else next(others) for c in commands]
        except Exception as error:
            self._state = None
            if self._trouble != str(error):
                self._trouble = str(error)
                log.error("%s; trying again", error, exc_info=not isinstance(error, Unavailable))
            return [error] * len(commands)

    def seconds_to_next_turn(self, poll_seconds: float) -> float | None:
        """When to come back if nothing else happens."""
        state = self._state
        if state is None or self._trouble:
            return _RETRY_SECONDS
        waits = [end - state.now() for end in state.settling.until.values() if end < math.inf]
        if state.approvals:
            waits.append(next(iter(state.approvals.values())).expires_steady - state.now())
        if (hour := state.prerequisites.calendar.seconds_to_next()) is not None:
            waits.append(hour)
        # A budget starts afresh with nothing else happening.
        if state.settings.polling_enabled or state.put_off:
            waits.append(poll_seconds)
        if (change := min(state.scheduler.next_change(), state.fleet.next_rest_end)) < math.inf:
            waits.append(change - state.now())
        return min(waits, default=None)

    def _pass_on_settings(self) -> None:
        settings = self.state.settings
        times = settings.worker_heartbeat_seconds, settings.worker_timeout_seconds
        self._backends.workers.set_times(*times)
        if cluster := self._backends.cluster:
            cluster.drain_after(settings.drain_after_launch_failures)

    def _resume_cloud(self, jobs: Sequence[Job]) -> None:
        state, cloud = self.state, self._backends.cloud
        if cloud:
            for job in jobs:
                cloud.start(cloud_launch(state, job))
            for handle, stray in state.strays.items():
                cloud.look_for_stray(handle, stray.usage.started_at)

    def _turn(self, commands: Sequence[Command]) -> list[Any]:
        state = self.state
        if self._in_doubt:
            (changes, effects), self._in_doubt = self._in_doubt, None
            self.version += 1
            self._act(changes, doubt.still_due(changes, effects, state))
        for report in self._reports:
            inbox.take(state, report)
        approvals.expire(state)
        results = [self._run(command, state) for command in commands]
        elsewhere.end_cancelled(state)
        queue_sync.follow(state)
        began = self._clock.monotonic()
        dispatch(state)
        self.tallies.decisions.add((decided := self._clock.monotonic()) - began)
        notices.follow(state)

        changes, effects = state.changes, state.effects
        if changes:
            self._in_doubt = changes, effects
            self._store.commit(changes)
            self._in_doubt = None
            self.tallies.commits.add(self._clock.monotonic() - decided)
            if self._trouble:
                log.warning("the database takes writes again")
        self.version += bool(changes or self._reports)
        self._trouble = None
        self._reports = []
        self._settling = state.settling.copy()
        state.changes, state.effects = Changes(), Effects()
        self._act(changes, effects)
        self.tallies.count(changes, state.queues)
        log_committed(changes)
        return results

    def _run(self, command: Command, state: State) -> Any:
        try:
            return command(state)
        except Unavailable:
            raise
        except DibsError as error:
            return error
        except Exception as error:
            raise _Faulty(command) from error

    def _act(self, changes: Changes, effects: Effects) -> None:
        local, cloud = self._backends.local, self._backends.cloud
        self._pass_on_settings()
        for greeting in effects.greetings:
            self._backends.workers.greet(greeting)
        for launch in effects.launches:
            local.files.set_aside_log(launch.ref)
            self._backends.start(launch)
        if cloud:
            for cloud_order in effects.cloud_launches:
                local.files.set_aside_log(cloud_order.ref)
                cloud.start(cloud_order)
        for ref in effects.stops:
            self._backends.stop(ref)
        for ref, seconds in effects.retimings:
            self._backends.retime(ref, seconds)
        for check in effects.tree_checks:
            local.check_tree(check)
        for ref in effects.releases:
            self._backends.release(ref)
        for farewell in effects.farewells:
            self._backends.workers.turn_away(*farewell)
        if cloud:
            # After the stops, so that a cancel in this turn is known before a create is sent.
            for ref in effects.confirmations:
                cloud.confirm(ref)
            for handle, asked_at in effects.strays:
                cloud.look_for_stray(handle, asked_at)
        if effects.erasures:
            local.erase(effects.erasures)
        changed = (*changes.new_jobs.values(), *changes.changed_jobs.values())
        self.touched += [job.id for job in (*changed, *changes.deleted_jobs)]
