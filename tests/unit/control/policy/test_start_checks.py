from dibs.control.state.bulk.steps import SLICE_JOBS
from dibs.model.states import Status
from tests.support.rig import Rig


def test_a_job_that_is_deferred_with_very_many_like_it_holds_no_gpu(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    rig.sweep(array=f"1-{SLICE_JOBS + 1}", gpus=1, hold=True)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(rig.backend.files, "has_room_for_a_log", lambda: False)
        (job,) = rig.controller.turn([rig.submission()])
        assert rig.state.running_jobs() == []
        rig.finish_bulk_changes()
        assert rig.statuses(job) == [Status.PENDING]
    rig.wait(5)
    assert rig.statuses(job) == [Status.RUNNING]
