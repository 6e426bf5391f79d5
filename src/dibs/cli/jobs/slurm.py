"""`dibs slurm`: installing Slurm's commands, and explaining a batch script."""

import shlex
from typing import Any

import click

from dibs.cli.common import examples, format_option
from dibs.cli.output import line, print_fields, print_json, say
from dibs.model.errors import Invalid
from dibs.model.text import listing, plural
from dibs.model.units import format_duration, format_size


@click.group()
@examples("dibs slurm install ~/.local/bin", "dibs slurm explain job.sh")
def slurm() -> None:
    """Run Slurm's scripts and tools."""


@slurm.command()
@click.argument("folder", metavar="DIR")
@examples("dibs slurm install ~/.local/bin")
def install(folder: str) -> None:
    """Put sbatch, srun, squeue and the others in a folder.

    It never replaces a program that it did not write.
    """
    from dibs.slurm import COMMANDS
    from dibs.slurm.install import install

    done = install(folder)
    line(f"{done.folder} has {', '.join(COMMANDS)}.")
    advice = f'export PATH={shlex.quote(done.folder)}:"$PATH"'
    if done.shadowed_by:
        found = listing(done.shadowed_by, most=2)
        say(f"your PATH finds {found} first; to use dibs's commands: {advice}")
    elif not done.is_on_path:
        say(f"that folder is not on your PATH; to add it: {advice}")


@slurm.command()
@click.argument("script")
@format_option()
@examples("dibs slurm explain job.sh")
def explain(script: str, as_json: bool) -> None:
    """Say what a batch script asks for, and what dibs would ignore or refuse.

    It asks no server; `dibs submit --dry-run SCRIPT` says what would happen here.
    """
    from dibs.slurm.batch.explain import explain

    report = explain(None if script == "-" else script)
    if as_json:
        print_json(report)
    else:
        print_fields([(label, value or "not stated") for label, value in _rows(report).items()])
        say(*report["remarks"])
    if report["refused"]:
        raise Invalid("; ".join(report["refused"]))


def _rows(report: dict[str, Any]) -> dict[str, object]:
    gpus, model = report["gpus_per_node"], report["gpu_model"]
    cpus, memory = report["cpus_per_node"], report["memory_mib_per_node"]
    seconds, array, most = report["time_limit_s"], report["array"], report["max_parallel"]
    size = format_size(memory * 2**20) if memory else "all"
    at_once = f", {most} at once" if most else ""
    return {
        "Name": report["name"],
        "Partition": report["partition"],
        "Nodes": report["nodes"],
        "GPUs": gpus is not None and f"{gpus}{f' {model}' if model else ''} on each node",
        "CPUs": cpus and f"{cpus} on each node",
        "Memory": memory is not None and f"{size} on each node",
        "Time limit": seconds is not None and (format_duration(seconds) if seconds else "none"),
        "Array": array and f"{plural(len(array), 'job')}, {array[0]} to {array[-1]}{at_once}",
    }
