"""Each promise of a feature is broken on purpose, to show that the judge notices."""

import math

import pytest
from msgspec.structs import replace

from dibs.backends.local import LocalBackend
from dibs.control.execution import (
    advance_bookings,
    attempts,
    dependencies,
    eviction_notices,
    idle_jobs,
)
from dibs.control.jobs import actions, results
from dibs.control.jobs.edits import job_edits
from dibs.control.jobs.staging import SliceWriter
from dibs.control.loop import commands
from dibs.control.loop.error_line_reader import ErrorLineReader
from dibs.control.state.bulk import changes as bulk_changes
from dibs.control.state.closures import Closures
from dibs.control.state.fleet import Fleet
from dibs.control.state.prerequisites.namesakes import Namesakes
from dibs.control.state.trees import Trees as HeldTrees
from dibs.model.job import JobSpec
from dibs.model.snapshots import HeldTree
from dibs.model.states import Status
from dibs.node import runner
from dibs.node.keeper.record import Record
from dibs.scheduler.messages import SetWithheld
from tests.simulation import features
from tests.simulation.people import People
from tests.simulation.timeline import Violation

PLANTED = []


def caught_as(symptom, *chosen):
    def register(plant):
        PLANTED.append(pytest.param(plant, chosen, symptom, id=plant.__name__))
        return plant

    return register


def mostly_follow(patch, kind):
    def conditions(people, conditions=People._conditions):
        return {kind: [next(iter(people._jobs))]} if people._jobs else conditions(people)

    patch.setattr(People, "_conditions", conditions)


@caught_as("has not failed", features.Results)
def take_any_end_for_a_failure(patch):
    mostly_follow(patch, "after_failed")
    patch.setattr(dependencies, "_give_up_all", lambda *_: None)


@caught_as("is cancelled after", features.Results)
def cancel_a_follower_whose_job_ended_as_it_should(patch):
    def give_up_all(state, dependency, why, give_up_all=dependencies._give_up_all):
        give_up_all(state, replace(dependency, failure=not dependency.failure), why)
        give_up_all(state, dependency, why)

    mostly_follow(patch, "after")
    patch.setattr(dependencies, "_give_up_all", give_up_all)


@caught_as("before its namesake", features.Turns)
def let_a_job_pass_its_namesakes(patch):
    patch.setattr(Namesakes, "_ahead_of", lambda *_: None)


@caught_as("two namesakes run at once", features.Turns)
def let_namesakes_run_together(patch):
    let_a_job_pass_its_namesakes(patch)
    patch.setattr(features.Turns, "committed", lambda *_: None)  # which would see it first


@caught_as("node that it may not use", features.ChosenNodes)
def forget_which_nodes_a_job_excludes(patch):
    request = property(lambda spec: replace(spec.request, excluded_nodes=()))
    patch.setattr(JobSpec, "scheduled_request", request)


@caught_as("the result of", features.Results)
def lose_the_result_in_a_record(patch):
    patch.setattr(Record, "result", lambda _: None)


@caught_as("the error line of", features.Results)
def pass_on_a_failure_without_its_line(patch):
    patch.setattr(ErrorLineReader, "_read", lambda *_: None)


@caught_as("was not warned", features.WarnSignals)
def leave_the_warning_out_of_a_keepers_order(patch):
    def options(stated, options=runner._options_for_keeper):
        return options(stated) | {"warn_signal": None}

    patch.setattr(runner, "_options_for_keeper", options)


@caught_as("asked to run again", features.WarnSignals)
def take_the_exit_of_a_job_that_requeued_itself_for_its_end(patch):
    def outcome_of(job, attempt, report, outcome_of=attempts._outcome_of):
        attempt.parts[0].asked_to_rerun = False
        return outcome_of(job, attempt, report)

    patch.setattr(attempts, "_outcome_of", outcome_of)


@caught_as("GPU that is broken", features.GpuFaults)
def overlook_a_gpus_fault(patch):
    def node(backend):
        seen = backend._monitor.node
        return replace(seen, devices=tuple(replace(each, fault=None) for each in seen.devices))

    patch.setattr(LocalBackend, "node", property(node))


@caught_as("GPU that is rested", features.GpuFaults)
def store_a_rest_and_tell_the_scheduler_nothing(patch):
    patch.setattr(Fleet, "set_gpu_health", lambda fleet, *entry: fleet._gpu_health.put(*entry))


@caught_as("had not idled", features.IdleJobs)
def stop_an_idle_job_too_soon(patch):
    patch.setattr(idle_jobs, "timeout_of", lambda *_: 0.1)


