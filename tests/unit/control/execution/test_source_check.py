import pytest

from dibs.model.backend_messages import TreeChecked
from tests.support.rig import Rig


@pytest.mark.both_databases
def test_a_check_is_recorded_whether_its_job_runs_or_has_ended_and_dropped_if_it_is_deleted(
    tmp_path,
):
    rig = Rig(tmp_path)
    ended, deleted, running = (rig.submit() for _ in range(3))
    rig.end(ended)
    rig.end(deleted)
    jobs = [rig.job(job_id) for job_id in (ended, deleted, running)]
    rig.do(lambda state: state.delete(jobs[1]))

    reports = [TreeChecked(ended, ("a.py",)), TreeChecked(deleted, ()), TreeChecked(running, ())]
    rig.controller.turn([], reports)

    with rig.store.read() as reader:
        last = [[(e.kind, e.cause) for e in reader.events(job)][-1:] for job in jobs]
    assert last == [
        [("tree_changed", "1 file changed before it started: a.py")],
        [],
        [("tree_unchanged", "no file changed before it started")],
    ]
