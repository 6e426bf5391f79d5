"""dibs beside task-spooler, gflow, pueue, HyperQueue and Slurm, interleaved. As root:

.venv/bin/python benchmarks/peers.py [--rounds N] [NAME...]
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import contenders
import measures
from crowded import CrowdedDibs
from harness import Figure, report

ALL = {
    "dibs": contenders.Dibs,
    "sbatch": contenders.DibsAsSlurm,
    "xargs": contenders.Xargs,
    "tsp": contenders.TaskSpooler,
    "hq": contenders.HyperQueue,
    "gflow": contenders.Gflow,
    "pueue": contenders.Pueue,
    "slurm": contenders.Slurm,
    "crowded": CrowdedDibs,
}
MEASURES = {
    "gap, ms": measures.gap,
    "jobs/s": measures.rate,
    "API to start, ms": measures.start_by_api,
    "CLI to start, ms": measures.start_by_cli,
    "submissions/s": measures.submissions,
}
# The measure, whose figure is divided by whose, and the bound on that.
TARGETS = [
    ("gap, ms", "dibs", "hq", 1),
    ("gap, ms", "dibs", "tsp", 1.25),
    ("jobs/s", "dibs", "hq", 1.25),
    ("jobs/s", "dibs", "tsp", 1),
    ("API to start, ms", "dibs", "hq", 1.5),
    ("CLI to start, ms", "dibs", "gflow", 0.6),
    ("CLI to start, ms", "dibs", "pueue", 0.6),
    ("CLI to start, ms", "dibs", "slurm", 0.6),
    ("CLI to start, ms", "sbatch", "slurm", 0.2),
    *((name, "crowded", "dibs", 1.5 if name.endswith("ms") else 1 / 1.5) for name in MEASURES),
]
_ISOLATED = "DIBS_BENCHMARK_ISOLATED"


def compare(names: list[str], rounds: int) -> int:
    samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        running = {}
        for name in names:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.chmod(0o755)
            running[name] = ALL[name](folder, stack)
        for nth in range(rounds):
            print(f"round {nth + 1} of {rounds}", file=sys.stderr)
            for title, measure in MEASURES.items():
                for name, contender in running.items():
                    if nth and contender.is_slow:
                        continue
                    if (figure := measure(contender)) is not None:
                        samples[title, name].append(figure)
                    contender.tidy()
        crowded = running.get("crowded")
        extras = _of_the_crowded(crowded) if isinstance(crowded, CrowdedDibs) else []
    found = {key: median(figures) for key, figures in samples.items()}
    print(f"{'':<14}" + "".join(f"{title:>18}" for title in MEASURES))
    for name in names:
        cells = (f"{found[t, name]:.1f}" if (t, name) in found else "-" for t in MEASURES)
        print(f"{ALL[name].name:<14}" + "".join(f"{cell:>18}" for cell in cells))
    print()
    return report(_against_targets(found) + extras)


def _of_the_crowded(crowded: CrowdedDibs) -> list[Figure]:
    return [
        Figure("crowded: resident memory", crowded.resident_mib(), "MiB", at_most=400),
        Figure("crowded: restart", median(crowded.restart() for _ in range(3)), "s", at_most=5),
    ]


def _against_targets(found: dict[tuple[str, str], float]) -> list[Figure]:
    figures = []
    for title, one, other, bound in TARGETS:
        if (title, one) in found and (title, other) in found:
            name = f"{title.removesuffix(', ms')}: {ALL[one].name} / {ALL[other].name}"
            limit = {"at_most" if title.endswith("ms") else "at_least": round(bound, 2)}
            figures.append(Figure(name, found[title, one] / found[title, other], "x", **limit))
    if rate := found.get(("submissions/s", "dibs")):
        figures.append(Figure("durable submissions, 32 clients", rate, "/s", at_least=2000))
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(ALL)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - ALL.keys():
        parser.error(f"there is no contender {unknown.pop()}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if _ISOLATED not in os.environ:
        # gflow, HyperQueue and Slurm listen on ports, so everything gets a network of its own.
        contenders.install()
        # Slurm's name lookups fail where the only address is 127.0.0.1.
        script = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
        again = ["sh", "-c", script, "sh", sys.executable, *sys.argv]
        os.execvpe("unshare", ["unshare", "--net", *again], os.environ | {_ISOLATED: "1"})
    sys.exit(compare(arguments.names or list(ALL), arguments.rounds))
