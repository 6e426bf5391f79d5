"""A small training run that needs only Python: it fits a line by gradient descent.

    dibs run --gpus 1 -- python3 examples/train.py

As a config's `command`, it takes its settings from the snapshot: `train.py --config-dir {dir}`.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path


def read_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-dir", type=Path, help="a folder that holds config.json")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--step-seconds", type=float, default=0.01, help="to seem like real work")
    settings = parser.parse_args()
    if settings.config_dir:
        config = json.loads((settings.config_dir / "config.json").read_text())
        settings.steps = config.get("max_train_steps", settings.steps)
        settings.learning_rate = config.get("learning_rate", settings.learning_rate)
    return settings


def main() -> None:
    settings = read_settings()
    print(f"training on GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES', '')}]")
    noise = random.Random(0)
    points = [(x / 50, 3 * x / 50 + 2 + noise.gauss(0, 0.01)) for x in range(-50, 50)]
    slope = offset = 0.0
    for step in range(1, settings.steps + 1):
        errors = [(slope * x + offset - y, x) for x, y in points]
        slope -= settings.learning_rate * 2 * sum(e * x for e, x in errors) / len(points)
        offset -= settings.learning_rate * 2 * sum(e for e, _ in errors) / len(points)
        if step % 20 == 0:
            print(f"step {step}: loss {sum(e * e for e, _ in errors) / len(points):.5f}")
        time.sleep(settings.step_seconds)
    print(f"fitted y = {slope:.1f}x + {offset:.1f}")


if __name__ == "__main__":
    main()
