"""Jobs, with what the caller can do to each."""

import asyncio
from functools import partial

from litestar import Response
from litestar.params import FromPath, FromQuery
from msgspec import Struct
from msgspec.structs import replace

from dibs.api.call import Call, read_status
from dibs.api.dashboard.cluster import Holder, holder_views
from dibs.api.dashboard.common import PREFIX, TAG
from dibs.api.routes import Routes
from dibs.api.v1.approvals import QuestionView, question_view
from dibs.api.views.groups import GroupView, group_view
from dibs.api.views.jobs import JobDetail, JobView, job_detail, job_view
from dibs.control.permissions import may_read
from dibs.control.services.dashboard import cluster
from dibs.control.services.dashboard.allowed_actions import actions_on
from dibs.control.services.dashboard.gpu_history import AttemptSample
from dibs.control.services.dashboard.job_search import Row
from dibs.control.services.pacing import map_paced
from dibs.model.job import JobFilter, JobRecord
from dibs.model.job_results import flattened, value_text
from dibs.model.states import Status
from dibs.model.sweep_text import read_axes

_PIECE_BYTES = 64 * 1024
_LOG_TAIL_BYTES = 2048

routes = Routes(TAG)


class RetryView(Struct):
    job_id: str
    status: Status
    is_terminal: bool
    deleted: bool


class RowView(Struct):
    """A row of a listing. In a group's row, `job` is one of its jobs that match."""

    job: JobView
    group: GroupView | None
    actions: list[str]
    question: QuestionView | None  # what the Approve button would approve
    retry: RetryView | None  # the job's newest


class Rows(Struct):
    """A page of rows. `counts` ignore the status filter; `sweep` is the group asked for, if any."""

    rows: list[RowView]
    more: bool
    counts: dict[Status, int]
    sweep: RowView | None


class FailureView(Struct):
    row: RowView
    last_words: str | None


class DigestView(Struct):
    counts: dict[Status, int]
    retried: int  # of the failed ones
    failures: list[FailureView]
    completed: list[RowView]


class Sharer(Struct):
    """A job on the same card. Of one that is hidden from the caller, only its part is told."""

    job_id: str | None
    fraction: float | None
    holder: Holder | None


class JobPageView(Struct):
    job: JobDetail
    actions: list[str]
    question: QuestionView | None
    retry: RetryView | None
    attempt: int
    gpu_use: list[AttemptSample]
    result: list[tuple[str, str]]  # as text, since a browser would round a large integer
    sharers: list[Sharer]
    idle_gpu_seconds: float  # of all its attempts
    limit_is_default: bool
    env_names: tuple[str, ...]  # of the variables that were stated for it


class SweepText(Struct):
    lines: list[str] = []