@caught_as("nobody waited", features.IdleJobs)
def stop_an_idle_job_that_is_in_nobodys_way(patch):
    def review(state):
        for job in state.running_jobs():
            if idle_jobs._idle_seconds(state, job) >= (idle_jobs.timeout_of(state, job) or 1e9):
                idle_jobs.interventions.stop(state, job, attempts.Outcome.STOPPED, "it idled")

    patch.setattr(idle_jobs, "review", review)


@caught_as("before its notice ran out", features.Notices)
def evict_without_a_notice(patch):
    patch.setattr(eviction_notices, "_LONGEST_SECONDS", 0)


@caught_as("never finished", features.Notices)
def never_stop_a_job_that_has_had_its_notice(patch):
    patch.setattr(eviction_notices, "review", lambda s: setattr(s, "next_notice_end", math.inf))


@caught_as("was started again", features.Notices)
def queue_an_interactive_job_again(patch):
    patch.setattr(JobSpec, "runs_once", False)


@caught_as("though it runs into|keeps the cards", features.Bookings)
def set_cards_aside_and_tell_the_scheduler_nothing(patch):
    def blackout(closures, booked, blackout=Closures.blackout_of_booking):
        return blackout(closures, replace(booked, starts=booked.starts + 99, ends=booked.ends + 99))

    patch.setattr(Closures, "blackout_of_booking", blackout)
    patch.setattr(advance_bookings, "_start", lambda *_: None)


@caught_as("is due, and was not started|did not get the cards", features.Bookings)
def leave_a_due_booking_to_wait_like_any_job(patch):
    patch.setattr(advance_bookings, "_start", lambda *_: None)


@caught_as("nobody asked for that", features.Deletions)
def purge_other_jobs_too(patch):
    def purge(state, caller, chosen, purge=actions.purge):
        waiting = [job for job in state.jobs.values() if job.status is Status.PENDING]
        waiting = [job for job in waiting if job.number not in state.changes.new_jobs]
        return purge(
            state, state.directory.owner, list({j.id: j for j in (*chosen, *waiting)}.values())
        )

    patch.setattr(actions, "purge", purge)


@caught_as("never erased", features.Deletions)
def keep_the_logs_of_a_deleted_job(patch):
    def erase(backend, jobs, erase=LocalBackend.erase):
        if backend.node.name != "server":
            erase(backend, jobs)

    patch.setattr(LocalBackend, "erase", erase)


@caught_as("only a part of", features.GroupEdits)
def edit_all_but_one_job_of_a_group(patch):
    def prepare(state, caller, revisions, *rest, prepare=job_edits.prepare):
        return prepare(state, caller, revisions[:-1] or revisions, *rest)

    patch.setattr(job_edits, "prepare", prepare)


@caught_as("before a stored change reached it", features.Slices)
def let_a_job_start_while_its_slice_is_to_come(patch):
    patch.setattr(bulk_changes, "SetWithheld", lambda job_ids, _: SetWithheld(job_ids, False))
    patch.setattr(commands, "_BETWEEN_SLICES_SECONDS", 1)


@caught_as("only a part of|was acknowledged, and is not stored", features.Slices)
def leave_out_the_last_slice_of_a_submission(patch):
    def slices(self, *args, slices=SliceWriter.slices, **named):
        return iter(list(slices(self, *args, **named))[:2])

    patch.setattr(SliceWriter, "slices", slices)


@caught_as("nobody had given it up", features.Trees)
def remove_a_tree_that_has_not_been_fetched(patch):
    patch.setattr(results, "is_spent", lambda state, tree: tree.survey is not None)


@caught_as("does not find what", features.Trees)
def start_each_attempt_in_a_new_tree(patch):
    patch.setattr(HeldTrees, "of", lambda *_: [])
    # The bug also leaves trees that nobody can discard, which these checks would see first.
    patch.setattr(features.Trees, "_check_removal", lambda *_: None)
    patch.setattr(features.Trees, "leftovers", lambda _: [])


@caught_as("had not been given up", features.Trees, features.Deletions)
def delete_a_job_whose_files_have_not_been_fetched(patch):
    patch.setattr(results, "unfetched_of", lambda *_: [])


@caught_as("never erased", features.Trees)
def never_remove_a_tree(patch):
    patch.setattr(HeldTree, "is_unfetched", True)
    patch.setattr(results, "is_spent", lambda *_: False)


@pytest.mark.parametrize(("plant", "chosen", "symptom"), PLANTED)
def test_it_catches_a_bug_that_is_planted_in_a_feature(
    simulate, monkeypatch, plant, chosen, symptom
):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom):
        all(simulate(seed, lambda world: world.storm(chosen)) for seed in range(25))
