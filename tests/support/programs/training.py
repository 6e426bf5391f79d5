"""Real PyTorch, accelerate and SimpleTuner, on the CPU."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support.lab import ROOT

TOOLS = ROOT / "tests" / "tools"
INSTALLER = TOOLS / "simpletuner-trainer"
# Seconds to wait for a trainer, whose imports alone can take minutes on busy cores.
PATIENCE = 900
# Compiling each import anew, and threads that spin for a busy core, would double the tests' time.
THRIFTY = {"PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1"}


@cache
def trainer_bin():
    """The folder of its programs. The first use installs them."""
    return Path(subprocess.check_output([INSTALLER, "path"], text=True).strip())


def give_trainer(lab, needs):
    """Puts those programs first on the lab's path, with no saved accelerate config."""
    needs(shutil.which("micromamba"), "micromamba, to install PyTorch")
    lab.env |= THRIFTY | {
        "PATH": f"{trainer_bin()}:{os.environ['PATH']}",
        "HF_HOME": str(lab.folder / "hf"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return lab


def save_accelerate_config(lab, **values):
    """As `accelerate config` does."""
    path = lab.folder / "hf" / "accelerate" / "default_config.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {"compute_environment": "LOCAL_MACHINE", **values}
    path.write_text("".join(f"{key}: {value!r}\n" for key, value in values.items()))


def evict(lab, job_id):
    """Takes all four GPUs from a job of low priority, and gives them back."""
    lab.limits(preemption=True, min_runtime_seconds=0)
    claimant = lab.submit("true", gpus=4, priority=50)
    assert lab.wait(claimant, timeout=PATIENCE)["status"] == "completed"
    assert "evicted" in [attempt["outcome"] for attempt in lab.job(job_id)["attempts"]]
