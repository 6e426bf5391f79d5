"""Sorting a large sweep by a result, and what a failure with a huge log costs.

.venv/bin/python benchmarks/sweep_results.py [JOBS]
"""

import subprocess
import sys
import time
from collections.abc import Callable
from datetime import datetime
from statistics import median

from harness import DIBS, Figure, Server, private_server, report

ROUNDS = 5
# One job in ten fails, in one of three ways. The others write five keys.
JOB = r"""
case $DIBS_INDEX in
    *[0-3]7) echo "ValueError: the loss diverged at step $DIBS_INDEX"; exit 1 ;;
    *[4-6]7) echo "FileNotFoundError: [Errno 2] No such file: '/data/$DIBS_INDEX.tar'"; exit 1 ;;
    *7) trian; exit ;;
esac
n=$((DIBS_INDEX * 7919 % 10007))
printf '{"loss": 0.%05d, "val": {"loss": 1.%05d, "acc": 0.%d}, "epochs": 90, "best": "ckpt-%d"}' \
    $n $n $n $n > $DIBS_RESULT
"""
# The hole takes no room, and would take seconds to read.
HUGE_LOG = """sleep 1; truncate -s 50G "$DIBS_HOME/logs/$DIBS_JOB_ID.1.log"
echo; echo "KeyError: 1"; exit 1"""


def seconds(action: Callable[[], object]) -> float:
    took = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        action()
        took.append(time.perf_counter() - began)
    return median(took)


def dibs(server: Server, *words: str) -> str:
    return subprocess.run([DIBS, *words], env=server.env, capture_output=True, text=True).stdout


def failing_with_a_huge_log(server: Server) -> float:
    """Returns the seconds from a job's end until its failure, with its error line, is known."""
    job_id = dibs(server, "submit", "--parsable", "--shell", HUGE_LOG).strip()
    job = server.connection.get(f"/api/v1/jobs/{job_id}/wait")
    known_at = time.time()
    assert job["error_line"] == "KeyError: 1", job["error_line"]
    return known_at - datetime.fromisoformat(job["completed_at"]).timestamp()


def main(jobs: int) -> int:
    with private_server("a100:8") as server:
        dibs(server, "limits", "set", "cpu_job_max_concurrent=8")
        dibs(server, "submit", "-n", "scan", "--array", f"1-{jobs}", "--", "sh", "-c", JOB)
        assert "CAUSE" in dibs(server, "wait", "scan")
        csv = ("list", "scan", "--sort", "loss", "--format", "csv")
        assert len(dibs(server, *csv).splitlines()) == jobs + 1
        results = "/api/v1/dashboard/groups/scan/results"
        actions: dict[str, Callable[[], object]] = {
            "dibs list GROUP --sort loss": lambda: dibs(server, "list", "scan", "--sort", "loss"),
            "The same, as CSV of every job": lambda: dibs(server, *csv),
            "The sweep page's table and plot": lambda: server.connection.get(results, sort="loss"),
            "dibs show GROUP, with its causes": lambda: dibs(server, "show", "scan"),
        }
        figures = [Figure(name, seconds(act), "s", at_most=1) for name, act in actions.items()]
        delay = failing_with_a_huge_log(server)
    print(f"A sweep of {jobs:,} jobs")
    return report([*figures, Figure("From a job's end to its error line, 50 GB log", delay, "s")])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))
