"""Slurm's scripts and commands, translated for a dibs server."""

# Each command's module, whose `main(arguments)` returns the exit code.
COMMANDS = {
    "sbatch": "batch.sbatch",
    "srun": "inside.srun",
    "salloc": "inside.salloc",
    "squeue": "queries.squeue",
    "scancel": "queries.scancel",
    "sacct": "queries.sacct",
    "sinfo": "queries.sinfo",
    "scontrol": "queries.scontrol",
    "sacctmgr": "queries.accounts",
    "sshare": "queries.accounts",
}
