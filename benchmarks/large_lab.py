"""Adding many users, `dibs status` beside many logs, and a server that has stopped answering.

.venv/bin/python benchmarks/large_lab.py [USERS [LOGS]]
"""

import os
import signal
import subprocess
import sys
import time

from harness import DIBS, Figure, Server, median_seconds, private_server, report

# As root, a server with users would take the socket of the machine's real one.
NO_TEAM_SOCKET = "--team-socket=none"


def adding(users: int) -> float:
    with private_server("a100:1", NO_TEAM_SOCKET) as server:
        began = time.perf_counter()
        for n in range(users):
            server.connection.call("POST", "/api/v1/users", {"name": f"u{n}", "team": f"t{n % 9}"})
        return time.perf_counter() - began


def importing(server: Server, users: int) -> float:
    rows = "".join(f"u{n},t{n % 9},500\n" for n in range(users))
    began = time.perf_counter()
    server.connection.call("POST", "/api/v1/user-imports", {"csv": f"name,team,gpu_hours\n{rows}"})
    return time.perf_counter() - began


def status_beside(server: Server, logs: int) -> float:
    for n in range(logs):
        (server.folder / "home" / "logs" / f"{n:08x}.1.log").touch()
    while not server.connection.get("/api/v1/status")["logs"]:
        pass
    return median_seconds(server, "/api/v1/status")


def first_word_of_list(server: Server) -> float:
    os.kill(server.pid, signal.SIGSTOP)
    began = time.perf_counter()
    options = {"env": server.env, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([DIBS, "list"], **options) as listing:
        try:
            assert b"waiting for the server" in listing.stderr.readline()
            return time.perf_counter() - began
        finally:
            os.kill(server.pid, signal.SIGCONT)


def main(users: int = 3000, logs: int = 100_000) -> int:
    few, many = adding(users // 10), adding(users)
    with private_server("a100:1", NO_TEAM_SOCKET) as server:
        figures = [
            Figure(f"Adding {users:,} users one by one", many, "s"),
            Figure(f"The same, against adding {users // 10:,}", many / few, "times", at_most=12),
            Figure(f"Importing {users:,} users, with budgets", importing(server, users), "s"),
            Figure("Importing them again", importing(server, users), "s"),
            Figure(f"The status, beside {logs:,} logs", status_beside(server, logs) * 1000, "ms"),
            Figure(
                "Until dibs list says that the server hangs", first_word_of_list(server), "s", 2
            ),
        ]
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
