"""The reply to a submission."""

from typing import cast

from msgspec import Struct

from dibs.api.call import Call
from dibs.api.views.jobs import shown_attempt
from dibs.control.execution import interruptions
from dibs.control.jobs.previews import Preview
from dibs.control.nodes.node_status import describe_first
from dibs.control.services.jobs.submissions import Submitted
from dibs.model.job import JobRecord
from dibs.model.reasons import Reason
from dibs.model.states import Status
from dibs.model.summary import JobSummary


class SubmitReply(Struct, kw_only=True):
    """For a sweep or an array, whatever speaks of one job is about the first."""

    success: bool = True
    job_id: str | None = None
    group_id: str | None = None
    number: int | None = None
    group_number: int | None = None
    job_ids: list[str] = []
    count: int = 0  # of the jobs that it made, or would make
    status: str
    allocated_gpus: tuple[int, ...] | None = None
    gpu_fraction: float | None = None
    allocated_worker_id: str | None = None
    nodes: tuple[str, ...] = ()  # unless it runs on the server's machine alone
    queue_position: int | None = None
    requires_approval: bool = False
    approval_id: int | None = None
    estimated_cost: float = 0.0
    error: str | None = None
    reason: str | None = None
    waiting: Reason | None = None
    simulated: bool = False
    dry_run: bool = False
    warnings: tuple[str, ...] = ()


def submit_reply(call: Call, submitted: Submitted) -> SubmitReply:
    result = submitted.result
    job_ids = [] if isinstance(result, Preview) else [each.id for each in result]
    if isinstance(result, Preview):
        status = "running" if not result.reason else "queued" if result.position else "blocked"
        reply = SubmitReply(status=status, estimated_cost=result.estimated_cost, dry_run=True)
        gpus, position, reason = result.gpus, result.position, result.reason
        nodes, reply.count, reply.gpu_fraction = result.nodes, result.count, result.gpu_fraction
    elif isinstance(job := result[0], JobSummary):
        warning = f"this repeats the request that made {job.id}, which has been deleted since"
        return SubmitReply(
            job_id=job.id,
            group_id=job.group_id,
            number=job.number,
            group_number=job.group_number,
            job_ids=job_ids,
            count=len(result),
            status=job.status.value,
            warnings=(*submitted.warnings, warning),
        )
    else:
        status = "queued" if job.status is Status.PENDING else job.status.value
        reply = SubmitReply(job_id=job.id, status=status, approval_id=job.approval_id)
        reply.group_id, reply.job_ids, reply.count = job.group_id, job_ids, len(result)
        reply.number, reply.group_number = job.number, job.group_number
        reply.estimated_cost = sum(
            j.spec.estimated_cost for j in result if isinstance(j, JobRecord)
        )
        standing, attempt = call.queries.wait_status(job), shown_attempt(job)
        gpus, position, reason = attempt.gpus if attempt else (), standing.position, standing.reason
        reply.gpu_fraction = attempt.gpu_fraction if attempt else None
        nodes = attempt.nodes if attempt and not job.spec.cloud else ()
    reason = call.redactor.reason(reason)
    reply.requires_approval = status == "blocked"
    reply.allocated_gpus = None if reason else gpus
    reply.queue_position = position or None
    reply.waiting, reply.reason = reason, reason.message if reason else None
    if not isinstance(result, Preview) and isinstance(job, JobRecord) and job.ended:
        reply.reason = job.error
    reply.allocated_worker_id, reply.simulated = call.ask(describe_first, nodes)
    reply.nodes = () if nodes == (call.queries.node.name,) else nodes
    reply.warnings = submitted.warnings
    is_stored = not isinstance(result, Preview) and isinstance(job, JobRecord)
    if is_stored and (notice := call.ask(interruptions.notice, cast(JobRecord, job))):
        reply.warnings += (call.redactor.text(notice),)
    return reply
