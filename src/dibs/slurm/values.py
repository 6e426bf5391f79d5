"""Reads the arguments of Slurm's options: times, sizes, signals, arrays and the like.

Each reader raises `ValueError` with the forms that it takes.
"""

import re
import signal
from typing import NamedTuple

from dibs.model.size_limits import MAX_BATCH_JOBS

_MIB_IN = {"": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
_COUNT = r"([0-9]{1,10})(?:([kKmMgGtT])(?:i?[bB])?)?"
_DEFAULT_WARNING_SECONDS = 60
_DEPENDENCY_KINDS = ("after", "afterany", "afterburstbuffer", "aftercorr", "afternotok", "afterok")


class GpuCount(NamedTuple):
    number: int
    model: str | None = None


class TimeWarning(NamedTuple):
    """What `--signal` asks for."""

    signal: str  # its name, such as SIGUSR1
    seconds: int  # ahead of the time limit
    batch_only: bool  # with `B:` it goes to the script's shell, and otherwise to the tasks of srun


class JobArray(NamedTuple):
    indices: tuple[int, ...]  # sorted
    max_parallel: int | None

    @property
    def step(self) -> int:
        """The distance between its indices if that is always the same, and else 1."""
        gaps = {b - a for a, b in zip(self.indices, self.indices[1:], strict=False)}
        return gaps.pop() if len(gaps) == 1 else 1


class Condition(NamedTuple):
    """One part of `--dependency`."""

    kind: str  # such as afterok or singleton
    job: str = ""  # like 123 or 123_4, and with `after` perhaps a delay, as in 123+5


def count(text: str) -> int:
    """Returns the number in `4` or `2k`."""
    if not (found := re.fullmatch(_COUNT, text.strip())):
        raise ValueError("write a whole number")
    return int(found[1]) << 10 * " kmgt".index((found[2] or " ").lower())


def positive(text: str) -> int:
    if not (number := count(text)):
        raise ValueError("write a number from 1 up")
    return number


def node_range(text: str) -> tuple[int, int]:
    """Returns the least and the most nodes in `2` or `2-4`."""
    first, dash, last = text.partition("-")
    least = max(count(first), 1)
    most = max(count(last), 1) if dash and last else least
    if most < least:
        raise ValueError("the range ends before it starts")
    return least, most


def time_limit(text: str) -> int:
    """Returns the seconds in a limit, rounded up to a minute as Slurm does. 0 is no limit."""
    if text.strip().lower() in ("-1", "infinite", "unlimited"):
        return 0
    number = "[0-9]{1,9}"
    found = re.fullmatch(rf"(?:({number})-)?((?:{number})?(?::(?:{number})?){{0,2}})", text.strip())
    if not found or not re.search("[0-9]", text):
        raise ValueError("write minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS")
    parts = [int(part or 0) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 86400 + -(-seconds // 60) * 60


def mebibytes(text: str) -> int:
    """Returns the MiB in `8000`, `32G` or `32gb`, whose units are all powers of 1024."""
    if not (found := re.fullmatch(r"([0-9]{1,15})(?:([KMGTP])(?:I?B)?)?", text.strip().upper())):
        raise ValueError("write a whole number of megabytes, or add K, M, G or T, as in 1500M")
    number, unit = int(found[1]), found[2] or ""
    return -(-number // 1024) if unit == "K" else number * _MIB_IN[unit]


def gpu_count(text: str) -> GpuCount:
    """Returns the GPUs in `2`, `a100:2` or `a100`."""
    if "," in text:
        raise ValueError("a job's GPUs are of one type, or of any")
    model, colon, number = text.strip().rpartition(":")
    if re.fullmatch(_COUNT, number) and (model or not colon) and ":" not in model:
        return GpuCount(count(number), model or None)
    if colon or not re.fullmatch(r"(?![0-9.]*$)\w[\w.+-]*", number):
        raise ValueError("write a count like 2, or a type and a count like a100:2")
    return GpuCount(1, number)


def generic_resources(text: str) -> dict[str, GpuCount]:
    """Returns the count and the type of each name in `gpu:a100:2,scratch:10`."""
    found: dict[str, GpuCount] = {}
    for entry in filter(None, text.split(",")):
        name, colon, rest = re.sub("^gres[:/]", "", entry.strip()).replace("=", ":").partition(":")
        if not name:
            raise ValueError("write it like gpu:2 or gpu:a100:2")
        amount = gpu_count(rest) if colon else GpuCount(1)
        if name in found and found[name].model != amount.model:
            raise ValueError("a job's GPUs are of one type, or of any")
        if name.lower() != "none":
            found[name] = amount
    return found


def signal_name(text: str) -> str:
    """Returns the full name of the signal in `USR1`, `SIGUSR1` or `10`."""
    word = text.strip().upper().removeprefix("SIG")
    for name, member in signal.Signals.__members__.items():
        if word in (name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise ValueError("name a signal, such as USR1 or TERM")


def time_warning(text: str) -> TimeWarning:
    found = re.fullmatch(r"(?:([BR]{1,2}):)?([^@:]+)(?:@([0-9]{0,5}))?", text.strip(), re.I)
    if not found or int(found[3] or 0) > 65535:
        raise ValueError("write it like USR1@120 or B:USR1@120, with at most 65535 seconds")
    seconds = int(found[3]) if found[3] else _DEFAULT_WARNING_SECONDS
    return TimeWarning(signal_name(found[2]), seconds, "B" in (found[1] or "").upper())


def job_array(text: str) -> JobArray:
    """Returns the array in `0-15`, `1,3,8-20:4` or `0-99%4`."""
    most = re.search("%([0-9]{0,9})(?=,|$)", text := text.strip())
    listed = text[: most.start()] + text[most.end() :] if most else text
    if listed.startswith("[") and listed.endswith("]"):
        listed = listed[1:-1]
    ranges = []
    for part in listed.removesuffix(",").split(","):
        found = re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?", part)
        if not found or int(found[3] or 1) == 0 or int(found[2] or found[1]) < int(found[1]):
            raise ValueError("write it like 0-15, 1,3,8-20:4 or 0-99%4")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    if sum(map(len, ranges)) > MAX_BATCH_JOBS:
        raise ValueError(f"an array may hold {MAX_BATCH_JOBS:,} jobs")
    limit = int(most[1] or 0) if most else 0
    return JobArray(tuple(sorted({index for each in ranges for index in each})), limit or None)


def conditions(text: str) -> tuple[Condition, ...]:
    """Returns the parts of `afterok:20:21,singleton`. A job without a kind is `afterany`."""
    found = []
    for part in filter(None, re.split("[,?]", text.strip())):
        kind, *jobs = part.split(":")
        if kind.lower() == "singleton" and not jobs:
            found.append(Condition("singleton"))
            continue
        if kind.lower() not in _DEPENDENCY_KINDS:
            kind, jobs = "afterany", [kind, *jobs]
        is_job = re.compile(r"[0-9]{1,15}(_([0-9]{1,15}|\*))?(\+[0-9]{1,9})?").fullmatch
        if not jobs or not all(map(is_job, jobs)):
            raise ValueError("write it like afterok:123, afterany:123:124_5 or singleton")
        found += [Condition(kind.lower(), job.replace("_*", "")) for job in jobs]
    return () if text.strip() == "0" else tuple(found)
