"""Applies the next slice of a bulk change.

A slice refuses nothing, and passes over a job that has ended or moved on since its change began.
"""

from dibs.control.execution import dependencies
from dibs.control.jobs import actions, admission, group_approvals, restore_holds
from dibs.control.jobs.edits import group_edits, job_edits, reorder
from dibs.control.state.bulk.changes import Underway
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.model import bulk_changes as bulk
from dibs.model.errors import NoRoom
from dibs.model.job import JobRecord
from dibs.model.states import Status


def advance(state: State, is_held_up: bool = False) -> NoRoom | None:
    """Applies one slice. A full disk holds up only submissions.

    If those are all that is left, it returns the error, since raising it would drop the state.
    Once one `is_held_up`, they go last, since a disk with a little room fails their commits.
    """
    state.bulk.discard_some()
    no_room = None
    others_first = is_held_up and not all(u.is_admission for u in state.bulk.underway.values())
    for _ in range(len(state.bulk.underway)):
        underway = state.bulk.next_due()
        if underway.is_admission and others_first:
            continue
        try:
            if underway.is_admission:
                state.store.database.require_room()
        except NoRoom as error:
            no_room = error
            continue
        with state.bulk.next_slice(underway) as part:
            restore_holds.follow_change(state, underway, _apply_slice(state, underway, part))
        return None
    return no_room


def _apply_slice(state: State, underway: Underway, part: bulk.Slice) -> list[str]:
    """Returns the ids of the slice's jobs."""
    match action := underway.change.action:
        case bulk.AdmitEach():
            added = admission.add_slice(state, underway, action, part)
            if cancel := underway.change.cancel:
                for job in added:
                    if not (job.ended or job.id in state.blamed):
                        with blaming(job.id):
                            _apply(state, job, cancel)
            return [job.id for job in added]
        case bulk.EditEach():
            job_edits.apply_slice(state, underway, action, part)
        case bulk.AnnotateEach():
            job_edits.annotate_slice(state, action, part)
        case bulk.MoveEach():
            reorder.apply_slice(state, action, part)
        case bulk.RenameEach() | bulk.LimitEach():
            for job in state.find_all(part.job_ids):
                if job.id not in state.blamed:
                    with blaming(job.id):
                        group_edits.apply(state, job, action)
        case _:
            for job in filter(None, map(state.jobs.get, part.job_ids)):
                with blaming(job.id):
                    _apply(state, job, action)
    return part.job_ids


def _apply(state: State, job: JobRecord, action: bulk.BulkAction) -> None:
    is_waiting = job.status is not Status.RUNNING
    match action:
        case bulk.CancelEach(actor, cause):
            actions.cancel_one(state, job, actor, cause)
        case bulk.HoldEach(actor, held) if is_waiting and job.held != held:
            actions.change_hold(state, actor, job, held)
        case bulk.PrioritiseEach(actor, priority) if is_waiting:
            actions.override_priority(state, actor, job, priority)
        case bulk.AnswerEach():
            group_approvals.answer_one(state, job, action)
        case bulk.FreeEach(cause) if is_waiting:
            dependencies.note_met(state, job, cause)
        case bulk.RescheduleEach():
            state.reschedule(job)
