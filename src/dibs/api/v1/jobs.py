"""Jobs. In a path, `{job}` is an id, a unique name, a unique start of an id or a number."""

from typing import Literal

from litestar.params import FromPath, FromQuery
from litestar.response import File, Stream
from msgspec import Struct
from msgspec.structs import replace

from dibs.api import job_rights
from dibs.api.call import Call, check_timeout, read_status
from dibs.api.routes import Routes
from dibs.api.views.groups import Edited
from dibs.api.views.jobs import (
    JobDetail,
    JobView,
    job_detail,
    job_view,
    job_views,
    stop_cause,
    warnings_of,
    why_no_forecast,
)
from dibs.api.views.submissions import SubmitReply, submit_reply
from dibs.control.jobs import actions, requeue, restore_holds
from dibs.control.permissions import JobAccess
from dibs.control.services.sweep_tables import TableRequest
from dibs.control.state.bulk.steps import between_turns, map_in_steps
from dibs.model.errors import Malformed
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import Level
from dibs.model.reasons import Basis, ReasonCode
from dibs.model.states import ENDED, UNFINISHED, Status
from dibs.model.submission import Edit, JobOptions, Submission
from dibs.model.text import plural
from dibs.model.units import parse_duration, unit_warnings

_JOBS = "/api/v1/jobs"
_JOB = _JOBS + "/{job:str}"

routes = Routes("jobs")


class JobPage(Struct):
    jobs: list[JobView]
    total: int | None  # null if the request said `counted=false`


class QueueOrderPage(Struct):
    """Jobs in the queue's order. The totals count everyone's, whatever was asked for."""

    jobs: list[JobView]
    total_pending: int
    total_running: int


class QueueRows(QueueOrderPage):
    """Of a group's waiting jobs, only the first is among these."""

    waiting_in_groups: dict[str, int]  # how many jobs of each of their groups wait


class JobIds(Struct):
    job_ids: list[str]
    warnings: list[str]


class Batch(Struct, forbid_unknown_fields=True):
    jobs: list[Submission]


class WhyView(Struct, kw_only=True):
    """What holds a job back. `reason` is null unless the job is pending or blocked."""

    job_id: str
    status: Status
    position: int
    reason: ReasonCode | None = None
    message: str
    numbers: dict[str, float] = {}
    blockers: tuple[str, ...] = ()
    remedy: str | None = None
    estimated_wait_seconds: float | None = None
    forecast_basis: Basis | None = None
    starts_after: str | None = None  # the job whose end should let it start
    starts_after_hidden: bool = False  # that job is one that the caller may not see
    starts_after_time_limit: bool = False
    no_forecast: str | None = None  # why a job that waits for room has no estimate


class Priority(Struct, forbid_unknown_fields=True):
    priority: int | None


class Whose(Struct, forbid_unknown_fields=True):
    """Whose jobs are meant: the caller's, unless an admin gives `user` or `all_users`."""

    user: str | None = None
    all_users: bool = False

    @property
    def is_stated(self) -> bool:
        return self.user is not None or self.all_users


class Cancellation(Whose):
    """What to cancel: either `jobs`, which may name groups, or `all`, narrowed by `status`."""

    jobs: list[str] = []
    all: bool = False
    status: list[str] = []


class JobStatus(Struct, gc=False):
    job_id: str
    status: Status
    group_id: str | None
    unwatched: str | None = None


class Cancelled(Struct, omit_defaults=True):
    """The jobs that were cancelled. One that is still `running` has been told to stop."""

    jobs: list[JobStatus]
    others_left: int = 0  # others' jobs that match, for an admin who did not say whose


class Purge(Whose):
    """What to purge: the jobs in these states or, without `status`, those that have ended."""

    status: list[str] = []
    older_than: int | float | str | None = None


class Deleted(Struct, omit_defaults=True):
    deleted: int
    others_left: int = 0  # others' jobs that match, for an admin who did not say whose
    warnings: list[str] = []


class Requeue(Struct, forbid_unknown_fields=True):
    """How to requeue. `force` gives up a job whose node is away; `attempt` spares any other.

    With `by_job` the job itself asks, and so runs again however it then exits.
    """

    force: bool = False
    attempt: int | None = None
    by_job: bool = False


class Released(Struct):
    released: int


