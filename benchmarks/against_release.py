"""From a command to its job's start, and `dibs list`, side by side with the first release.

.venv/bin/python benchmarks/against_release.py [COMMIT]
"""

import compileall
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest.mock import patch

from harness import DIBS, Figure, Server, private_server, report

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "6a6e99d"
ROUNDS, LISTED = 41, 50


def to_start(server: Server, verb: str) -> float:
    """Returns the seconds from before `dibs VERB` until its job notes the time."""
    (stamp := server.folder / "stamp").unlink(missing_ok=True)
    began = time.time()
    run(server, verb, "--gpus", "0", "--", "bash", "-c", f"echo $EPOCHREALTIME >{stamp}")
    while not (stamp.exists() and (noted := stamp.read_text())):
        time.sleep(0.01)
    return float(noted.replace(",", ".")) - began


def to_list(server: Server) -> float:
    began = time.perf_counter()
    run(server, "list")
    return time.perf_counter() - began


def run(server: Server, *words: str) -> None:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run([DIBS, *words], env=server.env, cwd=server.folder, check=True, **quiet)


def source_of(commit: str, folder: str) -> Path:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder, "src")


def main(commit: str) -> int:
    measures = {
        "dibs submit to start": lambda server: to_start(server, "submit"),
        "dibs run to start": lambda server: to_start(server, "run"),
        "dibs list": to_list,
    }
    took: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        then = source_of(commit, stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {}
        for side, source in {"then": then, "now": ROOT / "src"}.items():
            compileall.compile_dir(source, quiet=1)
            with patch.dict(os.environ, PYTHONPATH=str(source)):
                servers[side] = server = stack.enter_context(private_server("a100:1"))
            ended = {"jobs": [{"command": ["true"]}] * LISTED}
            last = server.connection.call("POST", "/api/v1/batches", ended)["job_ids"][-1]
            server.connection.get(f"/api/v1/jobs/{last}/wait")
        for _ in range(ROUNDS):
            for name, measure in measures.items():
                for side in random.sample(list(servers), 2):
                    time.sleep(0.03)  # for the last job's end to be committed
                    took[name, side].append(measure(servers[side]))
    figures = []
    for name in measures:
        ratio = median(
            now / then for now, then in zip(took[name, "now"], took[name, "then"], strict=True)
        )
        figures += [
            Figure(f"{name}, on {commit}", median(took[name, "then"]) * 1000, "ms"),
            Figure(f"{name}, now", median(took[name, "now"]) * 1000, "ms"),
            Figure(f"{name}, median ratio", ratio, "x", at_most=1),
        ]
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else FIRST_RELEASE))
