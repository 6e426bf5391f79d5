"""Which files are logs, and which of them go."""

import pytest

from dibs.model.log_limits import LogLimits
from dibs.node import log_folder


def test_only_logs_are_counted_and_removed(tmp_path):
    logs = ("a.1.log", "a.1.log.old", "a.2.log", "a.2.ranks/1.log", "b.1.log")
    others = ("a.1.gpus", "a.1.outputs/train.1.log", "content/x/a.1.log", "notes.log")
    for name in (*logs, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("12345")
    assert log_folder.sizes_by_job(str(tmp_path)) == {"a": 20, "b": 5}
    assert log_folder.add_up(str(tmp_path))[:2] == (5, 25)
    log_folder.remove(str(tmp_path), "a", 2)
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {"b.1.log", *others}


@pytest.mark.parametrize(
    ("limits", "sizes", "removed"),
    [
        (LogLimits(), (10, 10, 10, 10), ""),
        (LogLimits(age=15), (10, 10, 10, 10), "old mid"),
        (LogLimits(size=40), (10, 10, 10, 10), ""),
        (LogLimits(size=39), (10, 10, 10, 10), "old"),
        (LogLimits(size=20), (10, 10, 10, 15), "old mid new"),
        (LogLimits(age=25, size=20), (10, 10, 10, 10), "old mid"),
        (LogLimits(size=20), (0, 10, 10, 10), "mid"),
        # One runaway log, whether its job runs or has ended, costs nobody else theirs.
        (LogLimits(size=40), (10, 10, 10, 999), ""),
        (LogLimits(size=40), (10, 10, 999, 10), "new"),
    ],
)
def test_the_oldest_ended_jobs_lose_their_logs_and_a_running_one_never(limits, sizes, removed):
    ends = {"old": 70, "mid": 80, "new": 90, "running": None}
    by_job = dict(zip(ends, sizes, strict=True)) | {"of another database": 20}
    assert list(log_folder.beyond_limits(limits, by_job, ends, now=100)) == removed.split()