@routes.get(PREFIX + "/jobs", "Search jobs; a group is one row")
async def search_jobs(
    request: Call,
    q: FromQuery[str] = "",
    status: FromQuery[list[str] | None] = None,
    queue: FromQuery[str | None] = None,
    user: FromQuery[str | None] = None,
    group: FromQuery[str | None] = None,
    since: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> Rows:
    listings, statuses = request.service.dashboard.listings, map(read_status, status or ())
    wanted = JobFilter(
        statuses=frozenset(statuses), queue=queue, user=user, group_id=request.group_filter(group)
    )
    found = await listings.page(request.user, wanted, q, since, limit, offset)
    sweep = await listings.sweep(request.user, group) if group else None
    rows = await map_paced(partial(_row, request), found.rows)
    return Rows(rows, found.more, found.counts, _row(request, sweep) if sweep else None)


@routes.get(PREFIX + "/digest", "What has ended lately, with the end of failures' logs")
async def digest(
    request: Call, since: FromQuery[str] = "24h", user: FromQuery[str | None] = None
) -> DigestView:
    found = await request.service.dashboard.listings.digest(request.user, user, since)
    failures = [
        FailureView(_row(request, row), await _log_tail(request, row.job)) for row in found.failures
    ]
    return DigestView(
        found.counts, found.retried, failures, [_row(request, row) for row in found.completed]
    )


@routes.get(PREFIX + "/jobs/{job:str}", "A job, with one attempt's use of its GPUs")
async def job_page(
    request: Call, job: FromPath[str], attempt: FromQuery[int | None] = None
) -> JobPageView:
    await request.queries.nudge_forecast()
    found = request.job(job)
    number = request.service.logs.choose_attempt(found, attempt, follow=False)
    samples = await request.service.dashboard.gpu_history.of(found, number)
    retries = await request.service.dashboard.listings.retries_of([found])
    row = Row(found, retry=retries.get(found.id))
    actions, question, retry = _actions(request, row), _question(request, row), _retry(request, row)
    detail = job_detail(request, found)
    return JobPageView(
        detail,
        actions,
        question,
        retry,
        number,
        samples,
        [(key, value_text(value)) for key, value in flattened(detail.result or {}).items()],
        _sharers(request, found),
        sum(replica.idle_gpu_seconds for each in found.attempts for replica in each.parts),
        found.spec.limit_is_default,
        found.spec.env_names,
    )


@routes.action(PREFIX + "/sweep-values", "Read a sweep's lines, as --sweep does")
async def sweep_values(data: SweepText) -> dict[str, list[str]]:
    return await asyncio.to_thread(read_axes, data.lines)


@routes.get(
    PREFIX + "/jobs/{job:str}/log",
    "The piece of a log that ends at a byte, or at its end",
    media_type="application/octet-stream",
)
async def log_piece(
    request: Call,
    job: FromPath[str],
    attempt: FromQuery[int | None] = None,
    rank: FromQuery[int] = 0,
    before: FromQuery[int | None] = None,
) -> Response[bytes]:
    found, logs = request.job(job), request.service.logs
    logs.check_rank(found, rank)
    number = logs.choose_attempt(found, attempt, follow=False)
    logs.require_file(found, number, rank)
    start, end, piece = await logs.shown_piece(found, number, rank, before, _PIECE_BYTES)
    return Response(piece, headers={"dibs-offset": str(start), "dibs-end": str(end)})


def _row(call: Call, row: Row) -> RowView:
    group = group_view(call, row.group) if row.group else None
    actions, question = _actions(call, row), _question(call, row)
    return RowView(job_view(call, row.job), group, actions, question, _retry(call, row))


def _actions(call: Call, row: Row) -> list[str]:
    # In a group a retry takes its job's place, so there can be no second.
    is_replaced = row.retry and row.job.group_id
    offered = call.ask(actions_on, row.group or row.job)
    return [action for action in offered if not (is_replaced and action in ("retry", "again"))]


def _retry(call: Call, row: Row) -> RetryView | None:
    if (retry := row.retry) is None or call.redactor.hides(retry.id):
        return None
    return RetryView(retry.id, retry.status, retry.ended, retry.deleted)


def _sharers(call: Call, job: JobRecord) -> list[Sharer]:
    if not (others := call.ask(cluster.sharers, job)):
        return []
    seen = holder_views(call, [each for each in others if call.queries.may_see(call.user, each)])
    return [
        Sharer(each.id if holder else None, each.attempts[-1].gpu_fraction, holder)
        for each in others
        for holder in [seen.get(each.id)]
    ]


def _question(call: Call, row: Row) -> QuestionView | None:
    if not may_read(call.user, row.job):
        return None
    # Outside its sweep's row, a job stands only for itself.
    return question_view(call, row.job if row.group else replace(row.job, group_id=None))


async def _log_tail(call: Call, job: JobRecord) -> str | None:
    if not (job.attempts and may_read(call.user, job)):
        return None
    attempt = job.attempts[-1]
    rank = next((rank for rank, part in enumerate(attempt.parts) if part.first_to_fail), 0)
    _, piece = await call.service.logs.piece(job, attempt.number, rank, None, _LOG_TAIL_BYTES)
    return piece.decode(errors="replace")
