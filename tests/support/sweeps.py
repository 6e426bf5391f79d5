"""A real sweep that has ended, with results and three kinds of failure."""

import sys

TRAIN = """
import json, math, os, sys
lr, width = float(sys.argv[1]), int(sys.argv[2])
for step in range(3):
    print(f"\\rstep {step}", end="")
print(f"\\nval_loss={lr * width:g}")
if not os.path.exists("mended"):
    if width == 512 and lr < 0.1:
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {lr * 999} MiB. GPU 0 has")
    if lr == 1 and width < 512:
        open(f"/data/shard-{width + 1}.tar")
    if (lr, width) == (0.1, 64):
        raise KeyError("<b>warmup</b>")
loss = math.nan if lr == 1 else (math.log10(lr) + 2) ** 2 - width / 1000
with open(os.environ["DIBS_RESULT"], "w") as file:
    json.dump({"loss": loss, "val": {"acc": width / 1000}, "seed": 2**70, "tag": "=1+1"}, file)
"""
VALUES = {"lr": ["0.001", "0.01", "0.1", "1"], "width": ["64", "128", "512"]}
# In the order in which each first failed. Two jobs have each of the first two.
CAUSES = [
    "RuntimeError: CUDA out of memory",
    "FileNotFoundError: [Errno 2]",
    "KeyError: '<b>warmup</b>'",
]


def run_sweep(lab, name="scan", **options):
    """Returns the group's id, once all of its jobs have ended."""
    command = [sys.executable, "-IS", "-u", "-c", TRAIN, "{lr}", "{width}"]
    body = {"command": command, "cwd": str(lab.work), "name": name, "sweep": VALUES, **options}
    group = lab.post("/api/v1/jobs", body)["group_id"]
    assert lab.get(f"/api/v1/groups/{group}/wait", timeout=55)["is_terminal"]
    return group
