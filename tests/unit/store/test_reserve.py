"""The room that is held for the database."""

import errno
import os

import pytest

from tests.support.rig import Rig


@pytest.mark.sqlite_only
def test_a_reserve_that_someone_removes_is_made_again(tmp_path):
    rig = Rig(tmp_path)
    whole = os.path.getsize(reserve := f"{rig.db}.reserve")
    os.unlink(reserve)
    rig.submit()
    assert os.path.getsize(reserve) == whole > 0


@pytest.mark.sqlite_only
@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.EINVAL])
def test_the_database_grows_on_a_file_system_that_cannot_set_room_aside(
    tmp_path, monkeypatch, code
):
    def posix_fallocate(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", posix_fallocate)
    rig = Rig(tmp_path)
    job = rig.submit(env={f"KEY{nth}": "x" * 50_000 for nth in range(4)})
    assert rig.statuses(job) == ["running"]
