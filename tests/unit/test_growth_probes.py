"""The benchmark of growth leaves out no route and no command without saying why."""

from importlib import import_module

import pytest

from tests.support.lab import ROOT


@pytest.fixture
def probes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("growth_probes")


def test_each_route_and_command_has_a_probe_or_a_reason(probes):
    assert probes.unaccounted() == [], "add them to benchmarks/growth_probes.py"


def test_a_missing_probe_is_noticed(probes, monkeypatch):
    for table, word in {
        "CHANGES": "HELD/release",
        "COMMANDS": "rules add",
        "SLURM": "sinfo",
    }.items():
        monkeypatch.setattr(probes, table, [x for x in getattr(probes, table) if word not in x])
    missing = ["POST /api/v1/jobs/{job}/release", "dibs approval rules add", "sinfo"]
    assert probes.unaccounted() == missing
