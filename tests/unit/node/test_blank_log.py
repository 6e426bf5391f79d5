"""A file that is made ahead becomes the next log, or leaves no trace."""

import math
import os
import tempfile
from pathlib import Path

import pytest

from dibs.node.keeper.logs.blank_log import BlankLog


def made_in(folder, **options):
    blank = BlankLog(**options)
    blank.offer(str(folder / "first.log"))
    blank.make()
    return blank


@pytest.fixture
def logs():
    """On a tmpfs, since not every file system has files without a name."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        (folder := Path(parent, "logs")).mkdir()
        yield folder


def test_it_appears_once_empty_and_private(logs):
    blank = made_in(logs)
    assert os.listdir(logs) == []
    for name in ("second.log", "third.log"):
        blank.offer(str(logs / name))
    (log,) = logs.iterdir()
    assert (log.name, log.read_bytes(), log.stat().st_mode & 0o777) == ("second.log", b"", 0o600)


def test_it_replaces_no_log_and_outlasts_its_folder(logs):
    (kept := logs / "kept.log").write_text("output")
    made_in(logs).offer(str(kept))
    assert kept.read_text() == "output"
    blank = made_in(logs)
    kept.unlink()
    logs.rmdir()
    blank.offer(str(kept))
    blank.make()
    assert (logs.exists(), blank.drop_if_stale()) == (False, math.inf)


def test_one_that_no_job_came_for_is_let_go(logs):
    blank = made_in(logs, kept_seconds=0)
    assert blank.drop_if_stale() == math.inf
    blank.offer(str(logs / "late.log"))
    assert os.listdir(logs) == []
