"""The command line of a query: its options, their variables, `--help` and `--version`."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import os_to_wire, quote
from dibs.slurm import console, values
from dibs.slurm.parser import Given, flag, parse

CLUSTER = "dibs"
# These cannot change an answer where there is one cluster, and nothing is hidden or reserved.
ONE_CLUSTER = "-M --clusters --cluster=, --federation, --local"


class Syntax(NamedTuple):
    """A command's options, each spelt as `flag` reads it, between commas."""

    usage: str
    honoured: str
    refused: Mapping[str, str] = {}  # options that dibs cannot honour, with why not
    variables: Mapping[str, str] = {}  # the option that each stands for


class Arguments:
    """What a command was given. Making one ends the program if that was `--help` or `--version`."""

    def __init__(self, syntax: Syntax, words: Sequence[str]) -> None:
        honoured = [flag(each) for each in _spellings(f"{syntax.honoured}, --usage, -V --version")]
        refused = {
            flag(each): why for row, why in syntax.refused.items() for each in _spellings(row)
        }
        given, self.words = parse(words, [*honoured, *refused], anywhere=True)
        inherited = ((option, os.environ.get(name)) for name, option in syntax.variables.items())
        self._inherited = {option: value for option, value in inherited if value}
        self.given: Given = [(name, os_to_wire(value)) for name, value in given]
        if self.has("help", "usage"):
            print(syntax.usage, "\nOptions:", *_spellings(syntax.honoured), sep="\n  ")
            print(f"\n{console.ABOUT}")
            sys.exit(0)
        if self.has("version"):
            print(console.VERSION_LINE)
            sys.exit(0)
        for each, why in refused.items():
            if self.has(each.name):
                raise Invalid(f"--{each.name} is not supported: {why}")
        if others := set(self.items("clusters")) - {"all", "-1", CLUSTER}:
            console.say(f"there is no cluster {quote(min(others))}, so this is about {CLUSTER}")

    @property
    def pause(self) -> int:
        """The seconds of `--iterate`, or 0 without it."""
        try:
            return 0 if (text := self.last("iterate")) is None else values.positive(text)
        except ValueError as error:
            raise Invalid(f"Invalid --iterate specification {quote(text)}: {error}") from None

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.given) or any(map(self._inherited.get, names))

    def last(self, name: str) -> str | None:
        return dict(self.given).get(name, self._inherited.get(name))

    def every(self, name: str) -> list[str]:
        stated = [value for each, value in self.given if each == name]
        return stated or list(filter(None, [self._inherited.get(name)]))

    def items(self, name: str) -> list[str]:
        """Returns what stands between the commas, in every use of an option."""
        return [item for value in self.every(name) for item in value.split(",") if item]


def _spellings(row: str) -> list[str]:
    return [" ".join(each.split()) for each in row.split(",")]
