"""Numbers as references to jobs and groups."""

import pytest
from msgspec.structs import replace

from dibs.control.jobs import actions, admission, lookup
from dibs.control.state import live
from dibs.model.errors import Forbidden, Invalid, NotFound
from dibs.model.job_numbers import scrambled_id
from dibs.model.settings import Visibility
from tests.support.rig import ALICE, Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def meant(rig, reference, caller=ALICE, to_change=False):
    return lookup.resolve(rig.state, caller, reference, to_change).id


def test_a_group_has_a_number_that_none_of_its_jobs_has(rig):
    single = rig.submit()
    group, ids = rig.sweep(array="4,9")
    last = rig.submit()
    references = ("1", "2", "3", "4", "5", "2_4", "2_9", "number:2_9")
    assert [meant(rig, each) for each in references] == [single, group, *ids, last, *ids, ids[1]]
    env = rig.backend.launches[single].env
    assert (env["DIBS_JOB_NUMBER"], env.get("DIBS_GROUP_NUMBER")) == ("1", None)
    rig.end(single)
    env = rig.backend.launches[ids[0]].env
    assert (env["DIBS_JOB_NUMBER"], env["DIBS_GROUP_NUMBER"]) == ("3", "2")


@pytest.mark.parametrize("reference", ["0", "01", "9", "1_0", "2_5", "3_4", "2_", "٢", "9" * 30])
def test_digits_that_number_nothing_find_nothing(rig, monkeypatch, reference):
    monkeypatch.setattr(live, "scrambled_id", lambda _, number: f"a{number:07x}")
    rig.submit()
    rig.sweep(array="4")
    with pytest.raises(NotFound):
        meant(rig, reference)


def test_an_index_means_its_latest_retry(rig):
    group, (first, _) = rig.sweep(array="0-1", gpus=1)
    rig.end(first, exit_code=1)
    draft = rig.drafts(command=["true"], array="0")[0]
    (retry,) = rig.run(admission.admit, [replace(draft, group_id=group, retry_of=first)], None).jobs
    assert (retry.number, retry.group_number, meant(rig, "1_0")) == (4, 1, retry.id)


def test_a_number_outlives_a_delete_and_a_restart(rig):
    group, (job,) = rig.sweep(array="7", gpus=1)
    rig.end(job)
    rig.run(actions.delete, job)
    rig.restart()
    assert rig.job(rig.submit()).number == 3
    follows = [lookup.id_to_follow(rig.state, ALICE, each) for each in ("1", "2", "1_7")]
    assert follows == [group, job, job]
    with pytest.raises(NotFound, match="was deleted"):
        meant(rig, "1_7")


def test_a_name_that_is_anothers_number_is_read_but_never_changed(rig):
    named, numbered, both = rig.submit(name="2"), rig.submit(), rig.submit(name="3")
    assert meant(rig, "2") == lookup.id_to_follow(rig.state, ALICE, "2") == named
    with pytest.raises(Invalid, match=f"name of {named}, and the number of {numbered}.*number:2"):
        meant(rig, "2", to_change=True)
    assert meant(rig, "number:2", to_change=True) == numbered
    assert meant(rig, "3", to_change=True) == both


def test_an_exact_number_never_means_a_name(rig):
    rig.submit(name="number:7")
    with pytest.raises(NotFound):
        meant(rig, "number:7", to_change=True)


def test_the_start_of_an_old_id_still_works_unless_it_is_anothers_number(rig, monkeypatch):
    monkeypatch.setattr(live, "scrambled_id", lambda _, number: f"{number + 1}2345678")
    first, second = rig.submit(), rig.submit()
    assert [meant(rig, each, to_change=True) for each in ("22", "3", first)] == [
        first,
        second,
        first,
    ]
    with pytest.raises(Invalid, match=f"start of {first}, and the number of {second}"):
        meant(rig, "2")


def test_new_ids_begin_with_a_letter():
    ids = [scrambled_id("5eed5eed", number) for number in range(10_000)]
    assert sum(each[0].isdigit() for each in ids) < 20


def test_someone_elses_job_is_no_rival_and_stays_hidden(tmp_path):
    rig = Rig(tmp_path, job_visibility=Visibility.OWN)
    ada, eve = rig.add_user("ada"), rig.add_user("eve")
    rig.submit(eve, name="2")
    own, named = rig.submit(ada), rig.submit(ada, name="1")
    assert [meant(rig, each, ada, to_change=True) for each in ("2", "1")] == [own, named]
    with pytest.raises(NotFound):
        meant(rig, "number:1", ada)


def test_the_number_of_a_visible_job_gives_no_right_to_it(tmp_path):
    rig = Rig(tmp_path, job_visibility=Visibility.ALL)
    ada, eve = rig.add_user("ada"), rig.add_user("eve")
    rig.submit(eve, name="2")
    own = rig.submit(ada)
    assert meant(rig, "2", ada, to_change=True) == own
    with pytest.raises(Forbidden):
        meant(rig, "1", ada)
