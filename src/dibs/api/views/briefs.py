"""Jobs in brief: the few facts that a table of many thousands needs, cheap to make and to read."""

import time

from msgspec import Struct

from dibs.api.call import Call
from dibs.api.views.jobs import title_of
from dibs.control.drafting import output_files
from dibs.control.execution.resource_use import combined, use_by_replica
from dibs.control.permissions import may_read
from dibs.control.services import selections
from dibs.control.services.queries import WaitStatus
from dibs.model.job import Attempt, JobRecord
from dibs.model.reasons import ReasonCode
from dibs.model.resources import CPU
from dibs.model.states import Outcome, Status
from dibs.model.summary import cancelled_by
from dibs.model.units import UNIT, as_number

_CANCELLED_BY = cancelled_by("")
# The scheduler takes about 0.1 ms to explain a kind of job.
_MOST_KINDS_EXPLAINED = 500


class AttemptBrief(Struct, kw_only=True, omit_defaults=True):
    """An attempt. Only those who may read its job are told how it ended."""

    started_at: float
    ended_at: float | None = None
    nodes: tuple[str, ...]
    outcome: Outcome | None = None
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    gpus: list[tuple[int, ...]] = []  # the indices of each replica's; only with `details`


class JobBrief(Struct, kw_only=True, omit_defaults=True):
    """A job. Times are seconds since the epoch, and a field with its default is left out."""

    number: int
    job_id: str
    group_number: int | None = None
    array_index: int | None = None
    max_parallel: int | None = None
    name: str
    user: str
    team: str | None = None
    queue: str
    status: Status
    held: bool = False
    stopping: bool = False
    reason: ReasonCode | None = None
    position: int = 0
    priority: int
    queued_at: float
    not_before: float | None = None
    expected_at: float | None = None  # when it should start
    completed_at: float | None = None
    time_limit: float | None = None
    replicas: int = 1
    # For each replica:
    cpus: float = 0
    memory: int | None = None
    gpus: float = 0
    gpu_model: str | None = None
    attempts: list[AttemptBrief] = []
    # Only for those who may read the job:
    cancelled_by: str | None = None
    # For them too, and only with `details`:
    annotations: dict[str, str] = {}
    program: str | None = None
    cwd: str | None = None
    output_path: str | None = None
    error_path: str | None = None
    node: tuple[str, ...] = ()
    exclude_node: tuple[str, ...] = ()
    one_at_a_time: bool = False
    awaits: list[tuple[str, str]] = []  # the option, and a number, for each unmet dependency


class BriefMaker:
    """Makes the briefs of one reply."""

    def __init__(self, call: Call, details: bool) -> None:
        self._call, self._caller, self._details = call, call.user, details
        self._queries = call.queries
        self._explained: set[object] = set()
        self._numbers: dict[str, str | None] = {}

    def brief(self, job: JobRecord) -> JobBrief:
        spec, request, running = job.spec, job.spec.request, job.running_attempt
        is_readable, standing = may_read(self._caller, job), self._standing(job)
        wait = standing.wait_seconds
        brief = JobBrief(
            number=job.number,
            job_id=job.id,
            group_number=job.group_number,
            array_index=job.array_index,
            max_parallel=spec.point.max_parallel if spec.point else None,
            name=spec.name or title_of(spec, is_readable),
            user=job.user,
            team=job.team,
            queue=spec.queue,
            status=job.status,
            held=job.held,
            stopping=bool(running and running.stopping),
            reason=standing.reason.code if standing.reason else None,
            position=standing.position,
            priority=job.effective_priority if standing.rank is None else standing.rank,
            queued_at=job.queued_at,
            not_before=spec.not_before.at if spec.not_before else None,
            expected_at=None if wait is None else time.time() + wait,
            completed_at=job.completed_at,
            time_limit=spec.time_limit,
            replicas=spec.replicas,
            cpus=as_number(dict(request.resources).get(CPU, 0)),
            memory=request.memory,
            gpus=as_number(request.gpus * (request.gpu_fraction or UNIT)),
            gpu_model=request.gpu_model,
            attempts=[_attempt_brief(attempt, is_readable) for attempt in job.attempts],
        )
        if is_readable and job.error and job.error.startswith(_CANCELLED_BY):
            brief.cancelled_by = job.error.removeprefix(_CANCELLED_BY)
        if running and self._details:
            brief.attempts[-1].gpus = [replica.gpus for replica in running.parts]
        if is_readable and self._details:
            self._add_details(brief, job)
        return brief

    def _standing(self, job: JobRecord) -> WaitStatus:
        """Returns why a job waits, but gives no reason for those in line past so many kinds."""
        if job.waiting_since is not None:
            spec = job.spec
            kind = spec.request, spec.replicas, spec.time_limit, spec.queue, job.user_id
            if len(self._explained) < _MOST_KINDS_EXPLAINED:
                self._explained.add(kind)
            elif kind not in self._explained:
                return self._queries.place_in_line(job)
        return self._queries.wait_status(job)

    def _add_details(self, brief: JobBrief, job: JobRecord) -> None:
        spec = job.spec
        brief.annotations, brief.cwd = spec.annotations, spec.cwd
        brief.program = None if spec.booking else spec.command[0]
        brief.output_path = spec.output and output_files.path_of(job, spec.output)
        brief.error_path = spec.error and output_files.path_of(job, spec.error)
        brief.node, brief.exclude_node = spec.request.nodes, spec.request.excluded_nodes
        brief.one_at_a_time = spec.one_at_a_time
        awaited = ((each.option, self._number_of(each.on)) for each in job.awaits)
        brief.awaits = [(option, number) for option, number in awaited if number]
        if job.attempts:
            uses = self._call.ask(use_by_replica, job)
            for attempt, use in zip(brief.attempts, map(combined, uses), strict=True):
                if use:
                    attempt.peak_memory, attempt.cpu_seconds = use.peak_memory, use.cpu_seconds

    def _number_of(self, its_id: str) -> str | None:
        if its_id not in self._numbers:
            self._numbers[its_id] = self._call.ask(selections.number_of, its_id)
        return self._numbers[its_id]


def _attempt_brief(attempt: Attempt, is_readable: bool) -> AttemptBrief:
    brief = AttemptBrief(
        started_at=attempt.started_at, ended_at=attempt.ended_at, nodes=attempt.nodes
    )
    if is_readable:
        brief.outcome, brief.exit_code = attempt.outcome, attempt.exit_code
        brief.signal = attempt.signal
        brief.out_of_memory = any(replica.out_of_memory for replica in attempt.parts)
    return brief
