"""The titles and texts of notifications."""

from collections.abc import Sequence

from dibs.control.jobs.approvals import Question, demand_of
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.failure_causes import by_cause
from dibs.model.job import Event, JobRecord
from dibs.model.notifications import LogRef, Notice, Topic
from dibs.model.states import Status
from dibs.model.text import failure_cause, listing, plural, printable
from dibs.model.units import format_duration
from dibs.notify.log_tail import variables_of, without_secrets
from dibs.store.sweep_rows import error_lines

_VERB_OF = {
    Topic.COMPLETED: "completed",
    Topic.FAILED: "failed",
    Topic.CANCELLED: "was cancelled",
    Topic.EVICTED: "was evicted",
    Topic.APPROVAL: "needs approval",
    Topic.UNWATCHED: "is out of reach",
    Topic.WARNING: "has a warning",
}
_REQUEUED = "It goes back to its place in the queue."
_MOST_FAILURES_NAMED = 5
_LONGEST_NAME, _LONGEST_LINE = 60, 400


def of_job(state: StateView, job: JobRecord, topic: Topic, event: Event) -> Notice:
    title = f"Job {job.id} ({_short(job.spec.title)}) {_VERB_OF[topic]}"
    cause = None if topic is Topic.COMPLETED else f"Cause: {event.cause}"
    said = _error_line(state, job) if topic is Topic.FAILED else None
    lines = [cause, said and f"Error: {said}", _owner(job), _describe_run(job)]
    if topic is Topic.APPROVAL:
        lines.append(f"It asks for {demand_of(job)}")
        lines.append(f"To answer: dibs approval approve {job.approval_id}, or reject")
    else:
        lines += [_REQUEUED if topic is Topic.EVICTED else None, f"More: dibs show {job.id}"]
    return _notice(topic, title, lines, _log_of(job) if topic is Topic.FAILED else None)


def group_blocked(job: JobRecord, question: Question, event: Event) -> Notice:
    title = f"{_group(job)} needs approval for {plural(question.jobs, 'job')}"
    answer = f"To answer: dibs approval approve {question.reference}, or reject"
    lines = [f"Cause: {event.cause}", _owner(job), f"It asks for {question.summary}", answer]
    return _notice(Topic.APPROVAL, title, lines)


def group_evicted(job: JobRecord, event: Event) -> Notice:
    title = f"{_group(job)} had a job evicted"
    lines = [f"{_member(job)}: {event.cause}", _REQUEUED, "Further evictions are not reported."]
    return _notice(Topic.EVICTED, title, lines)


def group_warned(job: JobRecord, event: Event) -> Notice:
    more = f"Like warnings of its other jobs are not sent; `dibs list {job.group_id}` shows them."
    lines = [f"{_member(job)}: {event.cause}", more]
    return _notice(Topic.WARNING, f"{_group(job)} has a warning", lines)


def summary(state: State, last: JobRecord) -> Notice:
    """Returns the summary of a group whose jobs have all ended, with `last` the last of them."""
    assert last.group_id
    counts = state.count_members(last.group_id)
    ends = [end for end in (Status.FAILED, Status.CANCELLED, Status.COMPLETED) if counts[end]]
    totals = ", ".join(f"{counts[end]} {end}" for end in reversed(ends))
    named = _worth_naming(state, last.group_id) if counts[Status.FAILED] else []
    failed = [job for job in map(state.find, named) if job]
    lines = [_owner(last)]
    for job in failed:
        lines.append(f"{_member(job)} failed: {failure_cause(job.error, _error_line(state, job))}")
    if unnamed := counts[Status.FAILED] - len(failed):
        lines.append(f"{unnamed} more failed.")
    lines.append(f"More: dibs show {last.group_id}")
    if failed:
        lines.append(f"To run the failures again: dibs retry {last.group_id} --failed")
    log = next(filter(None, map(_log_of, failed)), None)
    topic = Topic((ends or [last.status])[0].value)
    return _notice(topic, f"{_group(last)} has ended: {totals}", lines, log)


def _worth_naming(state: State, group_id: str) -> list[str]:
    """Returns the first failures of a group, but one of each cause before a second of any."""
    with state.store.read() as reader:
        lines = dict(error_lines(reader, group_id))
    # The store has yet to hear of those that have failed in this turn.
    for job in (*state.changes.changed_jobs.values(), *state.changes.new_jobs.values()):
        if job.group_id == group_id:
            lines.pop(job.retry_of or "", None)
            if job.error_line:
                lines[job.id] = job.error_line
    if len(failed_ids := list(lines)) <= _MOST_FAILURES_NAMED:
        return failed_ids
    causes = by_cause(lines.items())
    firsts = [cause.job_ids[0] for cause in causes]
    return list(dict.fromkeys([*firsts, *failed_ids]))[:_MOST_FAILURES_NAMED]


def _error_line(state: StateView, job: JobRecord) -> str | None:
    """Returns what the job's output says of its failure, with its secrets hidden as in its log."""
    if not (job.error_line and job.error_line != job.error and job.payload_digest):
        return None
    return without_secrets(job.error_line, variables_of(job, state.payload(job)))


def _notice(
    topic: Topic, title: str, lines: Sequence[str | None], log: LogRef | None = None
) -> Notice:
    text = "\n".join(_short(line, _LONGEST_LINE) for line in lines if line)
    return Notice(topic=topic, title=title, text=text, log=log)


def _short(text: str, most: int = _LONGEST_NAME) -> str:
    shown = printable(text[: most + 1])
    return shown if len(shown) <= most else f"{shown[: most - 3]}..."


def _group(job: JobRecord) -> str:
    assert job.spec.point
    return f"Sweep {job.group_id} ({_short(job.spec.point.title)})"


def _member(job: JobRecord) -> str:
    values = job.spec.point.values if job.spec.point else ()
    return f"Job {job.id} ({_short(' '.join(f'{name}={value}' for name, value in values))})"


def _owner(job: JobRecord) -> str:
    return f"Of {job.user}, in queue {job.spec.queue}"


def _describe_run(job: JobRecord) -> str | None:
    attempt = job.attempts[-1] if job.attempts else None
    if attempt is None or attempt.ended_at is None:
        return None
    took = format_duration(round(attempt.ended_at - attempt.started_at))
    nth = f" in attempt {attempt.number}" if attempt.number > 1 else ""
    cost = f", for ${job.cost:,.2f}" if job.cost else ""
    return f"Ran {took} on {listing(list(dict.fromkeys(attempt.nodes)))}{nth}{cost}"


def _log_of(job: JobRecord) -> LogRef | None:
    """Returns the log of the job's latest attempt: in a gang, of the rank that failed first."""
    if not job.attempts:
        return None
    attempt = job.attempts[-1]
    rank = next((rank for rank, replica in enumerate(attempt.parts) if replica.first_to_fail), 0)
    return LogRef(job.id, attempt.number, rank)
