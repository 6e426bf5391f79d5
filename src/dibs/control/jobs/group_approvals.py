"""Approves or rejects all the open requests of a sweep, as one bulk change."""

from collections import defaultdict
from collections.abc import Sequence

from dibs.control.jobs.approvals import (
    Question,
    check_approvable,
    demand_of,
    find,
    grant,
    pending_request,
    question_about,
    refuse,
    request_of,
)
from dibs.control.jobs.staging import Overtaken, Prepared
from dibs.control.policy import budgets
from dibs.control.state.bulk.changes import slices_of_ids
from dibs.control.state.bulk.steps import Steps, map_in_steps, pause_if_large
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import AnswerEach, BulkChange
from dibs.model.errors import Invalid, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import JobRecord
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.text import listing


def answer_group(
    state: StateView,
    caller: User,
    group: GroupRef,
    yes: bool,
    notes: str | None,
    as_of: int | None = None,
) -> Steps[Prepared[list[JobRecord]]]:
    """Answers every open request of a sweep, or none. The result is their jobs.

    `as_of` is the newest of those requests when they were read. A sweep that an edit or a retry has
    changed is approved only with it.
    """
    state.bulk.require_settled(state.unfinished_ids(group.id), group.id)
    if (question := question_about(state, group.member)) is None:
        raise WrongState(f"no job of {group.id} awaits approval")
    yield from pause_if_large(question.jobs)
    blocked = [job for job in state.unfinished_in(group.id) if job.status is Status.BLOCKED]
    if not blocked or max(job.approval_id or 0 for job in blocked) > question.newest_id:
        raise Overtaken(f"a job of {group.id}")
    ids, requests = [job.id for job in blocked], [job.approval_id for job in blocked]
    added: dict[int, float] = {}
    yield from map_in_steps(blocked, lambda job: pending_request(state, caller, request_of(job)))
    if yes:
        yield from _refuse_if_mixed(group, blocked)
        _refuse_if_unread(state, group, question, as_of)
        added = yield from check_approvable(state, caller, blocked, group.id)

    def commit(state: State, change_id: int) -> list[JobRecord]:
        state.bulk.require_settled(ids, group.id)
        if [job.approval_id for job in blocked] != requests:
            raise Overtaken(f"a job of {group.id}")
        blocking = added.keys() & (budget.id for budget in state.spending.blocking(blocked[0]))
        if budgets.lacks_room(state, {each: added[each] for each in blocking}):
            raise Overtaken("what is left of a budget")
        answer = AnswerEach(caller.id, yes, notes, question.newest_id)
        change = BulkChange(answer, len(ids), group.id, reserved=added)
        with state.bulk.next_slice(state.bulk.begin(change_id, change, ids)) as part:
            for job in filter(None, map(state.jobs.get, part.job_ids)):
                answer_one(state, job, answer)
        return blocked

    return Prepared(commit, slices_of_ids(ids))


def answer_one(state: State, job: JobRecord, answer: AnswerEach) -> None:
    """Gives a job of a sweep the sweep's answer, unless its request has gone or is newer."""
    if (request := state.approvals.get(job.approval_id or 0)) and request.id <= answer.newest_id:
        reviewer = state.directory.user(answer.reviewer_id)
        (grant if answer.yes else refuse)(state, reviewer, request, answer.notes)


def _refuse_if_unread(
    state: StateView, group: GroupRef, question: Question, as_of: int | None
) -> None:
    """Refuses to approve a sweep that has changed since the approver read request `as_of`."""
    if as_of is not None and find(state, as_of).group_id != group.id:
        raise Invalid(f"request {as_of} is not one of {group.id}")
    if question.change and (as_of is None or as_of < question.newest_id):
        raise WrongState(
            f"{group.id} has changed ({question.change.describe()}), and now asks for "
            f"{question.summary}; to approve that: dibs approval approve {question.reference}"
        )


def _refuse_if_mixed(group: GroupRef, jobs: Sequence[JobRecord]) -> Steps[None]:
    """Refuses to approve a group whose jobs differ.

    Lists show one job for a whole group, so an edited job could pass unseen behind it.
    """
    kinds: dict[object, list[JobRecord]] = defaultdict(list)

    def sort(job: JobRecord) -> None:
        spec = job.spec
        size = spec.request, spec.replicas, spec.cloud, spec.own_time_limit, spec.retries
        kinds[size, spec.queue, spec.preemptible, spec.cwd, spec.image].append(job)

    yield from map_in_steps(jobs, sort)
    most, *fewer = sorted(kinds.values(), key=len, reverse=True)
    odd = [job for kind in fewer for job in kind]
    if odd:
        named = yield from map_in_steps(
            odd, lambda job: f"request {job.approval_id} (job {job.id}: {demand_of(job)})"
        )
        raise WrongState(
            f"the jobs of {group.id} differ; first answer {listing(named)}, and then the other "
            f"{len(most):,} (each {demand_of(most[0])})"
        )
