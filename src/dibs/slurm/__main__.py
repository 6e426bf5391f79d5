"""Runs one of Slurm's commands, as in `python -m dibs.slurm squeue --me`."""

import sys

from dibs.slurm.main import main

main(sys.argv[1] if len(sys.argv) > 1 else "", sys.argv[2:])
