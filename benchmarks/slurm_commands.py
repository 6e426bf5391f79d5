"""`squeue` and `sacct` with 10,000 jobs waiting. `peers.py sbatch slurm` has the time to start.

.venv/bin/python benchmarks/slurm_commands.py [JOBS]
"""

import subprocess
import sys
import time
from statistics import median

from harness import Figure, Server, private_server, report

from dibs.slurm.install import install

ROUNDS, AT_A_TIME = 5, 1000


def seconds(server: Server, lines: int, command: str, *words: str) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        output = subprocess.check_output([server.folder / "bin" / command, *words], env=server.env)
        times.append(time.perf_counter() - began)
        assert output.count(b"\n") == lines, output[-500:]
    return median(times)


def measure(count: int, as_array: bool) -> list[Figure]:
    """One job holds the only GPU, and the others wait for it."""
    with private_server("a100:1") as server:
        install(str(server.folder / "bin"))
        sbatch = [server.folder / "bin/sbatch", "-Q", "-G1", "-o", "/dev/null", "-D", server.folder]
        subprocess.run([*sbatch, "--wrap", "exec sleep 3000"], env=server.env, check=True)
        if as_array:
            subprocess.run([*sbatch, f"-a1-{count}", "--wrap", "true"], env=server.env, check=True)
        for start in range(0, 0 if as_array else count, AT_A_TIME):
            job = {"command": ["true"], "cwd": str(server.folder), "gpus": 1, "cpus": 1}
            numbers = range(start, min(count, start + AT_A_TIME))
            jobs = [job | {"name": f"job{n}", "time_limit": f"{n % 50 + 1}h"} for n in numbers]
            server.connection.call("POST", "/api/v1/batches", {"jobs": jobs})
        kind = f"an array of {count:,}" if as_array else f"{count:,} single jobs"
        rows = 2 if as_array else count + 1
        return [
            Figure(f"squeue, {kind}", seconds(server, rows + 1, "squeue"), "s", at_most=1),
            Figure(
                f"squeue -r, with each one's folder, {kind}",
                seconds(server, count + 1, "squeue", "-hr", "-o", "%i %T %R %Z"),
                "s",
                at_most=1,
            ),
            Figure(f"sacct -X, {kind}", seconds(server, rows, "sacct", "-nX"), "s"),
        ]


if __name__ == "__main__":
    jobs = int(sys.argv[1]) if sys.argv[1:] else 10_000
    sys.exit(report([*measure(jobs, as_array=False), *measure(jobs, as_array=True)]))
