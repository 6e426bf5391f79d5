"""A small training run that needs only Python: it fits a line by gradient descent.

    dibs run --gpus 1 -- python3 examples/train.py --checkpoints checkpoints

With --checkpoints it saves its state on SIGTERM, and resumes from it when it is run again.
As a config's `command`, it takes its settings from the snapshot: `train.py --config-dir {dir}`.
"""

import argparse
import json
import os
import random
import signal
import time
from pathlib import Path


def read_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-dir", type=Path, help="a folder that holds config.json")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save its state in")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--step-seconds", type=float, default=0.01, help="to seem like real work")
    settings = parser.parse_args()
    if settings.config_dir:
        config = json.loads((settings.config_dir / "config.json").read_text())
        settings.steps = config.get("max_train_steps", settings.steps)
        settings.learning_rate = config.get("learning_rate", settings.learning_rate)
    return settings


def save(state: dict[str, float], path: Path) -> None:
    """Through a rename, so that a SIGKILL in the middle leaves the last checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(state))
    path.with_suffix(".partial").replace(path)


def main() -> None:
    settings = read_settings()
    # The handler only takes note. The loop saves between steps, when the state is consistent.
    told_to_stop = []
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))

    # A job keeps its id from one attempt to the next, so the id names its checkpoint.
    name = f"{os.environ.get('DIBS_JOB_ID', 'local')}.json"
    checkpoint = settings.checkpoints and settings.checkpoints / name
    state = {"step": 0, "slope": 0.0, "offset": 0.0}
    if checkpoint and checkpoint.exists():
        state = json.loads(checkpoint.read_text())
        print(f"attempt {os.environ.get('DIBS_ATTEMPT')} resumes after step {state['step']}")
    print(f"training on GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES', '')}]")

    noise = random.Random(0)
    points = [(x / 50, 3 * x / 50 + 2 + noise.gauss(0, 0.01)) for x in range(-50, 50)]
    rate = 2 * settings.learning_rate / len(points)
    while state["step"] < settings.steps:
        if told_to_stop:
            if checkpoint:
                save(state, checkpoint)
                print(f"saved after step {state['step']}")
            raise SystemExit(128 + signal.SIGTERM)
        errors = [(state["slope"] * x + state["offset"] - y, x) for x, y in points]
        state["slope"] -= rate * sum(error * x for error, x in errors)
        state["offset"] -= rate * sum(error for error, _ in errors)
        state["step"] += 1
        if state["step"] % 20 == 0:
            print(f"step {state['step']}: loss {sum(e * e for e, _ in errors) / len(points):.5f}")
        time.sleep(settings.step_seconds)
    print(f"fitted y = {state['slope']:.1f}x + {state['offset']:.1f}")


if __name__ == "__main__":
    main()
