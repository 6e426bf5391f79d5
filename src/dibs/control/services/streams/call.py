"""One client's stream, with the steps of which each kind's handler is made."""

from collections.abc import Callable
from functools import cached_property

from dibs.control.jobs import lookup
from dibs.control.loop.runner import ControlLoop
from dibs.control.people.trust_checks import refuse_entering, refuse_new_command
from dibs.control.permissions import changeable, require_submitter
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Invalid, NotFound, Unavailable, WrongState
from dibs.model.frames import Channel, json_frame
from dibs.model.job import JobRecord, ref_to
from dibs.model.people import User
from dibs.model.streams import Stream, StreamOpening, StreamRequest


class StreamCall:
    """A handler finds its job or replica, audits, accepts, and then relays or serves `stream`."""

    def __init__(
        self, loop: ControlLoop, caller: User, opening: StreamOpening, stream: Stream
    ) -> None:
        self.loop, self.caller, self.opening, self.stream = loop, caller, opening, stream
        self._checks: list[Callable[[StateView], None]] = []

    @cached_property
    def job(self) -> JobRecord:
        """The job that the client names, in any state, if the caller owns it or is an admin."""
        if self.opening.job is None:
            raise Invalid("this kind of stream needs a job")
        job = lookup.resolve_job(self.loop.state, self.caller, self.opening.job, to_change=True)
        return changeable(self.caller, job)

    def running_replica(self) -> AttemptRef:
        """Returns the replica that the client names, if it runs and the caller may enter it."""
        job, rank = self.job, self.opening.rank
        self.require_submitter()
        if job.spec.cloud:
            raise Invalid(f"job {job.id} is a cloud job, and nothing reaches into those")
        if not 0 <= rank < job.spec.replicas:
            raise NotFound(f"job {job.id} has no rank {rank}; its last is {job.spec.replicas - 1}")
        if (attempt := job.running_attempt) is None:
            raise WrongState(f"job {job.id} is not running; it is {job.status}")
        if attempt.parts[rank].end:
            raise WrongState(f"rank {rank} of job {job.id} has ended")
        ref = ref_to(job, attempt, rank)
        self.require_trust(ref)
        if ref.handle in self.loop.state.foreign_attempts:
            raise Unavailable(
                f"job {job.id} runs on {ref.node}, whose server is not the active one"
            )
        self.require_reach(ref)
        return ref

    def require_trust(self, ref: AttemptRef) -> None:
        """Refuses an admin who would gain an account that does not trust them, now or later."""
        job = self.job
        self._require(lambda state: refuse_entering(state, self.caller, job, ref))

    def require_account(self, ref: AttemptRef) -> None:
        """Refuses an owner who has lost the account that the replica runs as, now or later."""
        job = self.job
        self._require(lambda state: refuse_new_command(state, self.caller, job, ref))

    def require_submitter(self) -> None:
        """Refuses a caller who may not run code, now or later."""
        self._require(lambda state: require_submitter(self.caller, state.settings))

    def require_reach(self, ref: AttemptRef) -> None:
        if not self.loop.backends.at(ref.place).is_in_reach(ref):
            raise Unavailable(f"the worker {ref.node} is not connected")

    async def audit(self, action: str, detail: str) -> None:
        """Writes an entry about the job in the audit log, and returns once it is committed."""
        target, detail = f"job {self.job.id}", f"of {self.job.user}: {detail}"
        await self.loop.do(lambda state: state.audit(self.caller, action, target, detail))

    async def accept(self, **facts: object) -> None:
        """Tells the client that its stream is open, which must come before any other frame."""
        await self.stream.send(json_frame(facts, Channel.OPENED))

    async def relay(self, ref: AttemptRef, request: StreamRequest) -> None:
        """Accepts the stream, and has the replica's back end serve it."""
        await self.accept(job_id=ref.job_id, attempt=ref.number, node=ref.node)
        await self.loop.backends.at(ref.place).serve_stream(ref, request, self.stream)

    def check_again(self, state: StateView) -> None:
        """Raises if what was required of the caller no longer holds."""
        for check in self._checks:
            check(state)

    def _require(self, check: Callable[[StateView], None]) -> None:
        check(self.loop.state)
        self._checks.append(check)
