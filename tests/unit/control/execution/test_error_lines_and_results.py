"""What a job keeps of the error lines and the results of its attempts and replicas."""

import json

import pytest

from dibs.model.backend_messages import ErrorLine
from dibs.model.job import JobFilter
from dibs.store import sweep_rows
from tests.support.rig import Rig

pytestmark = pytest.mark.both_databases


def test_a_job_has_the_line_and_the_result_of_its_last_attempt_also_in_its_table(tmp_path):
    rig = Rig(tmp_path, gpus="a100:4")
    group, (mended, twice, killed, good) = rig.sweep(array="0-3", gpus=1, retries=1)
    for job_id in (mended, twice, killed):
        rig.end(job_id, exit_code=1, error_line=ErrorLine("KeyError: 1"), result=b'{"old": 1}')
    assert (rig.job(twice).error_line, rig.job(twice).result_writer) == (None, None)
    rig.wait(2)
    rig.end(mended)
    rig.end(twice, exit_code=1, error_line=ErrorLine("OSError: \\0"), result=b"{")
    rig.end(killed, signal=11)
    rig.end(good, result=b'{"a": {"n": %d, "s": "\\u0000"}}' % 10**40)
    rig.restart()
    jobs = [rig.job(job_id) for job_id in (mended, twice, killed, good)]
    lines = [None, "OSError: \\0", "killed by signal 11 (SIGSEGV)", None]
    with rig.store.read() as reader:
        rows = [
            row for _, row in sweep_rows.table_rows(reader, JobFilter(group_id=group), 0, False)
        ]
        failures = dict(sweep_rows.error_lines(reader, group))
    assert [job.error_line for job in jobs] == [row.error_line for row in rows] == lines
    assert failures == {twice: lines[1], killed: lines[2]}
    assert [row.result for row in rows] == [{}, {}, {}, {"a.n": 10**40, "a.s": "\0"}]
    assert jobs[0].result_writer is None
    assert rows[1].result_error == jobs[1].result_writer.result_error
    assert rows[1].result_error.startswith("it is not valid JSON")


def test_a_table_holds_only_the_start_of_a_long_value_unless_it_is_for_export(tmp_path):
    rig = Rig(tmp_path, gpus="a100:4")
    group, (job_id,) = rig.sweep(array="0", gpus=1)
    curve, note = list(range(5000)), "ü" * 5000
    rig.end(
        job_id, result=json.dumps({"val": {"curve": curve, "loss": 0.5}, "note": note}).encode()
    )
    with rig.store.read() as reader:
        (short,), (full,) = (
            dict(sweep_rows.table_rows(reader, JobFilter(group_id=group), 0, whole)).values()
            for whole in (False, True)
        )
    assert full.result == {"val.curve": curve, "val.loss": 0.5, "note": note}
    start = json.dumps(curve, separators=(",", ":"))[:1000]
    assert short.result == {"val.curve": start, "val.loss": 0.5, "note": note[:1000]}
