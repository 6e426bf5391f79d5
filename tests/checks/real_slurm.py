"""The same scripts against a private real Slurm and a real dibs, which must differ as documented.

It needs root and Slurm's packages, which it names, and takes about five minutes:

    .venv/bin/python -m tests.checks.real_slurm [--record] [CASE...]

The cases are in tests/support/slurm_cases. `--record` keeps Slurm's answers for the tests.
"""

import argparse
import difflib
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.support import slurm_cases
from tests.support.lab import ROOT, Lab
from tests.support.programs import slurm
from tests.support.slurm_cases import ANSWERS, CASES, CPUS, MEMORY_MIB, RECORDED

PAGE = ROOT / "docs/start/from-slurm.md"


def faults(of_slurm, of_dibs, page):
    """Yields what is wrong with one case, given each side's answers and the page's text."""
    for real, own in zip(of_slurm, of_dibs, strict=True):
        if not real.difference and real.output != own.output:
            sides = (answer.output.splitlines() for answer in (real, own))
            lines = difflib.unified_diff(*sides, "Slurm", "dibs", n=1, lineterm="")
            yield "\n".join([f"$ {real.command}", *lines])
        elif real.difference and real.output == own.output:
            yield f"$ {real.command}\nis said to differ, and does not"
        elif real.difference not in " ".join(page.split()):
            yield f"$ {real.command}\ndiffers, and {PAGE.name} does not say: {real.difference}"


def main(names, record):
    kept, failed = json.loads(ANSWERS.read_text()), 0
    with tempfile.TemporaryDirectory() as path, closing(Lab(Path(path, "dibs"))) as lab:
        (work := Path(path, "real/work")).mkdir(parents=True)  # as long a path as the lab's
        with slurm.private_slurm(Path(path, "slurm"), CPUS, MEMORY_MIB) as variables:
            real = os.environ | variables | {"DEFAULT": slurm.DEFAULT_PARTITION}
            sides = [(real, work), (slurm_cases.start_dibs(lab), lab.work)]
            for name in names:
                with ThreadPoolExecutor() as pool:
                    runs = [pool.submit(slurm_cases.run_case, name, *side) for side in sides]
                    of_slurm, of_dibs = (run.result() for run in runs)
                found = list(faults(of_slurm, of_dibs, PAGE.read_text()))
                print(
                    *found, f"{name}: {len(found)} of {len(of_slurm)} wrong", sep="\n\n", flush=True
                )
                failed += len(found)
                kept[name] = [
                    [each.command, each.output] for each in of_slurm if not each.difference
                ]
    if record:
        ANSWERS.write_text(json.dumps({name: kept[name] for name in RECORDED}, indent=1) + "\n")
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    slurm.isolate()
    sys.exit(main(arguments.cases or CASES, arguments.record))
