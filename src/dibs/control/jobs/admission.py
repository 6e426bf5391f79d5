"""Admission: queues the jobs of a submission, once however often it is repeated."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import advance_bookings, dependencies
from dibs.control.execution.dispatch import dispatch
from dibs.control.jobs import admission_checks, approvals, circles
from dibs.control.jobs.new_jobs import (
    admission_of,
    lifts_cancel_pause,
    new_job,
    screen_drafts,
    set_awaits,
    unused_number,
)
from dibs.control.jobs.previews import preview
from dibs.control.jobs.staging import Overtaken, Prepared, SliceReader, SliceWriter
from dibs.control.permissions import require_submitter
from dibs.control.policy import approval_rules
from dibs.control.state.bulk.changes import Underway
from dibs.control.state.bulk.steps import (
    Steps,
    at_once,
    is_large,
    slices_of,
)
from dibs.control.state.job_errors import blaming, plain_spec
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalNeed
from dibs.model.bulk_changes import AdmitEach, Slice
from dibs.model.errors import Invalid
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.people import User
from dibs.model.summary import JobSummary
from dibs.store import history


class Idempotency(Struct, frozen=True):
    """A key that the client chose, and a digest of the request that it came with."""

    key: str
    digest: str

    def stored(self, count: int) -> tuple[str, str]:
        """Returns the `idempotency_key` and the `request_digest` of the first of so many jobs."""
        return self.key, f"{self.digest} {count}"


class Admitted(Struct, frozen=True):
    """The jobs that a submission made, and warnings for the submitter."""

    jobs: Sequence[JobRecord | JobSummary]  # a repeated request's jobs may have been deleted
    warnings: list[str] = []
    more: range = range(0)  # the numbers of those past the first slice, which `with_all` fetches


def admit(
    state: State,
    caller: User,
    drafts: Sequence[JobDraft],
    idempotency: Idempotency | None,
    owner_id: int | None = None,
) -> Admitted:
    """Queues a job for each draft in this turn, or refuses them all.

    The jobs are the caller's, unless an admin retries someone else's and gives `owner_id`.
    """
    owner = state.directory.user(owner_id or caller.id)
    if idempotency and (earlier := find_repeated(state, owner, idempotency)):
        return earlier
    jobs, screening = at_once(screen_drafts(state, owner, drafts, state.last_number + 1))
    whys_never = at_once(set_awaits(state, jobs, drafts))
    if drafts[0].group_id:
        at_once(circles.check(state, jobs))
    elif jobs[0].retry_of and (jobs[0].awaits or jobs[0].spec.one_at_a_time):
        # The rest of a sweep that follows the old job would follow this one, which may wait for it.
        state.bulk.require_unawaited(jobs[0].retry_of)
    booked, warnings = advance_bookings.plan(state, jobs), screening.warnings
    if drafts[0].no_wait:
        at_once(preview(state, owner, drafts))
    dependencies.share_awaits(state, jobs)
    _note_submission(state, caller, owner, jobs[0], len(jobs))
    if idempotency:
        jobs[0].idempotency_key, jobs[0].request_digest = idempotency.stored(len(jobs))
    for job, draft, need, why_never in zip(jobs, drafts, screening.needs, whys_never, strict=True):
        state.changes.payloads[draft.payload_digest] = draft.payload
        _add(state, caller.name, job, need, why_never)
        if job.id in booked:
            warnings += advance_bookings.keep(state, job, booked[job.id])
    if drafts[0].no_wait:
        dispatch(state)  # before a later submission in this turn can pass it
    return Admitted(jobs, warnings)


def fits_one_turn(drafts: Sequence[JobDraft]) -> bool:
    """Whether the drafts are for `admit`. A booking's cards must be taken as they are found."""
    return not is_large(len(drafts)) or any(draft.spec.booking for draft in drafts)


