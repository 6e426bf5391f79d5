"""Runs seeds of the fault simulation, and counts what happened in them."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter

from tests.simulation.features import FEATURES
from tests.simulation.world import simulator


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run this one, and tell its story")
    by_name = {kind.__name__: kind for kind in FEATURES}
    parser.add_argument(
        "--feature", action="append", choices=by_name, default=[], help="give each seed just these"
    )
    options = parser.parse_args()
    features = [by_name[name] for name in options.feature] or None
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set would differ from run to run
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    tells = options.seed is not None
    seeds = [options.seed] if tells else range(options.first, options.first + options.seeds)
    tally = Counter()
    with simulator() as run:
        for seed in seeds:
            try:
                world = run(seed, lambda world: world.storm(features))
            except Exception as error:
                tally["seeds that failed"] += 1
                story = error.story
                print(*traceback.format_exception(error, limit=-3 * tells), sep="", flush=True)
            else:
                story = world.timeline.story
                tally += world.faults + world.judge.seen
                tally.update(seeds=1, jobs=len(world.judge.jobs), steps=world.timeline.steps)
            if seed % 500 == 499:
                print(f"up to seed {seed}: {tally['seeds that failed']} failed", flush=True)
            if tells:
                print(*story, sep="\n")
    for what, number in sorted(tally.items()):
        print(f"{number:>10} {what}")
    print(f"{time.process_time():>10.0f} seconds of CPU")
    sys.exit(bool(tally["seeds that failed"]))


main()
