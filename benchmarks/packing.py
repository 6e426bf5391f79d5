"""How much of Alibaba's cluster `dibs plan` allocates, in the experiment of Weng et al.

.venv/bin/python benchmarks/packing.py TOOL [SEED...]

TOOL writes a scenario with `TOOL scenario MIX SEED`, and judges a plan with
`TOOL score SCENARIO PLAN`. Neither it nor the trace comes with dibs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from harness import DIBS, Figure, report

TARGETS = {"default": 94.9, "gpushare100": 86.4, "multigpu50": 96.7}


def pack(tool: str, mix: str, seed: str) -> tuple[float, float]:
    """Returns the percentage of GPUs that is allocated, and the plan's seconds of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        scenario, plan = Path(folder, "scenario.json"), Path(folder, "plan.json")
        scenario.write_bytes(subprocess.check_output([sys.executable, tool, "scenario", mix, seed]))
        before = os.times()
        plan.write_bytes(subprocess.check_output([DIBS, "plan", scenario, "--format=json"]))
        after = os.times()
        score = subprocess.check_output([sys.executable, tool, "score", scenario, plan])
    user = after.children_user - before.children_user
    return float(score), user + after.children_system - before.children_system


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    figures = []
    for mix, target in TARGETS.items():
        runs = [pack(sys.argv[1], mix, seed) for seed in sys.argv[2:] or "12345"]
        allocated = mean(score for score, _ in runs)
        figures += [
            Figure(f"{mix}: GPUs allocated", allocated, "%", at_least=target),
            Figure("  the slowest plan, CPU", max(cpu for _, cpu in runs), "s", at_most=15),
        ]
    sys.exit(report(figures))