def prepare(
    state: StateView,
    caller: User,
    drafts: Sequence[JobDraft],
    idempotency: Idempotency | None,
    owner_id: int | None = None,
    renamed: Sequence[JobRecord] = (),
) -> Steps[Prepared[Admitted]]:
    """Does what `admit` does, as a bulk change.

    A retry that renames its group gives the group's other jobs, as they are to be, in `renamed`.
    """
    owner, count = state.directory.user(owner_id or caller.id), len(drafts)
    if idempotency and (earlier := find_repeated(state, owner, idempotency)):
        return Prepared(lambda *_: earlier)
    within_limits = approval_rules.within_daily_limits(state, owner, count)
    jobs, screening = yield from screen_drafts(state, owner, drafts, unused_number(count))
    slice_writer, circle_check = SliceWriter(drafts), None
    if drafts[0].group_id:
        yield from set_awaits(state, jobs, drafts)
        circle_check = yield from circles.check(state, jobs, renamed)

    def commit(state: State, change_id: int) -> Admitted:
        if idempotency and (earlier := find_repeated(state, owner, idempotency)):
            return earlier
        require_submitter(state.directory.user(owner.id), state.settings)
        admission_checks.confirm(state, owner.id, screening)
        if approval_rules.within_daily_limits(state, owner, count) < within_limits:
            raise Overtaken("the number of today's jobs")
        if drafts[0].no_wait:
            at_once(preview(state, owner, drafts))
        awaited = [dependencies.evaluate(state, *each) for each in slice_writer.dependencies()]
        if circle_check:
            circle_check.confirm(state, (each for own in awaited for each in own.awaits))
        action = admission_of(state, caller, owner, drafts[0], state.last_number + 1)
        if idempotency:
            key, digest = idempotency.stored(count)
            action = replace(action, idempotency_key=key, request_digest=digest)
        numbers = range(action.first_number, action.first_number + count)
        state.last_number = state.remember("last_job_number", numbers[-1])
        change = slice_writer.change(action, action.group_id, screening.added)
        underway = state.bulk.begin(change_id, change, ())
        if rejoined := drafts[0].group_id:
            state.bulk.resizes[rejoined] += 1
        elif action.group_id:
            state.census.tallies.start(action.group_id)
        _note_submission(state, caller, owner, new_job(state, action, 0, drafts[0]), count)
        with state.bulk.next_slice(underway) as part:
            added = add_slice(state, underway, action, part)
        state.bulk.withhold_newcomers(underway, [job.id for job in added])
        if drafts[0].no_wait:
            dispatch(state)
        return Admitted(added, screening.warnings, numbers[len(added) :])

    return Prepared(commit, slice_writer.slices(jobs, screening.needs, are_new=True))


def add_slice(state: State, underway: Underway, action: AdmitEach, part: Slice) -> list[JobRecord]:
    slice_reader, added = SliceReader(state, underway, part), []
    for nth, screened in enumerate(part.screened, part.offset):
        added.append(job := new_job(state, action, nth, screened))
        if job.id in state.blamed:  # it is added only to be failed
            job.spec, job.payload_digest = plain_spec(job), ""
            _add(state, action.actor, job, None, None)
            continue
        with blaming(job.id, "submit"):
            job.spec, outlook = slice_reader.spec(screened), slice_reader.outlook(screened)
            job.awaits, job.awaits_list = outlook.awaits, outlook.awaits_list
            _add(state, action.actor, job, screened.need, outlook.why_never)
    return added


def with_all(state: StateView, admitted: Admitted) -> Steps[Admitted]:
    """Fetches the rest of a large submission's jobs, which must all have been added."""
    jobs = list(admitted.jobs)
    for numbers in slices_of(admitted.more):
        yield
        jobs += _numbered(state, numbers)
    return Admitted(jobs, admitted.warnings)


def _add(
    state: State, actor: str, job: JobRecord, need: ApprovalNeed | None, why_never: str | None
) -> None:
    if need:
        approvals.open_request(state, job, need, approvals.change_by_retry(job))
    cause = f"as a retry of {job.retry_of}" if job.retry_of else f"to queue {job.spec.queue}"
    state.add(job, actor, f"{cause}, held" if job.held else cause)
    if need:
        state.record(job, "blocked", SYSTEM, need.reason)
    else:
        state.note_admitted(job)
    if why_never:
        dependencies.give_up(state, job, why_never)


def _note_submission(state: State, caller: User, owner: User, first: JobRecord, count: int) -> None:
    if lifts_cancel_pause(state, owner):
        state.cancel_pause.lift(owner.id)
    state.changes.submissions.append((owner.id, state.clock.wall(), count))
    if owner.id != caller.id:
        state.audit(caller, "job.retry", f"job {first.retry_of}", f"as {first.id}, of {owner.name}")


def find_repeated(state: StateView, caller: User, idempotency: Idempotency) -> Admitted | None:
    """Returns the jobs that an earlier request with this idempotency key made, if any.

    Only the first of them carries the key, with the request's digest and the number of jobs.
    """
    own = (job for job in state.changes.new_jobs.values() if job.user_id == caller.id)
    uncommitted = (job for job in own if job.idempotency_key == idempotency.key)
    first: JobRecord | JobSummary | None = next(uncommitted, None)
    if first is None and (first_id := state.store.submitted_with(caller.id, idempotency.key)):
        with state.store.read() as reader:
            first = history.job(reader, first_id)
    if first is None:
        return None
    digest, _, count = (first.request_digest or "").partition(" ")
    if digest != idempotency.digest:
        raise Invalid(f"this Idempotency-Key was used for a different request, job {first.id}")
    numbers = range(first.number, first.number + int(count or 1))
    head = next(slices_of(numbers))
    return Admitted(_numbered(state, head), more=numbers[len(head) :])


def _numbered(state: StateView, numbers: Sequence[int]) -> list[JobRecord | JobSummary]:
    """Returns the jobs that have these consecutive numbers, kept or deleted."""
    known = (state.jobs.get(state.job_id_for(n)) or state.changes.new_jobs.get(n) for n in numbers)
    found: dict[int, JobRecord | JobSummary] = {job.number: job for job in known if job}
    if missing := [number for number in numbers if number not in found]:
        with state.store.read() as reader:
            found |= {job.number: job for job in reader.numbered(missing)}
            found |= {job.number: job for job in history.deleted_among(reader, numbers)}
    return [found[number] for number in numbers if number in found]
