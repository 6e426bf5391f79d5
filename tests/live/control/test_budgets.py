"""Budgets with real keepers and a real terminal. Their arithmetic is in tests/unit."""

import os
import pty

import pytest

from tests.support.workers import join

pytestmark = pytest.mark.sqlite_only


def test_keepers_stop_jobs_without_a_time_limit_as_their_budget_runs_out(team):
    ada = team.add_user("ada")
    team.budget(user="ada", gpu_hours=100)
    said = ada.dibs("submit", "-g", 2, "--", "sleep", 600).stderr
    assert "has room for, now about 2d2h" in said
    (first,) = ada.json("list")
    join(team, "attic")
    team.wait(second := ada.submit("sleep", "600", gpus=2, target="worker"), "running")
    assert [job["time_limit"] / 3600 for job in ada.json("list")] == pytest.approx([25, 25], 0.01)
    team.budget(user="ada", gpu_hours=0.003)
    for job in (first["job_id"], second):
        assert "what its budget had room for" in ada.wait(job)["error_message"]


def test_setting_a_budget_again_asks_first_at_a_terminal(team):
    team.add_user("ada")
    team.budget(user="ada", gpu_hours=500)
    keyboard, terminal = pty.openpty()
    for answer, code, limit in ((b"n\n", 1, 500), (b"y\n", 0, 10)):
        os.write(keyboard, answer)
        words = "budget", "set", "--user", "ada", "--gpu-hours", 10
        assert (
            "would replace ada's budget of 500"
            in team.dibs(*words, stdin=terminal, code=code).stderr
        )
        assert [each["limit"] for each in team.json("budget", "list")] == [limit]
    os.close(keyboard)
    os.close(terminal)
