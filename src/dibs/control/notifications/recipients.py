"""Decides who is notified of a turn's events, and puts their messages in the outbox.

It runs before the commit, so an event and its messages are committed together or not at all.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from dibs.control.execution.interventions import WARNING, subject_of
from dibs.control.execution.silence import UNWATCHED
from dibs.control.jobs.approvals import question_about
from dibs.control.notifications import templates
from dibs.control.policy.redaction import Redactor
from dibs.control.state.job_errors import is_outage, log_cause
from dibs.control.state.live import State
from dibs.control.state.outbox import Lane, lane_of, merged
from dibs.control.state.view import StateView
from dibs.model.job import SYSTEM, Event, JobFilter, JobRecord
from dibs.model.notifications import SILENT, Destination, Message, Notice, Topic, scheme_of
from dibs.model.states import Status

_TOPIC_OF = {
    Status.COMPLETED.value: Topic.COMPLETED,
    Status.FAILED.value: Topic.FAILED,
    Status.CANCELLED.value: Topic.CANCELLED,
    "evicted": Topic.EVICTED,
    "blocked": Topic.APPROVAL,
    UNWATCHED: Topic.UNWATCHED,
    WARNING: Topic.WARNING,
}
_ENDS = (Topic.COMPLETED, Topic.FAILED, Topic.CANCELLED)
# More of one topic than this in one turn, or in all the slices of a cancel, share a message.
_MOST_AT_ONCE = 5
# Anyone's cancels keep a message open, and so hold up its lane, and they may overlap without end.
_LONGEST_OPEN_SECONDS = 30.0


def follow(state: State) -> None:
    """Posts the messages for this turn's events."""
    batches: dict[tuple[Lane, Topic | None], list[Message]] = defaultdict(list)
    now, wall, is_cancelling = state.now(), state.clock.wall(), state.bulk.is_cancelling()
    for notice, destinations in _notices(state):
        # Several people may have the same URL, such as a shared channel. It gets one message.
        for to in {d.url: d for d in destinations[::-1] if d.takes(notice.topic)}.values():
            number = state.next_id("message")
            message = Message(id=number, to=to, notice=notice, created_at=wall, since=now, due=now)
            batches[lane_of(to), notice.topic].append(message)
    messages: list[Message] = []
    for (lane, topic), batch in batches.items():
        earlier: list[Message] = []
        if topic is Topic.CANCELLED:
            earlier = state.outbox.open_in(lane)
            batch[:] = [replace(message, is_open=is_cancelling) for message in batch]
        count = sum(message.stands_for for message in earlier) + len(batch)
        # Failures are never merged, since each quotes its own log.
        if count <= _MOST_AT_ONCE or topic is Topic.FAILED:
            messages += batch
        elif earlier:
            for message in earlier[1:]:
                state.outbox.remove(message)
            state.outbox.put(merged(earlier + batch))
        else:
            messages.append(merged(batch))
    for message in sorted(messages, key=lambda message: message.id):
        state.outbox.post(message)
    state.outbox.close(now - _LONGEST_OPEN_SECONDS if is_cancelling else math.inf)


