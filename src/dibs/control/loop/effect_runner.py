"""Carries out what is committed. An effect that raises keeps none of the others from running."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dibs.control.drafting.kubernetes import NO_CLUSTER
from dibs.control.execution.dispatch import cloud_launch
from dibs.control.loop.deferred_errors import REDIAL, DeferredError
from dibs.control.state.job_errors import log_cause
from dibs.control.state.live import Effects, State, live_refs
from dibs.model.backend_messages import AttemptRef, CloudLaunch, Launch
from dibs.model.cloud import Remote
from dibs.model.errors import Unavailable
from dibs.model.node import Place
from dibs.model.text import listing

log = logging.getLogger(__name__)


class EffectRunner:
    """Speaks to the back ends for one state. The next turn must take in the `deferred_errors`."""

    def __init__(self, state: State) -> None:
        self._state, self._backends = state, state.backends
        self.deferred_errors: list[DeferredError] = []

    def run(self, effects: Effects) -> None:
        """Carries out a turn's effects, and raises nothing."""
        backends = self._backends
        self._pass_on_settings()
        for greeting in effects.welcomes:
            try:
                backends.workers.greet(greeting)
            except Exception:
                log.exception("cannot welcome %s", greeting.name)
                effects.disconnects.append((greeting.worker_id, greeting.link, REDIAL))
        for launch in effects.launches:
            self._start(launch)
        for cloud_order in effects.cloud_launches:
            self._start(cloud_order)
        for ref in effects.stops:
            with self._for_replica(ref, "stop"):
                backends.stop(ref)
        for ref, seconds in effects.retimings:
            with self._for_replica(ref, "set the time limit of"):
                backends.retime(ref, seconds)
        for check in effects.tree_checks:
            with logging_errors(f"check the files of job {check.job_id}"):
                backends.local.check_tree(check)
        for ref in effects.releases:
            with logging_errors(f"clean up after job {ref.job_id}"):
                backends.release(ref)
        for farewell in effects.disconnects:
            with logging_errors(f"turn away the worker {farewell[0]}"):
                backends.workers.turn_away(*farewell)
        if cloud := backends.cloud:
            # After the stops, so that a cancel in this turn is known before a create is sent.
            for ref in effects.confirmations:
                with self._for_replica(ref, "follow"):
                    cloud.confirm(ref)
            for handle, asked_at in effects.strays:
                with logging_errors("look for a stray prediction"):
                    cloud.look_for_stray(handle, asked_at)
        if effects.erasures:
            with logging_errors("erase the files of deleted jobs"):
                backends.local.erase(effects.erasures)

    def recover(self) -> None:
        """Takes up the attempts that an earlier server left, and repeats its effects on them."""
        state, local, cluster = self._state, self._backends.local, self._backends.cluster
        running = [(job, a) for job in state.jobs.values() if (a := job.running_attempt)]
        replicas = [(ref, a) for job, a in running for ref in live_refs(job, a)]
        replicas = [(ref, a) for ref, a in replicas if ref.handle not in state.foreign_attempts]
        at = {
            place: [(r, a.parts[r.rank]) for r, a in replicas if r.place is place]
            for place in Place
        }
        local.adopt([(ref, part.gpu_uuids) for ref, part in at[Place.LOCAL]])
        if cluster:
            cluster.adopt([ref for ref, _ in at[Place.KUBERNETES]])
        elif pods := [ref.job_id for ref, _ in at[Place.KUBERNETES]]:
            log.error("Pods may be running unwatched (%s): %s", listing(pods), NO_CLUSTER)
        self._pass_on_settings()
        for ref, part in at[Place.WORKER]:
            if worker := state.fleet.worker_named(ref.node):
                self._backends.workers.await_return(worker.id, ref.handle, part.lease)
        for ref, _ in at[Place.CLOUD]:
            self._resume_in_cloud(ref)
        # A time limit may have been edited just before a crash.
        limits = ((ref, state.jobs[ref.job_id].spec.keeper_limit) for ref, _ in at[Place.LOCAL])
        again = Effects(
            stops=[ref for ref, attempt in replicas if attempt.stopping],
            retimings=[(ref, limit) for ref, limit in limits if limit],
            strays=[(handle, stray.usage.started_at) for handle, stray in state.strays.items()],
            erasures=list(state.unerased.items()),
        )
        self.run(again)
        waiting = len(state.jobs) - len(running)
        log.info("took up %d running and %d waiting jobs", len(running), waiting)

    def _pass_on_settings(self) -> None:
        settings = self._state.settings
        times = settings.worker_heartbeat_seconds, settings.worker_timeout_seconds
        self._backends.workers.set_times(*times)
        if cluster := self._backends.cluster:
            cluster.drain_after(settings.drain_after_launch_failures)

    def _start(self, launch: Launch | CloudLaunch) -> None:
        backends = self._backends
        try:
            backends.local.files.set_aside_log(launch.ref)
            if isinstance(launch, Launch):
                backends.start(launch)
            elif backends.cloud:
                backends.cloud.start(launch)
        except Exception as error:
            self._abandon_start(launch.ref, error)

    def _resume_in_cloud(self, ref: AttemptRef) -> None:
        job = self._state.jobs[ref.job_id]
        if cloud := self._backends.cloud:
            try:
                cloud.start(cloud_launch(self._state, job, job.attempts[-1]))
            except Unavailable:
                raise
            except Exception as error:
                self._abandon_start(ref, error)

    def _abandon_start(self, ref: AttemptRef, error: Exception) -> None:
        """Has the back end find out what it holds of a replica whose start broke off.

        Only the back end can tell whether a process began, so the attempt ends by its report.
        """
        cause, backends = log_cause(ref.job_id, "launch", error), self._backends
        self.deferred_errors.append(DeferredError(cause, ref.job_id, ref))
        with logging_errors(f"look for what was started of job {ref.job_id}"):
            if ref.place is Place.WORKER and (worker := self._state.fleet.worker_named(ref.node)):
                backends.workers.turn_away(worker.id, None, REDIAL)
            elif ref.place is Place.KUBERNETES and backends.cluster:
                backends.cluster.adopt([ref])
            elif ref.place is Place.CLOUD and backends.cloud:
                remote = self._state.jobs[ref.job_id].attempts[-1].remote or Remote()
                watch_only = CloudLaunch(
                    ref=ref, model="", training=None, refusal=cause, hf_token=None, remote=remote
                )
                backends.cloud.start(watch_only)

    @contextmanager
    def _for_replica(self, ref: AttemptRef, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.deferred_errors.append(
                DeferredError(log_cause(ref.job_id, doing, error), ref.job_id, ref)
            )


@contextmanager
def logging_errors(doing: str) -> Iterator[None]:
    """Logs whatever the block raises, for work on which no job's outcome depends."""
    try:
        yield
    except Exception:
        log.exception("cannot %s", doing)
