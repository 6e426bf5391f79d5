"""The machine-wide lock of a card, between real processes."""

import subprocess
import sys

import pytest

from dibs.node.keeper.gpu_locks import holding, is_locked

HOLD = """
import sys
from dibs.node.keeper.gpu_locks import holding
with holding([sys.argv[1]], int(sys.argv[2]) or None) as locked:
    print(locked, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(("held", "admitted"), [(0, []), (7, [7])])
def test_only_the_parts_of_one_queue_share_a_lock(tmp_path, held, admitted):
    def can_have(mark):
        with holding([path], mark) as locked:
            return locked

    path, pipe = str(tmp_path / "lock"), subprocess.PIPE
    command = [sys.executable, "-c", HOLD, path, str(held)]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert is_locked(path)
        assert list(filter(can_have, [None, 1, 6, 7, 8, 2**48])) == admitted
    assert not is_locked(path)
    assert can_have(None)