def _notices(state: State) -> Iterator[tuple[Notice, list[Destination]]]:
    """Yields each notice with its destinations. A group gets one notice for each topic."""
    changes, reported, recipients = state.changes, state.outbox.evicted_groups, _Recipients(state)
    # The topic None stands for the ends of a group's jobs, which lead to its summary.
    of_groups: dict[tuple[str, Topic | None], list[tuple[JobRecord, Event]]] = defaultdict(list)
    for number, event in list(changes.events):
        if (topic := _TOPIC_OF.get(event.kind)) is None:
            continue
        job = changes.job_numbered(number)
        if topic is Topic.APPROVAL and job.status is not Status.BLOCKED:
            continue
        attempt = job.running_attempt
        if topic is Topic.UNWATCHED and not (attempt and any(p.silent for p in attempt.parts)):
            continue
        if job.group_id and topic is Topic.WARNING:
            yield from _group_warning(state, recipients, job, event)
            continue
        # Each job that is out of reach must be dealt with by itself, even in a group.
        if job.group_id and topic is not Topic.UNWATCHED:
            of_groups[job.group_id, None if topic in _ENDS else topic].append((job, event))
            continue
        with _recording_errors(state, job):
            if destinations := recipients.of(job, topic):
                told = _for_owner(state, job, event)
                yield templates.of_job(state, job, topic, told), destinations
    for group_id in [each for each in state.bulk.untold if not state.bulk.is_changing(each)]:
        if (untold := state.bulk.untold.pop(group_id))[0].status is Status.BLOCKED:
            of_groups[group_id, Topic.APPROVAL].insert(0, untold)
    for (group_id, topic), happened in of_groups.items():
        job, event = happened[-1]
        if topic is None and not state.has_ended(group_id):
            continue
        if topic is Topic.APPROVAL and state.bulk.is_changing(group_id):
            state.bulk.untold[group_id] = job, event
            continue
        if topic is None and group_id in reported:
            reported.remove(group_id)
        if topic is None and group_id in state.outbox.warned_groups:
            state.outbox.warned_groups.remove(group_id)
        with _recording_errors(state, job):
            destinations = recipients.of(job, topic) if topic else recipients.of_summary(job)
            if not destinations:
                continue
            if topic is None:
                yield templates.summary(state, job), destinations
            elif topic is Topic.APPROVAL:
                question = question_about(state, job)
                assert question is not None
                yield templates.group_blocked(job, question, event), destinations
            elif group_id not in reported:
                reported.put(group_id, True)
                yield templates.group_evicted(job, _for_owner(state, job, event)), destinations


def _group_warning(
    state: State, recipients: "_Recipients", job: JobRecord, event: Event
) -> Iterator[tuple[Notice, list[Destination]]]:
    """Yields the notice of a warning, if it is the first on its subject in the job's group."""
    warned, subject = state.outbox.warned_groups, subject_of(job, event.cause)
    if subject not in (before := warned.get(job.group_id or "", [])):
        with _recording_errors(state, job):
            if destinations := recipients.of(job, Topic.WARNING):
                warned.put(job.group_id, [*before, subject])
                yield templates.group_warned(job, _for_owner(state, job, event)), destinations


@contextmanager
def _recording_errors(state: State, job: JobRecord) -> Iterator[None]:
    """Records an error in writing a job's message as an event, without failing the job."""
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise
        state.record(job, "error", SYSTEM, log_cause(job.id, "write a message about", error))


def _for_owner(state: StateView, job: JobRecord, event: Event) -> Event:
    """Returns the event, redacted for the job's owner."""
    return Redactor(state, state.directory.user(job.user_id)).event(event)


class _Recipients:
    def __init__(self, state: StateView) -> None:
        self._state = state
        self._urls: dict[str, tuple[str, ...]] = {}  # by the payload's digest

    def of(self, job: JobRecord, topic: Topic | None) -> list[Destination]:
        """Returns the job's own destinations, then its owner's, and then its approvers'."""
        state, user = self._state, self._state.directory.user
        saved, found = state.outbox.destinations.values(), []
        if job.spec.notify != (SILENT,):
            found += [
                Destination(url=url, shown=scheme_of(url), user_id=job.user_id)
                for url in self._urls_of(job)
            ]
            found += [d for d in saved if d.user_id == job.user_id]
        if topic is Topic.APPROVAL and job.approval_id:
            level = state.approvals[job.approval_id].approver_level
            others = (d for d in saved if d.user_id != job.user_id)
            found += [d for d in others if user(d.user_id).level.reaches(level)]
        return [each for each in found if not user(each.user_id).disabled]

    def of_summary(self, last: JobRecord) -> list[Destination]:
        """Returns the destinations for a group's summary: those of its last job, and its newest.

        An edit or a retry changes `--notify` for the newest job, which need not end last.
        """
        with self._state.store.read() as reader:
            newest = reader.jobs(JobFilter(group_id=last.group_id), 1)
        later = [job for job in newest if job.number > last.number]
        return [each for job in (last, *later) for each in self.of(job, None)]

    def _urls_of(self, job: JobRecord) -> tuple[str, ...]:
        if job.spec.notify and job.payload_digest and job.payload_digest not in self._urls:
            self._urls[job.payload_digest] = self._state.payload(job).notify
        return self._urls.get(job.payload_digest, ())
