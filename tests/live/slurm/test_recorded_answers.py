"""dibs gives what a real Slurm gave. `tests/checks/real_slurm.py` also has the slow cases."""

import os

import pytest

from tests.support import slurm_cases


@pytest.mark.sqlite_only
def test_queries_and_changes_are_answered_as_slurm_answered_them(idle, needs):
    needs(os.geteuid() == 0, "root, to give its server a host name")
    env = slurm_cases.start_dibs(idle)
    for name in slurm_cases.RECORDED:
        answers = slurm_cases.run_case(name, env, idle.work)
        given = [[each.command, each.output] for each in answers if not each.difference]
        assert given == slurm_cases.recorded(name)
