"""What a turn does outside the database, once its changes are committed and not before."""

from typing import ClassVar

from msgspec import Struct

from dibs.backends.protocol import REDIAL, Backends, Greeting
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef, CloudLaunch, Launch, TreeCheck
from dibs.model.job import JobRecord, live_refs
from dibs.model.node import Place
from dibs.model.settings import Settings
from dibs.model.transaction import Changes
from dibs.model.worker_protocol import Dismissed, Refused


class Effect(Struct):
    doing: ClassVar[str]  # for an error: "cannot ..."

    def run(self, backends: Backends) -> None:
        raise NotImplementedError

    def still_due(self, state: StateView, changes: Changes) -> bool:
        """Returns whether the state, as loaded after a commit in doubt, calls for this effect.

        The default is for an effect that answers a report, which is kept and handled again.
        """
        return False


class ReplicaEffect(Effect):
    """An effect on one replica. If it raises, the next turn fails that replica's job."""

    ref: AttemptRef

    def running_job(self, state: StateView) -> JobRecord | None:
        """Returns the replica's job, if the replica still runs."""
        job = state.jobs.get(self.ref.job_id)
        attempt = job.running_attempt if job else None
        return job if job and attempt and self.ref in live_refs(job, attempt) else None


class ConfigureBackends(Effect):
    doing = "pass the settings on to the back ends"
    settings: Settings

    def run(self, backends: Backends) -> None:
        for place in Place:
            backends.at(place).configure(self.settings)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        return self.settings == state.settings


class WelcomeWorker(Effect):
    doing = "welcome a worker"
    greeting: Greeting

    def run(self, backends: Backends) -> None:
        try:
            backends.workers.greet(self.greeting)
        except Exception:
            backends.workers.turn_away(self.greeting.worker_id, self.greeting.link, REDIAL)
            raise


class StartReplica(ReplicaEffect):
    doing = "launch"
    launch: Launch | CloudLaunch

    def run(self, backends: Backends) -> None:
        backends.files.set_aside_log(self.ref)
        backends.at(self.ref.place).start(self.launch)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        return self.running_job(state) is not None


class StopReplica(ReplicaEffect):
    doing = "stop"

    def run(self, backends: Backends) -> None:
        backends.at(self.ref.place).stop(self.ref)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        job = self.running_job(state)
        return bool(job and job.attempts[-1].stopping)


class RetimeReplica(ReplicaEffect):
    doing = "set the time limit of"
    seconds: float

    def run(self, backends: Backends) -> None:
        backends.at(self.ref.place).retime(self.ref, self.seconds)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        job = self.running_job(state)
        return bool(job and job.keeper_limit == self.seconds)


class OfferSuccessors(Effect):
    doing = "line up the next jobs"
    order: list[str]  # handles, as the predecessors are
    launches: list[Launch]  # of those that are new
    predecessors: list[str]
    deadline: float  # on the monotonic clock

    def run(self, backends: Backends) -> None:
        if backends.lineup:
            backends.lineup.offer(self.order, self.launches, self.predecessors, self.deadline)


class ExtendLineup(Effect):
    doing = "line up the next jobs"
    launches: list[Launch]

    def run(self, backends: Backends) -> None:
        if backends.lineup:
            backends.lineup.extend(self.launches)


class CheckTree(Effect):
    doing = "check a job's work tree"
    ref: AttemptRef
    check: TreeCheck

    def run(self, backends: Backends) -> None:
        backends.local.check_tree(self.check)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        job = state.jobs.get(self.ref.job_id)
        return bool(job and job.attempts and job.attempts[-1].handle == self.ref.handle)


class ReleaseReplica(Effect):
    doing = "clean up after a job"
    ref: AttemptRef

    def run(self, backends: Backends) -> None:
        backends.at(self.ref.place).release(self.ref)


class DisconnectWorker(Effect):
    doing = "turn away a worker"
    worker_id: str
    link: int | None  # None for whichever connection it has
    why: Dismissed | Refused

    def run(self, backends: Backends) -> None:
        backends.workers.turn_away(self.worker_id, self.link, self.why)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        key = "worker", self.worker_id
        return key in changes.records and changes.records[key] == state.workers.get(self.worker_id)


class ConfirmProgress(ReplicaEffect):
    doing = "follow"

    def run(self, backends: Backends) -> None:
        if backends.cloud:
            backends.cloud.confirm(self.ref)


class LookForStray(Effect):
    doing = "look for a stray prediction"
    handle: str
    asked_at: float  # when its creation was asked for

    def run(self, backends: Backends) -> None:
        if backends.cloud:
            backends.cloud.look_for_stray(self.handle, self.asked_at)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        return self.handle in state.strays


class EraseFiles(Effect):
    doing = "erase the files of deleted jobs"
    jobs: list[tuple[str, int]]  # each one's id, and its number of attempts

    def run(self, backends: Backends) -> None:
        backends.local.erase(self.jobs)

    def still_due(self, state: StateView, changes: Changes) -> bool:
        return all(job_id in state.unerased for job_id, _ in self.jobs)


# Effects run in the order of their classes here. A worker is welcomed before it gets an order, and
# disconnected after its last. A stop precedes a confirmation, which could create a prediction.
RUN_ORDER = (
    *(ConfigureBackends, WelcomeWorker, StartReplica, StopReplica, RetimeReplica, CheckTree),
    *(OfferSuccessors, ExtendLineup, ReleaseReplica, DisconnectWorker, ConfirmProgress),
    *(LookForStray, EraseFiles),
)