@routes.post(_JOBS, "Submit a job")
async def submit(request: Call, data: Submission) -> SubmitReply:
    warning = None
    if (caller := request.auth.job) and caller.confined_to:
        data, warning = job_rights.confined(caller, data)
    submitted = await request.service.submissions.submit(
        request.user, data, request.idempotency_key
    )
    reply = submit_reply(request, submitted)
    if warning:
        reply.warnings = (*reply.warnings, warning)
    return reply


@routes.post("/api/v1/batches", "Submit many jobs: all, or none")
async def submit_batch(request: Call, data: Batch) -> JobIds:
    admitted = await request.service.submissions.submit_batch(
        request.user, data.jobs, request.idempotency_key
    )
    return JobIds([job.id for job in admitted.jobs], admitted.warnings)


@routes.get(_JOBS, "List jobs, newest first")
async def list_jobs(
    request: Call,
    status: FromQuery[list[str] | None] = None,
    queue: FromQuery[str | None] = None,
    user: FromQuery[str | None] = None,
    mine: FromQuery[bool] = False,
    group: FromQuery[str | None] = None,
    provider: FromQuery[Literal["local", "replicate"] | None] = None,
    order: FromQuery[Literal["newest", "oldest"]] = "newest",
    since: FromQuery[str | None] = None,
    sort: FromQuery[str | None] = None,
    cause: FromQuery[str | None] = None,
    before: FromQuery[int | None] = None,
    after: FromQuery[int | None] = None,
    started: FromQuery[bool] = False,
    counted: FromQuery[bool] = True,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> JobPage:
    wanted = JobFilter(
        statuses=frozenset(map(read_status, status)) if status else None,
        queue=queue,
        user=user,
        user_id=request.user.id if mine else None,
        active_since=request.service.history.parse_time(since) if since is not None else None,
        number_below=before,
        number_above=after,
        started=started,
        group_id=request.group_filter(group),
        provider=provider,
        latest=group is not None,
    )
    page, total = (request.user, wanted, limit, offset, order == "newest"), None
    if sort is None and cause is None and counted:
        jobs, total = await request.queries.page(*page)
    elif sort is None and cause is None:
        jobs = await request.queries.uncounted_page(*page)
    elif group is None:
        raise Malformed("sort and cause are for the jobs of one group; name it")
    else:
        asked = TableRequest(request.group(group), wanted, cause, sort)
        jobs, total = await request.service.sweep_tables.jobs(request.user, asked, limit, offset)
    return JobPage(await job_views(request, jobs), total)


@routes.get("/api/v1/queue-order", "Jobs: running, pending by rank, blocked, ended")
async def queue_order(
    request: Call,
    status: FromQuery[list[str] | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> QueueOrderPage:
    statuses = frozenset(map(read_status, status or ())) or UNFINISHED
    jobs = await request.queries.page_in_queue_order(request.user, statuses, limit, offset)
    return QueueOrderPage(await job_views(request, jobs), *request.queries.pending_and_running())


@routes.get("/api/v1/queue-rows", "Running jobs, and waiting ones with each group once")
async def queue_rows(request: Call, limit: FromQuery[int] = 50) -> QueueRows:
    jobs = await request.queries.rows_in_queue_order(request.user, limit)
    groups = {job.group_id for job in jobs if job.group_id}
    waiting = {group_id: request.queries.count_waiting(group_id) for group_id in groups}
    totals = request.queries.pending_and_running()
    return QueueRows(await job_views(request, jobs), *totals, waiting)


@routes.get("/api/v1/lookup", "Find a job by a name that a path cannot hold")
async def lookup(
    request: Call,
    job: FromQuery[str],
    to_change: FromQuery[bool] = False,
    to_destroy: FromQuery[bool] = False,
) -> JobView:
    return job_view(request, request.job(job, to_change, to_destroy))


@routes.get(_JOB, "A job, with its attempts and its story")
async def show(request: Call, job: FromPath[str]) -> JobDetail:
    await request.queries.nudge_forecast()
    return job_detail(request, request.job(job))


@routes.get(_JOB + "/why", "What holds a job back")
async def why(request: Call, job: FromPath[str], hurry: FromQuery[bool] = False) -> WhyView:
    await (request.queries.nudge_forecast() if hurry else request.queries.await_forecast())
    found = request.job(job)
    standing = request.queries.wait_status(found)
    message = f"it is {found.status}" + (f": {found.error}" if found.error else "")
    if found.error and found.error.startswith(found.status):  # "cancelled by ada"
        message = f"it was {found.error}"
    if cause := stop_cause(found):
        message = f"it is stopping: {cause}"
    if unwatched := request.queries.why_unwatched(found):
        message += f"; {unwatched}"
    message = request.redactor.text(message)
    answer = WhyView(
        job_id=found.id, status=found.status, position=standing.position, message=message
    )
    if reason := request.redactor.reason(standing.reason):
        answer.reason, answer.message, answer.numbers = reason.code, reason.message, reason.numbers
        answer.blockers, answer.remedy = reason.blockers, reason.remedy
    answer.no_forecast = why_no_forecast(standing)
    if forecast := standing.forecast:
        answer.estimated_wait_seconds, answer.forecast_basis = standing.wait_seconds, forecast.basis
        answer.starts_after, answer.starts_after_time_limit = forecast.after, forecast.after_limit
        if request.redactor.hides(forecast.after):
            answer.starts_after, answer.starts_after_hidden = None, True
    return answer


@routes.get(
    _JOB + "/wait",
    "A job, once it runs or has ended, or at the timeout",
    description="Given `warnings`, it also answers once the job has any other number of them.",
)
async def wait(
    request: Call,
    job: FromPath[str],
    until: FromQuery[Literal["running", "ended"]] = "ended",
    timeout: FromQuery[float] = 30,
    warnings: FromQuery[int | None] = None,
) -> JobView:
    check_timeout(timeout)

    def reached(candidate: JobRecord) -> bool:
        return candidate.status == until or (
            warnings is not None
            and request.queries.job_access(request.user, candidate) is JobAccess.EVERYTHING
            and len(warnings_of(candidate)) != warnings
        )

    found = await request.queries.wait(request.job(job).id, reached, timeout)
    return job_view(request, found)


@routes.get(
    _JOB + "/logs",
    "One attempt's output, as raw bytes",
    description=(
        "The headers Dibs-Attempt and Dibs-Offset say where the bytes begin. With `shown`, a line "
        "that was drawn again, such as a progress bar, has only its last drawing."
    ),
    media_type="application/octet-stream",
)
async def logs(
    request: Call,
    job: FromPath[str],
    attempt: FromQuery[int | None] = None,
    tail: FromQuery[int | None] = None,
    offset: FromQuery[int] = 0,
    follow: FromQuery[bool] = False,
    rank: FromQuery[int] = 0,
    shown: FromQuery[bool] = False,
) -> Stream:
    if shown and follow:
        raise Malformed("give either shown or follow")
    found, output = request.job(job), request.service.logs
    output.check_rank(found, rank)
    number = output.choose_attempt(found, attempt, follow)
    output.require_file(found, number, rank)
    start = await output.start_of(found, number, tail, offset, rank)
    if shown:
        lines = output.read_shown(found, number, tail, start, rank)
        return Stream(lines, headers={"dibs-attempt": str(number)})
    return Stream(
        (output.follow if follow else output.read)(found, number, start, rank),
        headers={"dibs-attempt": str(number), "dibs-offset": str(start)},
    )


@routes.get(
    _JOB + "/outputs/{name:str}",
    "One of a cloud job's output_files",
    media_type="application/octet-stream",
)
async def output_file(request: Call, job: FromPath[str], name: FromPath[str]) -> File:
    path = request.service.logs.output_path(request.job(job), name)
    return File(path, filename=name, media_type="application/octet-stream")


@routes.action(_JOB + "/cancel", "Cancel a job; with unstarted, only if it waits")
async def cancel(request: Call, job: FromPath[str], unstarted: FromQuery[bool] = False) -> JobView:
    job_id = request.job(job, to_destroy=True).id
    if unstarted:
        return job_view(request, await request.do(actions.cancel_waiting, job_id))
    return job_view(request, (await request.service.cancel(request.user, [job_id]))[0])


@routes.action("/api/v1/cancel", "Cancel many jobs at once")
async def cancel_many(request: Call, data: Cancellation) -> Cancelled:
    if data.all == bool(data.jobs) or ((data.status or data.is_stated) and not data.all):
        raise Malformed("give either jobs, or all (which status, user and all_users qualify)")
    left = 0
    if data.all:
        statuses = (frozenset(map(read_status, data.status)) or UNFINISHED) & UNFINISHED
        owner_id = request.ask(actions.chosen_owner, data.user, data.all_users)
        left = await _others_left(request, data, JobFilter(statuses=statuses))
        jobs = await request.service.cancel_all(request.user, statuses, owner_id)
    else:
        named = [request.job_or_group(reference, to_destroy=True) for reference in data.jobs]
        targets = [each.id if isinstance(each, JobRecord) else each for each in named]
        jobs = await request.service.cancel(request.user, targets)
    unwatched = request.queries.why_unwatched
    views = map_in_steps(jobs, lambda j: JobStatus(j.id, j.status, j.group_id, unwatched(j)))
    return Cancelled(list(await between_turns(views)), left)


@routes.action(_JOB + "/requeue", "Stop a running job, and give it back its place")
async def requeue_job(request: Call, job: FromPath[str], data: Requeue | None = None) -> JobView:
    job_id, asked = request.job(job, to_destroy=True).id, data or Requeue()
    stopping = await request.do(requeue.requeue, job_id, asked.force, asked.attempt, asked.by_job)
    return job_view(request, stopping)


@routes.action(
    "/api/v1/release-restored",
    "Release the jobs that a restore has held: the caller's, or for an admin all",
)
async def release_restored(request: Call) -> Released:
    return Released(await request.do(restore_holds.release))


@routes.post(_JOB + "/retry", "Submit an ended job again")
async def retry(
    request: Call, job: FromPath[str], once: FromQuery[bool] = False, data: JobOptions | None = None
) -> SubmitReply:
    submitted = await request.service.retries.retry(
        request.user, job, data or JobOptions(), request.idempotency_key, once
    )
    return submit_reply(request, submitted)


@routes.patch(_JOB, "Change a job's options")
async def edit_job(request: Call, job: FromPath[str], data: Edit) -> Edited:
    found = request.job(job)
    warnings = await request.service.editing.edit(request.user, found, data)
    await request.queries.nudge_forecast()
    return Edited(job=job_view(request, request.queries.job(found.id)), warnings=warnings)


@routes.action(_JOB + "/hold", "Keep a pending job from starting")
async def hold(request: Call, job: FromPath[str]) -> JobView:
    return job_view(request, await request.do(actions.set_held, request.job(job).id, True))


@routes.action(_JOB + "/release", "Let a held job start")
async def release(request: Call, job: FromPath[str]) -> JobView:
    return job_view(request, await request.do(actions.set_held, request.job(job).id, False))


@routes.action(_JOB + "/priority", "Override a pending job's priority", Level.LEAD)
async def priority(request: Call, job: FromPath[str], data: Priority) -> JobView:
    changed, _ = await request.do(actions.set_priority, request.job(job).id, data.priority)
    return job_view(request, changed)


@routes.delete(_JOB, "Erase an ended job, with its logs")
async def delete_job(request: Call, job: FromPath[str]) -> JobStatus:
    deleted = await request.do(actions.delete, request.job(job, to_destroy=True).id)
    return JobStatus(deleted.id, deleted.status, deleted.group_id)


@routes.action("/api/v1/purge", "Erase many jobs, with their logs")
async def purge(request: Call, data: Purge) -> Deleted:
    statuses = frozenset(map(read_status, data.status)) or ENDED
    age = None if data.older_than is None else parse_duration(data.older_than)
    wanted = request.service.purgeable(statuses, age)
    owner_id = request.ask(actions.chosen_owner, data.user, data.all_users)
    deleted = await request.service.purge(request.user, replace(wanted, user_id=owner_id))
    others_left = await _others_left(request, data, wanted)
    warnings = unit_warnings("older_than", data.older_than)
    if spared := await request.service.count_unfetched(replace(wanted, user_id=owner_id)):
        warnings.append(f"kept {plural(spared, 'job')} with unfetched files; see `dibs files`")
    return Deleted(deleted, others_left, warnings)


async def _others_left(request: Call, whose: Whose, wanted: JobFilter) -> int:
    return 0 if whose.is_stated else await request.service.count_others(request.user, wanted)
