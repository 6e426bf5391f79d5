"""The words for GPUs, and parts of them, that jobs ask for and hold."""

from collections.abc import Iterable
from typing import Any

from dibs.model.text import listing, plural
from dibs.model.units import format_size

View = dict[str, Any]

SOMEONE_ELSE = "someone else's job"


def total(amounts: Iterable[float]) -> str:
    """Writes the sum of amounts of GPUs: `2`, `0.75`."""
    return f"{sum(amounts):.3f}".rstrip("0").rstrip(".")


def wanted(job: View) -> str | None:
    """Writes what a job asks for on all its nodes: `2`, `0.25` or `4.7Gi`."""
    request = job["request"]
    if request["gpu_share"]:
        return format_size(request["gpu_share"] * request["nodes"])
    return total([request["gpus"] * request["nodes"]]) if request["gpus"] else None


def describe_request(request: View) -> str:
    """Says what each replica asks for: `2 a100 GPUs`, `0.25 of one GPU`."""
    noun = f"{request['gpu_model'] or ''} GPU".strip()
    if request["gpu_share"]:
        return f"{format_size(request['gpu_share'])} of one {noun}"
    if 0 < request["gpus"] < 1:
        return f"{request['gpus']} of one {noun}"
    return plural(request["gpus"], noun)


def part_of(cards: str, fraction: float | None) -> str:
    """Puts a job's part, if it has only a part, before the words for its cards."""
    return f"{fraction} of {cards}" if fraction and fraction < 1 else cards


def granted(job: View) -> str:
    """Says which cards a job or a submit reply was given: `GPU 0, 1`, `0.25 of GPU 3`."""
    return part_of(f"GPU {listing(job['allocated_gpus'], most=16)}", job["gpu_fraction"])


def indices(gpus: list[int], fraction: float | None) -> str:
    """Writes a job's cards for a table: `0,1`, or `0.25 of GPU 3`."""
    listed = ",".join(map(str, gpus))
    return part_of(f"GPU {listed}", fraction) if fraction and fraction < 1 else listed


def is_shared(gpu: View) -> bool:
    return any(holder["fraction"] < 1 for holder in gpu["holders"])


def describe_holders(gpu: View) -> str:
    """Names the jobs on a GPU, each with its part if they share it."""
    return ", ".join(
        (holder["job_id"] or SOMEONE_ELSE) + (f" ({holder['fraction']})" if is_shared(gpu) else "")
        for holder in gpu["holders"]
    )


def describe_trespasses(gpus: Iterable[View], node: str | None = None) -> list[str]:
    """Returns a line for each job that computes on one of these GPUs without having it."""
    where = f" of {node}" if node else ""
    return [
        f"GPU {gpu['index']}{where}: {f'job {job}' if job else SOMEONE_ELSE} computes on it, "
        "and was not given it"
        for gpu in gpus
        for job in gpu["trespassers"]
    ]


def free_of(gpus: Iterable[View]) -> str:
    """Writes how much of these GPUs jobs can still get."""
    return total(gpu["free_fraction"] for gpu in gpus)
