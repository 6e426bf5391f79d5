"""`/api/cloud/jobs`, which despite its name lists the jobs of every target."""

import codecs
import io
from collections.abc import AsyncIterator
from functools import partial

from litestar.params import FromPath, FromQuery
from litestar.response import Stream
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.compat.queue import JobDone
from dibs.api.compat.translation import QueueEntry, QueueSubmitted, narrow, queue_entry
from dibs.api.routes import Routes
from dibs.api.v1 import jobs
from dibs.api.views.jobs import job_view
from dibs.control.jobs import actions
from dibs.control.services.facade import Service
from dibs.control.services.pacing import map_paced
from dibs.model.cloud import LOCAL, REPLICATE, WEBHOOK_PATH
from dibs.model.errors import Invalid, NotFound
from dibs.model.job import JobFilter, JobRecord
from dibs.model.states import Status
from dibs.model.text import quote

_JOBS = "/api/cloud/jobs"
_JOB = _JOBS + "/{job_id:str}"

_NAME_OF = {status: status.value for status in Status} | {
    Status.PENDING: "queued",
    Status.BLOCKED: "pending",
}
_PROVIDER_OF = {"cloud": REPLICATE}
_BULK_PAGE_ROWS = 500
_STATUS_NAMED = {name: status for status, name in _NAME_OF.items()}
# A log is cut to this size, since both the server and the client hold it in memory whole.
_MOST_TEXT_BYTES = 4 * 2**20
_LONGEST_LINE = 64 * 1024

routes = Routes("SimpleTuner: jobs")


class CloudJobs(Struct):
    jobs: list[QueueEntry]
    total: int


class CloudJob(Struct):
    job: QueueEntry


class CloudStatus(Struct):
    job_id: str
    status: str
    success: bool = True


class CloudLogs(Struct):
    job_id: str
    logs: str
    truncated: bool


@routes.get(_JOBS, "List jobs, newest first")
async def cloud_jobs(
    request: Call,
    status: FromQuery[str | None] = None,
    job_type: FromQuery[str | None] = None,
    provider: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> CloudJobs:
    if status and status not in _STATUS_NAMED:
        raise Invalid(f"there is no status {quote(status)}; use {', '.join(_STATUS_NAMED)}")
    statuses = frozenset({_STATUS_NAMED[status]}) if status else None
    providers = set(filter(None, [provider, _PROVIDER_OF.get(job_type or "", job_type)]))
    if len(providers) > 1 or providers - {LOCAL, REPLICATE}:
        statuses, providers = frozenset(), set()
    wanted = JobFilter(
        statuses=statuses,
        provider=next(iter(providers), None),
        user_id=request.user.id if status and _is_bulk_action(request, limit) else None,
    )
    found, total = await request.queries.page(request.user, wanted, limit, offset)
    return CloudJobs(await map_paced(partial(_entry, request), found), total)


@routes.get(_JOB, "A job")
async def cloud_job(request: Call, job_id: FromPath[str]) -> CloudJob:
    await request.queries.nudge_forecast()
    return CloudJob(_entry(request, request.job_by_id(job_id)))


@routes.delete(_JOB, "Erase an ended job, with its logs")
async def cloud_delete(request: Call, job_id: FromPath[str]) -> JobDone:
    return JobDone((await request.do(actions.delete, request.id_for(job_id))).id)


@routes.action(_JOB + "/cancel", "Cancel a job in any state")
async def cloud_cancel(request: Call, job_id: FromPath[str]) -> CloudStatus:
    (job,) = await request.service.cancel(request.user, [request.id_for(job_id)])
    return CloudStatus(job.id, _NAME_OF[job.status])


@routes.action(_JOB + "/retry", "Submit a failed or cancelled job again")
async def cloud_retry(request: Call, job_id: FromPath[str]) -> QueueSubmitted:
    reply = await jobs.retry.fn(request, request.job_by_id(job_id).id)
    status = _NAME_OF[Status.BLOCKED] if reply.requires_approval else reply.status
    return narrow(reply, QueueSubmitted, status=status)


@routes.get(_JOB + "/logs", "The end of a job's latest output")
async def cloud_logs(request: Call, job_id: FromPath[str]) -> CloudLogs:
    job, logs = request.job_by_id(job_id), request.service.logs
    attempt = logs.choose_attempt(job, None, follow=False)
    logs.require_file(job, attempt)
    start = max(0, logs.size(job, attempt) - _MOST_TEXT_BYTES)
    text = b"".join([chunk async for chunk in logs.read(job, attempt, start)])
    notice = f"[dibs: {start:,} bytes are left out; `dibs logs {job.id}` prints all]\n"
    return CloudLogs(job.id, (notice if start else "") + text.decode(errors="replace"), start > 0)


@routes.get(
    _JOB + "/logs/stream",
    "A job's output until it ends, a line to an event",
    media_type="text/event-stream",
)
async def cloud_log_stream(request: Call, job_id: FromPath[str]) -> Stream:
    job, logs = request.job_by_id(job_id), request.service.logs
    logs.require_file(job, logs.choose_attempt(job, None, follow=True))
    return Stream(_as_events(request.service, job))


@routes.action(WEBHOOK_PATH, "For Replicate, which signs it", role=None)
async def replicate_webhook(request: Call) -> dict[str, bool]:
    await request.service.hear_from_cloud(request.headers, await request.body())
    return {"success": True}


def _is_bulk_action(call: Call, limit: int) -> bool:
    """Whether the caller is SimpleTuner's `cancel --all` or `purge`, which act on all they list.

    They are shown only the caller's jobs: they give up at the first job of someone else's, and an
    admin's would empty the whole lab.
    """
    agent = call.headers.get("user-agent", "")
    return (
        limit == _BULK_PAGE_ROWS
        and agent.startswith("Python-urllib")
        and "offset" in call.query_params
    )


def _entry(call: Call, job: JobRecord) -> QueueEntry:
    return queue_entry(job_view(call, job), status=_NAME_OF[job.status])


async def _as_events(service: Service, job: JobRecord) -> AsyncIterator[str]:
    attempt = service.logs.choose_attempt(job, None, follow=True)
    status = "deleted"
    while True:
        async for lines in _lines(service.logs.follow(job, attempt, 0)):
            # The client takes these words for the end of the stream, wherever they stand.
            yield "".join(f"data: {line}\n\n" for line in lines).replace(
                "event: done", "event:\tdone"
            )
        try:
            job = service.queries.job(job.id)
        except NotFound:
            break
        if job.ended and len(job.attempts) <= attempt:
            status = job.status.value
            break
        attempt += 1
    yield f"event: done\ndata: {status}\n\n"


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[str]]:
    """Splits chunks into lines. A carriage return ends one too, since an event cannot hold it."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), True)
    unfinished = ""
    async for chunk in chunks:
        *lines, unfinished = (unfinished + decoder.decode(chunk)).split("\n")
        if len(unfinished) >= _LONGEST_LINE:
            lines, unfinished = [*lines, unfinished], ""
        if lines:
            yield lines
    if rest := unfinished + decoder.decode(b"", final=True):
        yield rest.removesuffix("\n").split("\n")
