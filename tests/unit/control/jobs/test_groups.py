"""Sweeps, arrays and dependencies, turn by turn."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dibs.control.drafting.spec import draft_retry
from dibs.control.jobs import actions, admission, group_approvals, lookup
from dibs.control.jobs.admission import Idempotency
from dibs.control.jobs.edits import group_edits
from dibs.control.policy import budgets
from dibs.control.policy.budgets import BudgetForm
from dibs.control.state.bulk.steps import at_once
from dibs.model import placeholders
from dibs.model.accounting import BudgetAction
from dibs.model.errors import DibsError, Forbidden, Invalid, Rejected, WrongState
from dibs.model.job import JobFilter, Payload
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def retry(rig, job_id, **options):
    stated = JobOptions(**options)
    draft = draft_retry(rig.job(job_id), Payload(), stated, rig.context(stated))
    return rig.run(admission.admit, [draft], None).jobs[0].id


def test_a_retry_that_was_drafted_before_an_edit_gets_the_edited_max_parallel(rig):
    group, (first, _) = rig.sweep(array="1-2", max_parallel=2, gpus=1)
    rig.end(first, exit_code=1)
    draft = draft_retry(rig.job(first), Payload(), JobOptions(), rig.context(JobOptions()))
    rig.edit_group(group, max_parallel=1)
    limit = group_edits.with_present_limit(rig.state, draft, group_edits.GroupEdit())
    (present,) = at_once(group_edits.in_drafts([draft], limit))
    assert (draft.spec.point.max_parallel, present.spec.point.max_parallel) == (2, 1)


def test_a_sweep_fills_in_every_combination_and_leaves_other_braces(rig):
    words = [
        "t",
        "--lr={lr}",
        "{index}/{opt}",
        "{{lr}}",
        "${lr}",
        "{other}",
        '{"a": {"b": 1}}',
        "{}",
    ]
    sweep = {"lr": ["1e-3", 2], "opt": ["a b", "{lr}"]}
    group, ids = rig.sweep(command=words, sweep=sweep, array="7", env={"OUT": "runs/{lr}"})
    launches = [rig.backend.launches[job_id] for job_id in ids]
    assert [launch.command[1:3] for launch in launches] == [
        ("--lr=1e-3", "7/a b"),
        ("--lr=1e-3", "7/{lr}"),
        ("--lr=2", "7/a b"),
        ("--lr=2", "7/{lr}"),
    ]
    assert launches[0].command[3:] == ("{lr}", *words[4:])
    env = launches[2].env
    assert (env["OUT"], env["DIBS_INDEX"], env["DIBS_GROUP_ID"]) == ("runs/2", "7", group)


@settings(max_examples=40)
@given(st.text("a '\"$`\\;*(){}!#~&|", max_size=8))
def test_a_value_reaches_a_shell_command_whole_in_any_quotes(value):
    line = """printf '%s\\n' {v} "<{v}>" '<{v}>' "$(printf %s {v})" "it's {v}" x{v}"""
    filled = placeholders.fill_shell(line, {"v": value})
    shown = subprocess.check_output(["bash", "-c", filled], text=True).splitlines()
    assert shown == [value, f"<{value}>", f"<{value}>", value, f"it's {value}", f"x{value}"]


def test_a_config_is_swept_inside_its_strings(rig):
    files = {"config.json": '{"--learning_rate": "{lr}", "--note": "{note}", "output_dir": "{lr}"}'}
    drafts = rig.drafts(config_name="c", config_files=files, sweep={"lr": [1, 2], "note": ['"a"']})
    job = rig.run(admission.admit, drafts, None).jobs[0]
    (written,) = rig.backend.launches[job.id].files.values()
    assert ('"1"' in written, '"\\"a\\""' in written) == (True, True)
    assert drafts[0].payload != drafts[1].payload


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sweep": {"rl": [1]}}, "{rl} is nowhere"),
        ({"sweep": {"lr": []}}, "no values"),
        ({"sweep": {"l r": [1]}}, "not a name"),
        ({"array": "9-3"}, "ends before it starts"),
        ({"array": "0-999999999999"}, "may hold 100,000"),
        ({"array": "0-999", "sweep": {"lr": list(range(101))}}, "not 101,000"),
        ({"array": "a"}, "not like 0-99"),
        ({"max_parallel": 2}, "needs a sweep"),
        ({"array": "1-2", "no_wait": True}, "single jobs"),
        ({"array": "1-2", "gpus": 9}, "never run"),
    ],
)
def test_a_bad_sweep_is_refused_whole(rig, options, complaint):
    with pytest.raises(DibsError, match=complaint):
        rig.sweep(command=["t", "{lr}"], **options)
    assert rig.state.last_number == 0


def test_a_sweep_that_is_sent_twice_is_one(rig):
    drafts, once = rig.drafts(command=["t"], array="0-6:3,9"), Idempotency("key", "digest")
    first = rig.run(admission.admit, drafts, once).jobs
    rig.submit()
    assert [j.id for j in rig.run(admission.admit, drafts, once).jobs] == [j.id for j in first]
    assert [job.spec.point.values[0][1] for job in first] == ["0", "3", "6", "9"]


@pytest.mark.both_databases
def test_max_parallel_holds_through_holds_retries_and_a_restart(rig):
    _, ids = rig.sweep(array="0-4", max_parallel=2)
    assert rig.state.prerequisites.blocker(rig.job(ids[2])).blockers == tuple(ids[:2])
    rig.run(actions.set_held, ids[2], True)
    rig.end(ids[0], exit_code=1)
    again = retry(rig, ids[0])
    rig.restart()
    assert rig.statuses(*ids[1:], again) == ["running", "pending", "running", "pending", "pending"]
    rig.run(actions.set_held, ids[2], False)
    rig.end(ids[1])
    assert rig.statuses(*ids[2:], again) == ["running", "running", "pending", "pending"]
    with pytest.raises(WrongState, match=f"retried already, as {again}"):
        retry(rig, ids[0])


def test_after_waits_for_success_and_after_any_for_the_end(rig):
    good, bad = rig.submit(gpus=0), rig.submit(gpus=0)
    both = rig.submit(gpus=0, after=[good], after_any=[bad])
    doomed = rig.submit(gpus=0, after=[good, bad])
    chained = rig.submit(gpus=0, after=[doomed])
    rig.end(good)
    assert rig.statuses(both, doomed) == ["pending", "pending"]
    rig.restart()
    rig.end(bad, exit_code=1)
    assert rig.statuses(both, doomed, chained) == ["running", "cancelled", "cancelled"]
    assert rig.job(doomed).error == f"cancelled, since it was to follow {bad}, which failed"
    assert f"{doomed}, which was cancelled" in rig.job(chained).error


def test_a_job_with_retries_left_has_not_failed_yet(rig):
    first = rig.submit(gpus=0, retries=1)
    second = rig.submit(gpus=0, after=[first])
    rig.end(first, exit_code=1)
    assert rig.statuses(second) == ["pending"]
    rig.end(first)
    assert rig.statuses(second) == ["running"]


@pytest.mark.both_databases
def test_cleaning_up_a_job_that_completed_does_not_strand_those_that_followed_it(rig):
    done, other = rig.submit(gpus=0), rig.submit(gpus=0)
    follower = rig.submit(gpus=0, after=[done, other])
    rig.end(done)
    rig.run(actions.delete, done)
    rig.restart()
    rig.end(other)
    assert rig.statuses(follower) == ["running"]
    rig.end(follower, exit_code=1)
    assert rig.statuses(retry(rig, follower)) == ["running"]
    assert lookup.id_to_follow(rig.state, ALICE, done) == done


def test_purging_a_waiting_job_cancels_its_followers_and_their_retries(rig):
    waiting = rig.submit(at="+1h")
    follower = rig.submit(after=[waiting])
    rig.run(actions.purge, [rig.job(waiting)])
    assert rig.statuses(follower) == ["cancelled"]
    assert rig.statuses(retry(rig, follower)) == ["cancelled"]
    assert rig.statuses(retry(rig, follower, after=[])) == ["running"]


@pytest.mark.both_databases
def test_a_follower_of_a_sweep_can_be_retried_once_its_failures_are(rig):
    group, ids = rig.sweep(array="0-1")
    strict, lenient = rig.submit(gpus=0, after=[group]), rig.submit(gpus=0, after_any=[group])
    rig.end(ids[0], exit_code=1)
    assert rig.statuses(strict, lenient) == ["cancelled", "pending"]
    mended = retry(rig, ids[0])
    strict = retry(rig, strict)
    rig.end(ids[1])
    assert rig.statuses(strict, lenient) == ["pending", "pending"]
    rig.end(mended)
    assert rig.statuses(strict, lenient) == ["running", "running"]


def test_a_sweep_with_a_deleted_failure_does_not_pass_for_complete(rig):
    group, ids = rig.sweep(array="0-1")
    rig.end(ids[0], exit_code=1)
    rig.end(ids[1])
    rig.run(actions.delete, ids[0])
    assert "has 1 failed job" in rig.job(rig.submit(after=[group])).error


@pytest.mark.both_databases
def test_deleting_a_retry_does_not_bring_back_the_job_that_it_replaced(rig):
    group, (first, other) = rig.sweep(array="0-1")
    rig.end(first, exit_code=1)
    rig.end(second := retry(rig, first), exit_code=1)
    rig.end(third := retry(rig, second))
    for deleted, left in ((second, [third, other]), (third, [other])):
        rig.run(actions.delete, deleted)
        with rig.store.read() as reader:
            assert [job.id for job in reader.jobs(JobFilter(group_id=group, latest=True))] == left
            assert reader.count_erased(group) == ({"completed": 1} if deleted == third else {})
    with pytest.raises(WrongState, match="retried already"):
        retry(rig, first)
    assert rig.statuses(rig.submit(gpus=0, after=[first])) == ["running"]
    follower = rig.submit(after=[group])
    rig.end(other)
    assert rig.statuses(follower) == ["running"]


@pytest.mark.both_databases
def test_two_purges_may_have_chosen_the_same_job(rig):
    group, ids = rig.sweep(array="0-1")
    rig.end(ids[0])
    chosen = [rig.job(ids[0])]
    for _ in range(2):
        rig.run(actions.purge, chosen)
    assert rig.state.count_members(group) == {"completed": 1, "running": 1}


def test_a_job_that_is_queued_again_gives_way_to_a_more_urgent_sibling(rig):
    _, ids = rig.sweep(array="0-1", max_parallel=1, retries=1)
    rig.run(actions.set_priority, ids[1], 50)
    rig.end(ids[0], exit_code=1)
    assert rig.statuses(*ids) == ["pending", "running"]


def test_the_retry_of_a_follower_that_ran_waits_for_what_runs_again(rig):
    training = rig.submit(gpus=0)
    report = rig.submit(gpus=0, after_any=[training])
    for _ in range(2):
        rig.end(training, exit_code=1)
        rig.end(report, exit_code=1)
        training, report = retry(rig, training), retry(rig, report)
        assert rig.statuses(training, report) == ["running", "pending"]
    rig.end(training)
    assert rig.statuses(report) == ["running"]


@pytest.mark.parametrize(("which", "priority", "first"), [(2, 50, 2), (0, 0, 1)])
def test_max_parallel_lets_the_most_urgent_job_through(rig, which, priority, first):
    busy = rig.submit()
    _, ids = rig.sweep(array="0-2", max_parallel=1, gpus=1)
    rig.run(actions.set_priority, ids[which], priority)
    rig.end(busy)
    rig.run(actions.set_priority, ids[0], 50)
    assert [job for job in ids if rig.statuses(job) == ["running"]] == [ids[first]]
    rig.end(ids[first])
    assert rig.statuses(ids[0]) == ["running"]


@pytest.mark.both_databases
def test_a_group_is_found_by_its_name_or_the_start_of_its_id(rig):
    group, ids = rig.sweep(array="0-59", name="scan")
    for reference in (group, group[:4], "scan"):
        assert lookup.resolve(rig.state, ALICE, reference).id == group
    with pytest.raises(Invalid, match=f"dibs list {group}"):
        lookup.resolve_job(rig.state, ALICE, "scan")
    _, named = rig.sweep(array="0-1", name="part-{index}")
    assert lookup.resolve(rig.state, ALICE, "part-1").id == named[1]
    newer, _ = rig.sweep(array="0-59", name="scan")
    assert lookup.resolve(rig.state, ALICE, "scan").id == newer
    with pytest.raises(Invalid, match="ambiguous"):
        lookup.resolve(rig.state, ALICE, "scan", to_destroy=True)
    assert ids[0] == group[1:]


def test_a_sweep_is_approved_at_once_but_not_by_its_own_lead(rig):
    lead = rig.add_user("lea", "lead")
    group, ids = rig.sweep(lead, array="0-2", requires_approval=True, max_parallel=2)
    found = lookup.resolve(rig.state, ALICE, group)
    with pytest.raises(Forbidden):
        rig.run_in_steps(group_approvals.answer_group, found, True, None, caller=lead)
    rig.run_in_steps(group_approvals.answer_group, found, True, None)
    assert rig.statuses(*ids) == ["running", "running", "pending"]


def test_a_retry_cannot_wait_for_its_own_group_or_for_what_follows_that(rig):
    group, ids = rig.sweep(array="0-1")
    report = rig.submit(gpus=0, after_any=[group])
    rig.end(ids[0], exit_code=1)
    for awaited in (group, report):
        with pytest.raises(Rejected, match="each would wait for the other"):
            retry(rig, ids[0], after_any=[awaited])
    assert rig.statuses(retry(rig, ids[0], after=[ids[1]])) == ["pending"]


def test_jobs_that_are_submitted_held_wait_for_their_release_across_a_restart(rig):
    _, (first, second) = rig.sweep(array="1-2", hold=True, gpus=0)
    rig.restart()
    assert [rig.job(each).status for each in (first, second)] == ["pending", "pending"]
    rig.run(actions.set_held, second, False)
    assert [rig.job(each).status for each in (first, second)] == ["pending", "running"]
    with pytest.raises(Invalid, match="neither with no_wait"):
        rig.submit(hold=True, no_wait=True)


def test_a_hold_on_a_sweep_outlasts_its_approval(rig):
    group_id, ids = rig.sweep(array="0-1", requires_approval=True)
    group = lookup.resolve(rig.state, ALICE, group_id)
    rig.run(actions.set_group_held, group, True)
    rig.run_in_steps(group_approvals.answer_group, group, True, None)
    assert rig.statuses(*ids) == ["pending"] * 2
    rig.run(actions.set_group_held, group, False)
    assert rig.statuses(*ids) == ["running"] * 2
    with pytest.raises(WrongState, match="is waiting"):
        rig.run(actions.set_group_held, group, True)


def test_a_sweep_is_told_how_much_of_it_a_budget_has_room_for(rig):
    ada = rig.add_user("ada")
    rig.run(budgets.set_budget, BudgetForm(user="ada", gpu_hours=5))
    with pytest.raises(Rejected, match=r"8 jobs are estimated at 8 GPU.*has 5 GPU.*first 5 would"):
        rig.sweep(ada, array="0-7", gpus=1, time_limit="1h")
    rig.run(budgets.set_budget, BudgetForm(user="ada", gpu_hours=5, action=BudgetAction.APPROVE))
    drafts = rig.drafts(command=["t"], array="0-7", gpus=1)
    (warning,) = rig.run(admission.admit, drafts, None, caller=ada).warnings
    assert warning.startswith("3 of the 8 jobs cannot start without approval")


def test_an_array_takes_its_width_as_in_slurm(rig):
    _, ids = rig.sweep(array="0-2%2")
    assert rig.statuses(*ids) == ["running", "running", "pending"]
    for options in ({"array": "0-2%"}, {"array": "0-2%1", "max_parallel": 2}):
        with pytest.raises(Invalid, match="% takes a number"):
            rig.sweep(**options)


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        ({"command": ["t", "out/{index:03d}"]}, "only a plain {index} is filled in"),
        ({"command": ["t", "{i}"]}, "an array fills in {index}"),
        ({"command": ["t", "{index}", "{i}", "${index:-0}", "{loss:.2f}", "{index: 1}"]}, ""),
        (
            {"config_files": {"config.json": '{"--output_dir": "out", "command": ["t"]}'}},
            "overwrite each other's",
        ),
        ({"config_files": {"config.json": '{"output_dir": "out/{index}"}'}}, ""),
    ],
)
def test_a_likely_slip_in_a_sweep_gets_a_warning(rig, options, doubt):
    name = "c" if "config_files" in options else None
    warnings = rig.drafts(array="0-1", config_name=name, **options)[0].warnings
    assert [doubt in warning for warning in warnings] == [True] * bool(doubt)
