"""What a worker sends of a log whose files are removed under it."""

from pathlib import Path

from dibs.model import worker_protocol
from dibs.model.backend_messages import AttemptRef
from dibs.node.job_files import JobFiles
from dibs.worker.log_sender import LogSender


def test_a_log_that_is_removed_on_both_machines_repeats_no_line(tmp_path):
    worker, server = (JobFiles(str(tmp_path / name), "", "") for name in ("worker", "server"))
    here, there = (Path(files.log_path("job", 1)) for files in (worker, server))
    ref, sender = AttemptRef("job", 1, "job"), LogSender(worker, "job")

    def write(output):
        worker.write_log(ref, worker.log_size("job", 1), output)
        while piece := sender.next_piece(ended=False, stopped=False):
            sender.take_answer(
                worker_protocol.Stored("job", server.write_log(ref, piece.offset, piece.data))
            )

    write(b"a flood\n" * 10)
    here.unlink()
    write(b"one\n")
    assert there.read_bytes() == b"a flood\n" * 10 + b"one\n"
    there.unlink()
    write(b"two\n")
    assert there.read_bytes() == b"one\ntwo\n"


def test_a_job_that_was_stopped_ends_though_the_server_can_store_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("dibs.worker.log_sender._RETRY_SECONDS", 0)
    files = JobFiles(str(tmp_path), "", "")
    files.write_log(AttemptRef("job", 1, "job"), 0, b"output\n")
    sender = LogSender(files, "job")
    for stopped in (False, False, False, True):
        assert sender.next_piece(ended=True, stopped=stopped)
        sender.take_answer(worker_protocol.Stored("job", 0))
    assert (sender.next_piece(ended=True, stopped=True), sender.lost_bytes) == (None, 7)
