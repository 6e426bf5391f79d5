"""The room that is held for the database."""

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
