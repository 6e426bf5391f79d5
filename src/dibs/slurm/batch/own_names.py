"""What dibs calls the options of `sbatch`, for those who type them at `dibs submit`."""

from dibs.slurm.options import flags_of

_OWN_NAMES = {
    **dict.fromkeys(("gres", "gpus", "gpus-per-node", "gpus-per-task"), "--gpus"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "--memory, with a unit as in 32Gi"),
    "array": "--array",
    "begin": "--at",
    "chdir": "--cwd",
    "cpus-per-task": "--cpus",
    "dependency": "--after, --after-any or --after-failed",
    "error": "--error",
    "exclude": "--exclude-node",
    "export": "--env",
    "hold": "--hold",
    "job-name": "--name",
    "nodelist": "--node",
    "nodes": "--nodes",
    "partition": "--queue",
    "signal": "--warn-signal",
    "test-only": "--dry-run",
    "time": "--time-limit, with a unit as in 90m",
    "wrap": "--shell",
}


def advice_on(spelling: str) -> str | None:
    """Returns what to do about an option such as `--gres` or `-p`, if it is one of `sbatch`'s."""
    for flag in flags_of("sbatch"):
        if spelling in (f"--{flag.name}", *(f"-{letter}" for letter in flag.short)):
            own = _OWN_NAMES.get(flag.name)
            instead = f"write {own}" if own else "an #SBATCH line"
            return f"{spelling} is an option of sbatch: use that, or {instead}"
    return None
