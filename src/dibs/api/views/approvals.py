"""What an approver is asked, as replies show it."""

import math

from msgspec import Struct

from dibs.api.call import Call
from dibs.model.job import JobRecord


class QuestionView(Struct, kw_only=True):
    """One job's open request for approval, or all those of a sweep."""

    title: str
    summary: str
    jobs: int
    gpu_hours: float | None  # null if a job has no time limit
    estimated_cost: float
    changed: str | None  # what an edit, or a retry within the sweep, has changed
    as_of: int  # the id of the newest request
    reference: str  # what `dibs approval approve` takes


def question_view(call: Call, job: JobRecord) -> QuestionView | None:
    if (question := call.queries.question_about(job)) is None:
        return None
    return QuestionView(
        title=job.spec.point.title if job.spec.point and job.group_id else job.spec.title,
        summary=question.summary,
        jobs=question.jobs,
        gpu_hours=bounded(question.gpu_hours),
        estimated_cost=question.usd,
        changed=question.change.describe() if question.change else None,
        as_of=question.newest_id,
        reference=question.reference,
    )


def bounded(gpu_hours: float) -> float | None:
    """Returns the hours as JSON can hold them: None where they have no bound."""
    return None if math.isinf(gpu_hours) else round(gpu_hours, 4)
