"""Drafts an edit outside any turn, as a submission is drafted."""

from functools import lru_cache

from dibs.control.drafting import source_tree
from dibs.control.drafting.spec import redraft, with_files_kept
from dibs.control.drafting.sweeps import Redrafts, check_max_parallel, refuse_max_parallel
from dibs.control.jobs.actions import unfinished_of
from dibs.control.jobs.edits import group_edits, job_edits
from dibs.control.jobs.edits.job_edits import Revision, stated_in
from dibs.control.jobs.lookup import id_to_follow
from dibs.control.loop.runner import ControlLoop
from dibs.control.people import trust_checks
from dibs.control.permissions import changeable
from dibs.control.services.jobs.submissions import Submissions, check_options
from dibs.control.services.queries import Queries
from dibs.control.state.bulk.steps import LongList, between_turns, map_in_steps
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, Malformed, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import JobRecord
from dibs.model.options import OPTIONS
from dibs.model.people import User
from dibs.model.submission import Edit
from dibs.store.reader import Reader

_NOT_EDITABLE = [name for name, option in OPTIONS.items() if option.edit == "never"]


class Editing:
    def __init__(self, loop: ControlLoop, queries: Queries, submissions: Submissions) -> None:
        self._loop, self._queries, self._submissions = loop, queries, submissions

    async def edit(self, caller: User, target: JobRecord | GroupRef, edit: Edit) -> list[str]:
        """Edits a job, or a group's unfinished jobs, and returns warnings."""
        await self._loop.await_settled(lambda state: _require_settled(state, target))
        state = self._loop.state
        if isinstance(target, GroupRef):
            jobs = unfinished_of(state, caller, target)
        else:
            jobs = [] if changeable(caller, target).ended else [target]
        _check(target, edit)
        check_options(caller, edit, state.settings)
        if not jobs:
            raise WrongState(f"{target.id} has ended; `dibs retry` takes the same options")
        source_tree.refuse_anothers_snapshot(caller, jobs[0], edit)
        group_id = target.id if isinstance(target, GroupRef) else None
        before = None if edit.before is None else id_to_follow(state, caller, edit.before)
        now = await between_turns(map_in_steps(jobs, lambda j: (j.id, j.spec, j.payload_digest)))
        context = await self._submissions.context(state.directory.user(jobs[0].user_id), [edit])

        def draft(reader: Reader) -> list[Revision]:
            payload_of, made = lru_cache(maxsize=1)(reader.payload), Redrafts()
            for _, spec, digest in now:
                new = redraft(spec, payload_of(digest), edit, context)
                made.add(trust_checks.with_editor(caller, jobs[0].user_id, spec, digest, new))
            drafts = made.drafts
            if stated_in(edit).keys() & {"output", "error", "append_output", "name"}:
                drafts = with_files_kept(drafts)
            return LongList(Revision(*job, new) for job, new in zip(now, drafts, strict=True))

        revisions = await self._queries.read(draft)
        return await self._loop.do_in_steps(
            lambda state: job_edits.prepare(state, caller, revisions, edit, before, group_id)
        )


def _require_settled(state: StateView, target: JobRecord | GroupRef) -> None:
    if isinstance(target, GroupRef):
        group_edits.require_settled(state, target.id)
    else:
        state.bulk.require_settled([target.id], target.group_id)


def _check(target: JobRecord | GroupRef, edit: Edit) -> None:
    if not stated_in(edit):
        raise Malformed("say what to change")
    if not stated_in(edit).keys().isdisjoint(_NOT_EDITABLE):
        raise Invalid(f"{' and '.join(_NOT_EDITABLE)} are for new jobs")
    check_max_parallel(edit.max_parallel)
    if isinstance(target, JobRecord):
        refuse_max_parallel(target, edit)
        if target.group_id and edit.notify is not None:
            raise Invalid(f"a sweep sends one summary, so give notify to {target.group_id}")
