"""Slurm's lists of hosts, such as `gpu[01-03,7],login`: written out, and written short."""

import re
from collections.abc import Iterable
from itertools import groupby, product

from dibs.model.errors import Invalid
from dibs.model.text import quote

_MOST_HOSTS = 65536
_LONGEST_NAME = 255
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{0,18})", re.DOTALL)


def expand_hosts(text: str) -> list[str]:
    """Returns each name in a list, in its order and with its repeats. Blanks divide like commas."""
    if re.search(r"[\[\]]", _ENTRY.sub("", text)):
        raise Invalid(f"Invalid hostlist {quote(text)}: its brackets do not match")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        choices: list[list[str]] = []
        count, length = 1, 0
        for nth, piece in enumerate(re.split(r"\[(.*?)\]", entry, flags=re.DOTALL)):
            choices.append(_numbers(piece, text) if nth % 2 else [piece])
            count, length = count * len(choices[-1]), length + max(map(len, choices[-1]))
            _check_count(len(hosts) + count, text)
            if length > _LONGEST_NAME:
                raise Invalid(
                    f"Invalid hostlist {quote(text)}: a name has over {_LONGEST_NAME} characters"
                )
        hosts += map("".join, product(*choices))
    return hosts


def compress_hosts(hosts: Iterable[str]) -> str:
    """Returns the short form of the names, which keeps their order."""
    entries = []
    for (stem, is_numbered), run in groupby(map(_split, hosts), lambda s: (s[0], bool(s[1]))):
        numbers = [number for _, number in run]
        if is_numbered and len(numbers) > 1:
            entries.append(f"{stem}[{_ranges(numbers)}]")
        else:
            entries += [stem + number for number in numbers]
    return ",".join(entries)


def sorted_hosts(hosts: Iterable[str]) -> list[str]:
    """Returns the names in Slurm's order, in which `n9` comes before `n10`."""
    split = sorted(map(_split, hosts), key=lambda each: (each[0], len(each[1]), each[1]))
    return [stem + number for stem, number in split]


def _split(host: str) -> tuple[str, str]:
    """Returns a name without the digits at its end, and those digits."""
    found = _NUMBERED.fullmatch(host)
    assert found is not None
    return found[1], found[2]


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise Invalid(f"Invalid hostlist {quote(text)}: {quote(part)} is not a range like 1-4")
        span = range(int(found[1]), int(found[2] or found[1]) + 1)
        _check_count(len(numbers) + len(span), text)
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _ranges(numbers: list[str]) -> str:
    runs = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        first, last = runs[-1]
        if number == str(int(last) + 1).zfill(len(first)):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def _check_count(count: int, text: str) -> None:
    if count > _MOST_HOSTS:
        raise Invalid(f"Invalid hostlist {quote(text)}: it has over {_MOST_HOSTS:,} hosts")
