"""What `last` and a name that is used again mean."""

import pytest

from dibs.control.jobs import lookup
from dibs.model.errors import Invalid, NotFound
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, BOB, Rig
from tests.unit.control.jobs.test_cleaning_up import admit


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cpu_job_max_concurrent=None)


def meant(rig, reference, caller=ALICE):
    """The id, on which a reader and a follower must agree."""
    found = lookup.resolve(rig.state, caller, reference).id
    assert lookup.id_to_follow(rig.state, caller, reference) == found
    return found


@pytest.mark.both_databases
def test_last_is_ones_own_newest_job_or_sweep(rig):
    admit(rig, BOB, name="last")
    with pytest.raises(NotFound, match="you have submitted none"):
        meant(rig, "last")
    (own,) = admit(rig)
    admit(rig, BOB)
    assert meant(rig, "last") == own
    members = admit(rig, array="0-2", name="part-{index}")
    assert meant(rig, "last") == rig.job(members[0]).group_id


def test_after_a_retry_last_is_the_sweep_only_if_several_of_its_jobs_were_retried(rig):
    members = admit(rig, array="0-3")
    for job in members:
        rig.end(job, exit_code=1)
    for job in members[:2]:
        (again,) = admit(rig, old=job)
        assert meant(rig, "last") == again
    rig.clock.advance = lambda _: None  # as in one request
    for job in members[2:]:
        admit(rig, old=job)
    assert meant(rig, "last") == rig.job(members[0]).group_id


def test_a_job_that_is_called_last_keeps_its_name(rig):
    (named,) = admit(rig, name="last")
    admit(rig)
    assert meant(rig, "last") == named
    assert (
        "no longer means" in lookup.warn_of_references(rig.state, ALICE, JobOptions(name="last"))[0]
    )


def test_only_ones_own_name_means_the_newest_and_a_follower_is_told_of_the_others(rig):
    (older,), (newer,) = admit(rig, name="train"), admit(rig, name="train")
    assert meant(rig, "train") == newer
    (warning,) = lookup.warn_of_references(rig.state, ALICE, JobOptions(after=["train", older]))
    assert f"only {newer}, your newest called 'train', and not {older}" in warning
    with pytest.raises(Invalid, match="ambiguous"):
        meant(rig, "train", BOB)
