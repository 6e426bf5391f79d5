"""Slurm's scripts and commands, translated for a dibs server. No other package knows Slurm."""
