"""Sweeps and arrays as replies show them."""

from msgspec import Struct

from dibs.api.call import Call
from dibs.api.views.jobs import JobView, job_view
from dibs.model.group import GroupRecord
from dibs.model.job import JobRecord
from dibs.model.placeholders import fill
from dibs.model.states import ENDED, Status

_MOST_CAUSES = 20


class CauseView(Struct):
    """The failed jobs of a group whose error lines differ only in numbers, paths and the like."""

    cause: str  # its id
    error_line: str  # of the first of them
    count: int
    job_ids: list[str]  # the first few


class GroupView(Struct, kw_only=True):
    """A sweep or an array. In its counts, a retry stands in place of the job that it retries."""

    group_id: str
    number: int
    name: str
    status: Status
    is_terminal: bool
    size: int
    counts: dict[Status, int]
    deleted: int  # deleted jobs still count in `size` and `counts`
    held: int  # of those that are pending or blocked
    retried: dict[Status, int]  # the jobs that retries have replaced, by how they ended
    causes: list[CauseView]  # the commonest; none for those who may not read its logs
    other_causes: int  # how many more there are
    max_parallel: int | None
    foremost: JobView  # its first job that waits, or else one that runs or has ended


class Entry(Struct):
    """A job or a group. The other field is null."""

    job: JobView | None = None
    group: GroupView | None = None


class Edited(Entry, kw_only=True):
    warnings: list[str]


def group_view(call: Call, group: GroupRecord) -> GroupView:
    point, foremost = group.member.spec.point, job_view(call, group.member)
    assert point is not None
    assert group.member.group_number is not None
    # A group that was never named goes by its command, whatever names its jobs have since got.
    is_secret = foremost.redacted and foremost.name != fill(point.title, dict(point.values))
    causes = [] if foremost.redacted else group.causes
    return GroupView(
        group_id=group.id,
        number=group.member.group_number,
        name=foremost.metadata.run_name if is_secret else point.title,
        status=group.status,
        is_terminal=group.status in ENDED,
        size=sum(group.counts.values()),
        counts=group.counts,
        deleted=group.deleted,
        held=group.held,
        retried=group.retried,
        causes=[
            CauseView(each.id, call.redactor.text(each.error_line), each.size, each.job_ids)
            for each in causes[:_MOST_CAUSES]
        ],
        other_causes=len(causes[_MOST_CAUSES:]),
        max_parallel=point.max_parallel,
        foremost=foremost,
    )


def entry(call: Call, found: JobRecord | GroupRecord) -> Entry:
    if isinstance(found, JobRecord):
        return Entry(job=job_view(call, found))
    return Entry(group=group_view(call, found))
