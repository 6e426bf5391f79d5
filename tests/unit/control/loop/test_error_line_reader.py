"""When the end of a replica waits for its log to be read."""

import asyncio
import os

from dibs.control.loop import error_line_reader
from dibs.control.loop.error_line_reader import ErrorLineReader
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.node.job_files import JobFiles


def end(job_id, rank=0, **facts):
    return AttemptEnded(ref=AttemptRef(job_id, 1, "h", rank), ending=Ending.EXITED, **facts)


def test_only_a_failure_waits_for_its_log_and_a_log_that_hangs_holds_up_no_other_job(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(error_line_reader, "_PATIENCE_SECONDS", 0.01)
    files = JobFiles(str(tmp_path), "", "")
    for job_id in ("hangs", "completed", "overdue"):
        os.mkfifo(files.log_path(job_id, 1))  # opening one blocks, as on a disk that hangs
    failed, its_peer = end("hangs", exit_code=1), end("hangs", 1, exit_code=0)
    others = [end("completed", exit_code=0), end("overdue", signal=15, timed_out=True)]

    async def passed_on():
        passed = asyncio.Queue()
        reader = ErrorLineReader(files, passed.put_nowait)
        for each in (failed, its_peer, *others):
            reader.take(each, None)
        at_once = [passed.get_nowait() for _ in range(passed.qsize())]
        later = [await passed.get(), await passed.get()]
        release = os.open(files.log_path("hangs", 1), os.O_RDWR)
        await asyncio.get_running_loop().shutdown_default_executor()
        os.close(release)
        return at_once, later

    assert asyncio.run(passed_on()) == (others, [failed, its_peer])
