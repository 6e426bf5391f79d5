"""A real two-node torchrun job through `--nodes 2`, on hosts in network namespaces.

It needs root, ip, and a PyTorch that every account can read:

    .venv/bin/python -m tests.checks.torchrun /path/to/torchrun
"""

import os
import signal
import sys

import httpx

from tests.support.lab import is_alive, read_pid
from tests.support.network import Network
from tests.support.team import team_lab
from tests.support.workers import join

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the sum is {total.item()}")
if sys.argv[1:]:
    open(f"pid{dist.get_rank()}", "w").write(str(os.getpid()))
    time.sleep(600)
dist.destroy_process_group()
"""


def main(torchrun):
    with Network("server", "a", "b") as (hub, *hosts), team_lab() as lab:
        lab.start(program=hub.dibs).post("/api/v1/users", {"name": "ada"})
        lab.restart("--host", "0.0.0.0", "--no-local-jobs", program=hub.dibs)
        url = f"https://{hub.address}:{httpx.URL(lab.url).port}"
        lab.env["DIBS_FINGERPRINT"] = lab.get("/api/v1/server")["fingerprint"]
        for name, host in zip("ab", hosts, strict=True):
            join(lab, name, "--shared-fs", url=url, program=host.dibs, gpus=None)
        (lab.work / "train.py").write_text(SCRIPT)
        # These hosts share one name, which leads to neither of them.
        options = ["--nodes", 2, "--env", "GLOO_SOCKET_IFNAME=eth0", "--", torchrun, "train.py"]

        job = lab.json("submit", *options)["job_id"]
        lab.dibs("wait", job, "--timeout", "2m")
        for rank in (0, 1):
            assert f"rank {rank} of 2: the sum is 3.0" in lab.log(job, rank=rank).decode()
        print("the all-reduce gave 3.0 on both of", lab.job(job)["nodes"])

        job = lab.json("submit", *options, "stay")["job_id"]
        first, second = (read_pid(lab.work / f"pid{rank}") for rank in (0, 1))
        os.kill(second, signal.SIGKILL)
        ended = lab.wait(job)
        assert (ended["status"], is_alive(first)) == ("failed", False)
        print("killing rank 1 stopped rank 0:", ended["error_message"])


if __name__ == "__main__":
    main(sys.argv[1])
