"""Reads a command line by the rules of GNU's `getopt_long`, as Slurm's commands do.

Python's `getopt` has no optional arguments before 3.14, and neither it nor click has the messages.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import quote


class BadOption(Invalid):
    """A word that is no option of the command, or that lacks its argument."""


class BadValue(Invalid):
    """An option's argument that cannot be read."""


class Flag(NamedTuple):
    name: str  # its long spelling, without the dashes
    short: str = ""  # its letters, if it has any
    # An optional argument must be attached, as in `--nice=5` or `-K1`.
    argument: Literal["none", "required", "optional"] = "none"
    aliases: tuple[str, ...] = ()  # other long spellings
    abbreviates: bool = True  # whether a unique start of its name stands for it


# Options in the order given: each flag's name, with its argument or "".
Given = list[tuple[str, str]]


def flag(spelling: str) -> Flag:
    """Returns the flag written like `-t --time=`, `--nice[=]` or `-M --clusters --cluster=`."""
    words = spelling.removesuffix("[=]").removesuffix("=").split()
    name, *aliases = [word[2:] for word in words if word.startswith("--")]
    made = Flag(name, "".join(word[1] for word in words if word[1] != "-"), aliases=tuple(aliases))
    if spelling.endswith("[=]"):
        return made._replace(argument="optional")
    return made._replace(argument="required") if spelling.endswith("=") else made


def parse(
    words: Sequence[str], flags: Iterable[Flag], anywhere: bool = False
) -> tuple[Given, list[str]]:
    """Returns the options, and the other words.

    The first other word ends the options, unless they may stand `anywhere`. So does `--`.
    """
    flags = list(flags)
    given: Given = []
    others: list[str] = []
    left = iter(words)
    for word in left:
        if word == "--":
            break
        if word.startswith("--"):
            given.append(_long(word, flags, left))
        elif word.startswith("-") and word != "-":
            given += _short(word, flags, left)
        else:
            others.append(word)
            if not anywhere:
                break
    return given, [*others, *left]


def _long(word: str, flags: list[Flag], left: Iterator[str]) -> tuple[str, str]:
    start, equals, value = word[2:].partition("=")
    found = [each for each in flags if start == each.name or start in each.aliases] or [
        each
        for each in flags
        if each.abbreviates and any(name.startswith(start) for name in (each.name, *each.aliases))
    ]
    if not found:
        raise BadOption(f"unrecognized option {quote(word)}")
    if len(found) > 1:
        choices = " ".join(f"'--{each.name}'" for each in found)
        raise BadOption(f"option {quote(word)} is ambiguous; possibilities: {choices}")
    name, argument = found[0].name, found[0].argument
    if equals and argument == "none":
        raise BadOption(f"option '--{name}' doesn't allow an argument")
    if equals or argument != "required":
        return name, value
    if (following := next(left, None)) is None:
        raise BadOption(f"option '--{name}' requires an argument")
    return name, following


def _short(word: str, flags: list[Flag], left: Iterator[str]) -> Iterator[tuple[str, str]]:
    for after, letter in enumerate(word[1:], 2):
        found = next((each for each in flags if letter in each.short), None)
        if found is None:
            raise BadOption(f"invalid option -- {quote(letter)}")
        if found.argument == "none":
            yield found.name, ""
            continue
        value = word[after:] if word[after:] or found.argument == "optional" else next(left, None)
        if value is None:
            raise BadOption(f"option requires an argument -- '{letter}'")
        yield found.name, value
        return
