"""Removes the jobs that `job_visibility` hides from a user from the texts that the user reads.

Reasons, events and faults are written once, for every reader, so they are redacted as they are
read.
"""

import re
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from dibs.control.permissions import sees_jobs_of, visibility_scope
from dibs.control.state.view import StateView
from dibs.model.job import GROUP_PREFIX, SYSTEM, Event, JobRecord
from dibs.model.people import User
from dibs.model.reasons import Reason
from dibs.model.summary import JobSummary
from dibs.store import history

_ID = rf"\b{GROUP_PREFIX}?[0-9a-f]{{8}}\b"
# Matches "job A", "jobs A, B and 3 more", or an eviction's "job A of ada:".
_MENTION = re.compile(
    rf"(?P<noun>\bjobs? )?(?P<ids>{_ID}(?:, {_ID})*)(?P<more> and \d+ more)?(?: of [^\s:]+(?=:))?"
)

Text = TypeVar("Text", str, str | None)


class Redactor:
    """Redacts for one reader. Make one for each reply, since it remembers what it has looked up."""

    def __init__(self, state: StateView, reader: User) -> None:
        self._state, self._reader = state, reader
        self._is_restricted = visibility_scope(reader, state.settings) is not None
        self._hidden: dict[str, bool] = {}

    def hides(self, job_or_group: str | None) -> bool:
        """Whether that is the id of a job, or a group, that the reader may not see."""
        if not self._is_restricted or job_or_group is None:
            return False
        if job_or_group not in self._hidden:
            # Events go on naming a job after it has been deleted.
            job = find_even_deleted(self._state, job_or_group.removeprefix(GROUP_PREFIX))
            self._hidden[job_or_group] = job is not None and not sees_jobs_of(
                self._reader, job.user_id, job.team, self._state.settings
            )
        return self._hidden[job_or_group]

    def visible(self, ids: Iterable[str]) -> list[str]:
        return [each for each in ids if not self.hides(each)]

    def text(self, text: Text) -> Text:
        return _MENTION.sub(self._reworded, text) if text and self._is_restricted else text

    def reason(self, reason: Reason | None) -> Reason | None:
        """Returns the reason without hidden jobs, which `hidden_blockers` counts instead."""
        if reason is None or not self._is_restricted:
            return reason
        blockers, numbers = tuple(self.visible(reason.blockers)), reason.numbers
        if hidden := len(reason.blockers) - len(blockers):
            numbers = numbers | {"hidden_blockers": hidden}
        message, remedy = self.text(reason.message), self.text(reason.remedy)
        return Reason(reason.code, message, numbers, blockers, remedy)

    def event(self, event: Event) -> Event:
        if (cause := self.text(event.cause)) == event.cause:
            return event
        # The actor of an eviction is the owner of the job that it made room for.
        return replace(event, cause=cause, actor=SYSTEM if event.kind == "evicted" else event.actor)

    def _reworded(self, mention: re.Match[str]) -> str:
        ids = mention["ids"].split(", ")
        if (shown := self.visible(ids)) == ids:
            return mention[0]
        noun = "sweep" if ids[0].startswith(GROUP_PREFIX) else "job"
        is_one = len(ids) - len(shown) == 1 and not mention["more"]
        others = f"someone else's {noun}" if is_one else f"someone else's {noun}s"
        if not shown:
            return others
        return f"{'job' if len(shown) == 1 else 'jobs'} {', '.join(shown)} and {others}"


def find_even_deleted(state: StateView, job_id: str) -> JobRecord | JobSummary | None:
    """Returns the job or, if it has been deleted, the summary that its tombstone keeps."""
    if job := state.find(job_id):
        return job
    with state.store.read() as reader:
        return history.job(reader, job_id)
