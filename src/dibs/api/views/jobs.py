"""Jobs as replies show them. Nothing here can reach a job's environment."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, TypeVar, cast, get_args

from msgspec import Struct, defstruct, structs

from dibs.api.call import Call
from dibs.api.views.trees import TreeView, directory_of, tree_views
from dibs.control.drafting import output_files
from dibs.control.execution.resource_use import combined, use_by_replica
from dibs.control.execution.source_check import tree_changed
from dibs.control.nodes.node_status import gpus_of
from dibs.control.permissions import JobAccess
from dibs.control.services.pacing import map_paced
from dibs.control.services.queries import WaitStatus
from dibs.control.services.streams.ways_in import commands_to_reach
from dibs.model.forecast_scope import MOST_FORECAST, NEEDS_NO_FORECAST
from dibs.model.job import Attempt, JobRecord, JobSpec
from dibs.model.node import GpuUse, Place
from dibs.model.options import DEPENDENCY_OPTIONS, OPTIONS
from dibs.model.people import priority_name
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import ResourceUse, Target
from dibs.model.shells import is_bare_shell
from dibs.model.states import Outcome, Status
from dibs.model.units import as_number, format_quantity

V = TypeVar("V", bound=type[Struct])

# The fields of the spec that hold an option, and that a job in a reply has under the same name.
_OPTION_FIELDS = {
    option.field: option
    for option in OPTIONS.values()
    if option.store == "spec" and option.in_replies and option.secrecy != "secret"
}
# All that is shown of a job to someone who may not see everything of it. Take care with text: an
# error may quote the command, and an output's URL is all that it takes to fetch it.
_PUBLIC = {
    *(option.field for option in OPTIONS.values() if option.secrecy == "public"),
    *("id", "job_id", "user_id", "user", "team_id", "config_name", "retry_of", "group_id"),
    *("request", "notify", "booking", "not_before", "max_attempts", "approval_id"),
    *("priority_name", "priority_override", "effective_priority", "rank", "position"),
    *("queue_position", "status", "held", "stopping", "waiting", "estimated_wait_seconds"),
    *("queued_at", "created_at", "started_at", "completed_at", "finished_at", "duration_seconds"),
    *("attempt", "nodes", "away", "allocated_gpus", "num_processes", "simulated", "gpu_use"),
    *("is_terminal", "is_active", "metadata", "job_type", "provider", "hardware_type"),
    *("estimated_cost", "cost_usd", "unwatched", "gpu_fraction", "no_forecast"),
    *("peak_memory", "cpu_seconds", "attempt_seconds"),
    *("number", "group_number", "array_index"),
}
_WAITING = (Status.PENDING, Status.BLOCKED)
_PRIVATE_REASONS = {
    ReasonCode.APPROVAL: "it needs approval",
    ReasonCode.BUDGET: "a budget has no room for it",
}


class JobMetadata(Struct):
    run_name: str


class RequestView(Struct):
    gpus: float  # 1 with a `gpu_share`
    gpu_share: int | None
    gpu_model: str | None
    gpu_memory: int | None
    devices: tuple[int, ...]
    resources: dict[str, str]
    labels: dict[str, str]
    nodes: int


def _with_option_fields(view: V) -> V:
    """Returns the view with a field for each of `_OPTION_FIELDS` that it does not declare."""
    added = [
        (field.name, field.type | None)
        for field in structs.fields(JobSpec)
        if field.name in _OPTION_FIELDS and field.name not in view.__struct_fields__
    ]
    return cast(V, defstruct(view.__name__, added, bases=(view,), module=__name__, kw_only=True))


@_with_option_fields
class JobView(Struct, kw_only=True):
    id: int  # the same as `number`
    job_id: str
    number: int
    name: str | None
    status: str
    user_id: int
    user: str
    team_id: str | None
    queue: str
    command: tuple[str, ...]
    cwd: str
    image: str | None
    config_name: str | None
    request: RequestView
    target: Target
    time_limit: float | None
    retries: int
    grace: float
    stop_signal: str
    preemptible: bool
    fence: bool
    notify: tuple[str, ...]  # the schemes of its own destinations
    booking: bool
    priority: int
    priority_name: str
    priority_override: int | None
    effective_priority: int
    rank: int | None
    position: int
    queue_position: int | None
    held: bool
    stopping: bool
    stop_cause: str | None
    warnings: list[str]  # of its present attempt, oldest first
    waiting: Reason | None
    estimated_wait_seconds: float | None
    no_forecast: str | None  # why a job that waits for room has no estimate
    queued_at: datetime
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None
    finished_at: datetime | None
    duration_seconds: float | None
    attempt_seconds: float | None  # for which its present attempt has run
    attempt: int
    max_attempts: int
    exit_code: int | None
    signal: int | None
    error_message: str | None
    error_line: str | None  # why it failed: a line of its output, or else `error_message`
    result: dict[str, Any] | None  # what it wrote to DIBS_RESULT, once it has ended
    result_error: str | None  # what was wrong with that
    retry_of: str | None
    group_id: str | None
    group_number: int | None
    array_index: int | None
    values: dict[str, str]  # in its sweep or array
    after: list[str]
    after_any: list[str]
    after_failed: list[str]
    node: tuple[str, ...]  # those that it asked for; `nodes` has those that it got
    exclude_node: tuple[str, ...]
    annotations: dict[str, str]
    output_path: str | None  # of rank 0; what is not known yet stays a placeholder
    error_path: str | None
    script_bytes: int
    not_before: datetime | None
    window: str | None
    timezone: str | None  # of the window
    nodes: tuple[str, ...]
    away: bool  # on a node other than the server's own machine
    allocated_gpus: tuple[int, ...]
    gpu_fraction: float | None  # how much of each of those it has
    num_processes: int
    simulated: bool
    gpu_use: list[GpuUse]
    peak_memory: int | None  # bytes: the most that one replica of one attempt held
    cpu_seconds: float | None  # of all its attempts
    is_terminal: bool
    is_active: bool
    metadata: JobMetadata
    job_type: str
    provider: str
    hardware_type: str | None
    estimated_cost: float
    cost_usd: float
    output_url: str | None
    outputs: tuple[str, ...]
    output_files: tuple[str, ...]  # the names of those that the server has kept
    unwatched: str | None  # why dibs cannot see its prediction or its node just now
    requires_approval: bool
    approval_id: int | None
    redacted: bool = False  # it is someone else's, so its command and the like are left out


@cache
def _blanks(view: type[Struct]) -> dict[str, Any]:
    """Returns what stands in for each field that is not public: null, or else an empty value."""
    return {
        field.name: None if type(None) in get_args(field.type) else field.type()
        for field in structs.fields(view)
        if field.name not in _PUBLIC
    }


class ReplicaView(Struct):
    rank: int
    node: str
    place: Place
    gpus: tuple[int, ...]
    gpu_fraction: float | None
    exit_code: int | None
    signal: int | None
    peak_memory: int | None
    cpu_seconds: float | None


class AttemptView(Struct):
    number: int
    nodes: tuple[str, ...]
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    gpu_fraction: float | None
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    signal: int | None
    outcome: Outcome | None
    detail: str | None
    evicted_for: str | None
    log_path: str
    prediction_id: str | None
    replicas: list[ReplicaView]
    peak_memory: int | None
    cpu_seconds: float | None


class EventView(Struct):
    at: datetime
    kind: str
    actor: str
    cause: str


class JobDetail(JobView, kw_only=True):
    attempts: list[AttemptView]
    events: list[EventView]
    git_commit: str | None
    tree_changed: bool | None  # between its submission and its start
    snapshot_of: str | None  # the directory of which `cwd` is a copy
    directory: str  # `cwd`, or `snapshot_of` while no machine is known to have filled the copy
    port: int | None  # of rank 0 while it runs, for those who may forward it
    commands: dict[str, str]  # the lines with which the caller can reach it now, by command
    has_environment: bool  # without it, a retry must bring its own
    logs_removed: str | None  # the limit for which they were, in words
    trees: list[TreeView]  # where it runs or ran in place of `cwd`, on nodes that lack that


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def stop_cause(job: JobRecord) -> str | None:
    attempt = job.running_attempt
    return attempt.detail if attempt and attempt.stopping else None


def warnings_of(job: JobRecord) -> list[str]:
    attempt = job.running_attempt
    return list(attempt.parts[0].warnings.values()) if attempt else []


def title_of(spec: JobSpec, readable: bool) -> str:
    return spec.title if readable or spec.name or spec.config else "(a command)"


def job_view(call: Call, job: JobRecord) -> JobView:
    fields = _fields(call, job)
    if call.queries.job_access(call.user, job) is not JobAccess.EVERYTHING:
        fields |= _blanks(JobView) | {"redacted": True}
        fields["metadata"] = JobMetadata(title_of(job.spec, readable=False))
        fields |= {key: call.redactor.visible(fields[key]) for key in DEPENDENCY_OPTIONS}
        if (reason := fields["waiting"]) and reason.code in _PRIVATE_REASONS:
            fields["waiting"] = Reason(reason.code, _PRIVATE_REASONS[reason.code])
    return JobView(**fields)


async def job_views(call: Call, jobs: list[JobRecord]) -> list[JobView]:
    return await map_paced(partial(job_view, call), jobs)


def _as_typed(command: tuple[str, ...]) -> tuple[str, ...]:
    return command[-1:] if is_bare_shell(command) else command


def job_detail(call: Call, job: JobRecord) -> JobDetail:
    story, checkout = call.queries.events_of(job), job.spec.checkout
    uses, commands = call.ask(use_by_replica, job), call.ask(commands_to_reach, job)
    return JobDetail(
        **_fields(call, job),
        attempts=[_attempt_view(call, job, *each) for each in zip(job.attempts, uses, strict=True)],
        events=[
            EventView(moment(e.at), e.kind, e.actor, e.cause)
            for e in map(call.redactor.event, story)
        ],
        git_commit=checkout.commit if checkout else None,
        tree_changed=tree_changed(job, story),
        snapshot_of=job.spec.snapshot_of,
        directory=call.ask(directory_of, job),
        port=job.attempts[-1].parts[0].job_port if "forward" in commands else None,
        commands=commands,
        has_environment=job.has_environment,
        logs_removed=job.logs_removed,
        trees=call.ask(tree_views, job),
    )


def shown_attempt(job: JobRecord) -> Attempt | None:
    return job.attempts[-1] if job.attempts and job.status not in _WAITING else None


def _fields(call: Call, job: JobRecord) -> dict[str, Any]:
    spec, request = job.spec, job.spec.request
    standing, attempt = call.queries.wait_status(job), shown_attempt(job)
    uuids = attempt.gpu_uuids if attempt else ()
    replicas = attempt.parts if attempt else []
    gpus = call.ask(gpus_of, job) if uuids else []
    uses = call.ask(use_by_replica, job) if job.attempts else []
    outputs = attempt.remote.outputs if attempt and attempt.remote else ()
    cards = " + ".join(dict.fromkeys(gpu.device.name for gpu in gpus))
    now = datetime.now(UTC).timestamp()
    running, writer = job.running_attempt, job.result_writer
    ran = sum(max(0.0, (a.ended_at or now) - a.started_at) for a in job.attempts)
    return {
        "id": job.number,
        "job_id": job.id,
        "number": job.number,
        **{field: getattr(spec, field) for field in _OPTION_FIELDS},
        "status": job.status.value,
        "user_id": job.user_id,
        "user": job.user,
        "team_id": job.team,
        "command": () if spec.booking else _as_typed(spec.command),
        "image": spec.image,
        "config_name": spec.config and spec.config.name,
        "request": RequestView(
            as_number(request.gpu_fraction) if request.gpu_fraction else request.gpus,
            request.gpu_share,
            request.gpu_model,
            request.gpu_memory,
            request.devices,
            {name: format_quantity(amount) for name, amount in request.resources},
            dict(request.labels),
            spec.replicas,
        ),
        "target": request.target,
        "time_limit": spec.time_limit,
        "notify": spec.notify,
        "booking": spec.booking,
        "priority": job.priority,
        "priority_name": priority_name(job.priority),
        "priority_override": job.priority_override,
        "effective_priority": job.effective_priority,
        "rank": standing.rank,
        "position": standing.position,
        "queue_position": standing.position or None,
        "held": job.held,
        "stopping": stop_cause(job) is not None,
        "stop_cause": call.redactor.text(stop_cause(job)),
        "warnings": [call.redactor.text(each) for each in warnings_of(job)],
        "waiting": call.redactor.reason(standing.reason),
        "estimated_wait_seconds": standing.wait_seconds,
        "no_forecast": why_no_forecast(standing),
        **dict.fromkeys(("queued_at", "created_at"), moment(job.queued_at)),
        "started_at": moment_if(job.started_at),
        **dict.fromkeys(("completed_at", "finished_at"), moment_if(job.completed_at)),
        "duration_seconds": round(ran, 3) if job.attempts else None,
        "attempt_seconds": running and round(max(0.0, now - running.started_at), 3),
        "attempt": max(1, len(job.attempts) + (job.status in _WAITING)),
        "max_attempts": job.max_attempts,
        "exit_code": attempt and attempt.exit_code,
        "signal": attempt and attempt.signal,
        "error_message": call.redactor.text(job.error),
        "error_line": call.redactor.text(job.error_line),
        "result": writer and writer.result,
        "result_error": writer and writer.result_error,
        "retry_of": job.retry_of,
        "group_id": job.group_id,
        "group_number": job.group_number,
        "array_index": job.array_index,
        "values": dict(spec.point.values) if spec.point else {},
        **{name: [d.on for d in spec.after if d.option == name] for name in DEPENDENCY_OPTIONS},
        "node": request.nodes,
        "exclude_node": request.excluded_nodes,
        "annotations": spec.annotations,
        "output_path": spec.output and output_files.path_of(job, spec.output),
        "error_path": spec.error and output_files.path_of(job, spec.error),
        "script_bytes": spec.script_bytes,
        "not_before": moment(spec.not_before.at) if spec.not_before else None,
        "window": str(spec.window) if spec.window else None,
        "timezone": spec.window.zone if spec.window else None,
        "nodes": attempt.nodes if attempt else (),
        "away": any(replica.place in (Place.WORKER, Place.KUBERNETES) for replica in replicas),
        "allocated_gpus": attempt.gpus if attempt else (),
        "gpu_fraction": attempt.gpu_fraction if attempt else None,
        "num_processes": request.gpus,
        "simulated": any("simulated" in uuid for uuid in uuids),
        "gpu_use": [gpu.use for gpu in gpus if gpu.is_held_by(job.id)],
        **_use_fields(use for of_attempt in uses for use in of_attempt),
        "is_terminal": job.ended,
        "is_active": not job.ended,
        "metadata": JobMetadata(spec.title),
        "job_type": "cloud" if spec.cloud else "local",
        "provider": spec.provider,
        "hardware_type": spec.cloud.profile if spec.cloud else cards or request.gpu_model,
        "estimated_cost": spec.estimated_cost,
        "cost_usd": job.cost,
        "output_url": next(iter(outputs), None),
        "outputs": outputs,
        "output_files": attempt.remote.files if attempt and attempt.remote else (),
        "unwatched": call.queries.why_unwatched(job),
        "requires_approval": job.approval_id is not None,
        "approval_id": job.approval_id,
    }


def why_no_forecast(standing: WaitStatus) -> str | None:
    """Returns the sentence that stands in for the forecast of a job that waits for room."""
    reason = standing.reason
    if standing.wait_seconds is not None or reason is None or reason.code in NEEDS_NO_FORECAST:
        return None
    if not reason.blockers:
        return "It cannot start until that changes."
    if standing.position > MOST_FORECAST:
        cause = f"only the first {MOST_FORECAST:,} are forecast"
    elif standing.is_unforecast:
        cause = "the forecast has not got that far"
    else:
        cause = "no time limit or past run tells"
    return f"When it will start is not known: {cause}."


def _use_fields(uses: Iterable[ResourceUse | None]) -> dict[str, Any]:
    use = combined(uses)
    return {"peak_memory": use and use.peak_memory, "cpu_seconds": use and use.cpu_seconds}


def _attempt_view(
    call: Call, job: JobRecord, attempt: Attempt, uses: list[ResourceUse | None]
) -> AttemptView:
    return AttemptView(
        attempt.number,
        attempt.nodes,
        attempt.gpus,
        attempt.gpu_uuids,
        attempt.gpu_fraction,
        moment(attempt.started_at),
        moment_if(attempt.ended_at),
        attempt.exit_code,
        attempt.signal,
        attempt.outcome,
        call.redactor.text(attempt.detail),
        None if call.redactor.hides(attempt.evicted_for) else attempt.evicted_for,
        call.service.logs.path(job, attempt.number),
        attempt.remote.prediction if attempt.remote else None,
        [
            ReplicaView(
                rank,
                replica.node,
                replica.place,
                replica.gpus,
                as_number(replica.gpu_amount) if replica.gpus else None,
                end.exit_code,
                end.signal,
                **_use_fields([uses[rank]]),
            )
            for rank, replica in enumerate(attempt.parts)
            for end in [replica.end or attempt]
        ],
        **_use_fields(uses),
    )


def moment_if(seconds: float | None) -> datetime | None:
    return None if seconds is None else moment(seconds)
