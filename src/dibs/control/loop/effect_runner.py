"""Carries out what is committed. An effect that raises keeps none of the others from running."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from dibs.backends.protocol import RunningReplica
from dibs.control.drafting.kubernetes import NO_CLUSTER
from dibs.control.execution.dispatch import cloud_launch
from dibs.control.loop.deferred_errors import DeferredError
from dibs.control.state import effects
from dibs.control.state.effects import RUN_ORDER, Effect, ReplicaEffect, StartReplica
from dibs.control.state.job_errors import log_cause
from dibs.control.state.live import State
from dibs.model.backend_messages import AttemptRef, Holding
from dibs.model.errors import Unavailable
from dibs.model.job import holding_of, live_refs
from dibs.model.node import Place
from dibs.model.text import listing

log = logging.getLogger(__name__)


class EffectRunner:
    """Speaks to the back ends for one state. The next turn must take the errors returned."""

    def __init__(self, state: State) -> None:
        self._state, self._backends = state, state.backends
        self._errors: list[DeferredError] = []

    def run(self, due: Iterable[Effect]) -> list[DeferredError]:
        """Carries out a turn's effects, and raises nothing."""
        for effect in sorted(due, key=lambda effect: RUN_ORDER.index(type(effect))):
            try:
                effect.run(self._backends)
            except Exception as error:
                if isinstance(effect, StartReplica):
                    self._recover_start(effect.ref, error)
                elif isinstance(effect, ReplicaEffect):
                    self._fail_later(effect.ref, effect.doing, error)
                else:
                    ref = getattr(effect, "ref", None)
                    log.exception("%scannot %s", f"job {ref.job_id}: " if ref else "", effect.doing)
        return self._errors

    def recover(self) -> list[DeferredError]:
        """Takes up the attempts that an earlier server left, and repeats its effects on them."""
        state, backends = self._state, self._backends
        running = [job for job in state.jobs.values() if job.running_attempt]
        refs = [ref for job in running for ref in live_refs(job, job.attempts[-1])]
        refs = [ref for ref in refs if ref.handle not in state.foreign_attempts]
        effects.ConfigureBackends(state.settings).run(backends)
        replicas = [*map(self._replica, refs), *self._started_successors()]
        for place in Place:
            backends.at(place).adopt([each for each in replicas if each.ref.place is place])
        pods = [ref.job_id for ref in refs if ref.place is Place.KUBERNETES]
        if pods and not backends.cluster:
            log.error("Pods may be running unwatched (%s): %s", listing(pods), NO_CLUSTER)
        again: list[Effect] = []
        for ref in refs:
            job = state.jobs[ref.job_id]
            if ref.place is Place.CLOUD:
                self._resume_in_cloud(ref)
            if job.attempts[-1].stopping:
                again.append(effects.StopReplica(ref))
            # A time limit may have been edited just before a crash. A welcome carries a worker's.
            if ref.place is Place.LOCAL and (limit := job.keeper_limit):
                again.append(effects.RetimeReplica(ref, limit))
        for handle, stray in state.strays.items():
            again.append(effects.LookForStray(handle, stray.usage.started_at))
        if state.unerased:
            again.append(effects.EraseFiles(list(state.unerased.items())))
        self.run(again)
        waiting = len(state.jobs) - len(running)
        log.info("took up %d running and %d waiting jobs", len(running), waiting)
        return self._errors

    def _started_successors(self) -> list[RunningReplica]:
        """Recalls an earlier server's successors. The first turn stores those that have started."""
        node, lineup = self._state.fleet.local.name, self._backends.lineup
        offered = self._state.successors.offered.items()
        refs = [AttemptRef(job_id, 1, handle, node=node) for job_id, handle in offered]
        started = lineup.recover(refs) if lineup else []
        return [RunningReplica(ref, Holding(), None, None, None) for ref in started]

    def _replica(self, ref: AttemptRef) -> RunningReplica:
        job = self._state.jobs[ref.job_id]
        attempt = job.attempts[-1]
        replica, worker = attempt.parts[ref.rank], self._state.fleet.worker_named(ref.node)
        worker_id = worker.id if worker else None
        return RunningReplica(
            ref, holding_of(job, replica), replica.lease, worker_id, attempt.remote
        )

    def _resume_in_cloud(self, ref: AttemptRef) -> None:
        job = self._state.jobs[ref.job_id]
        if cloud := self._backends.cloud:
            try:
                cloud.start(cloud_launch(self._state, job, job.attempts[-1]))
            except Unavailable:
                raise
            except Exception as error:
                self._recover_start(ref, error)

    def _recover_start(self, ref: AttemptRef, error: Exception) -> None:
        """Fails a job whose start raised. Only its back end can tell whether a process began."""
        cause = self._fail_later(ref, StartReplica.doing, error)
        with logging_errors(f"look for what was started of job {ref.job_id}"):
            self._backends.at(ref.place).recover_start(self._replica(ref), cause)

    def _fail_later(self, ref: AttemptRef, doing: str, error: Exception) -> str:
        cause = log_cause(ref.job_id, doing, error)
        self._errors.append(DeferredError(cause, ref.job_id, ref))
        return cause


@contextmanager
def logging_errors(doing: str) -> Iterator[None]:
    """Logs whatever the block raises, for work on which no job's outcome depends."""
    try:
        yield
    except Exception:
        log.exception("cannot %s", doing)
