"""Writes what follows from the table of job options, `dibs.model.options`.

    .venv/bin/python scripts/generate_options.py

These are the stub that shows type checkers `JobOptions` and `SubmitOptions`, and the table on the
reference page, whose other text is written by hand.
"""

import re
from pathlib import Path

from dibs.model.options import OPTIONS, Option

ROOT = Path(__file__).resolve().parent.parent
STUB = ROOT / "src/dibs/option_types.pyi"
PAGE = ROOT / "docs/reference/options.md"

_STUB = '''\
# Written by scripts/generate_options.py from dibs.model.options; do not edit.
# Both classes are built from that table at run time, where a type checker cannot see them.

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from signal import Signals
from typing import Literal, TypedDict

from msgspec import UNSET, Struct, UnsetType

from dibs.client.sdk.handle import Handle

class JobOptions(Struct, kw_only=True):
{fields}

class SubmitOptions(TypedDict, total=False):
    """The options of `dibs submit`. None leaves one unstated."""

{keywords}
'''
_UNSTATED = {"null": " | None = None", "false": " = False", "absent": " | UnsetType | None = UNSET"}
_HEADER = "| Flag | API field and SDK keyword | Value | Default | Editable | Meaning |"
_EDITABLE = {"screened": "Yes, checked again", "free": "Yes", "never": "No"}
_PLACES = {"kubernetes": "in a Pod", "cloud": "in the cloud"}
_VALUES = {
    "path": "Path",
    "size": "Size",
    "quantity": '`4` or `"500m"`',
    "duration": "Duration",
    "job": "Jobs",
}


def stub() -> str:
    fields = [
        f"    {option.name}: {option.kind.wire_source}{_UNSTATED[option.kind.unstated]}"
        for option in OPTIONS.values()
    ]
    keywords = [
        f"    {option.name}: {option.kind.sdk_source}" for option in OPTIONS.values() if option.sdk
    ]
    return _STUB.format(fields="\n".join(fields), keywords="\n".join(keywords))


def page() -> str:
    table = "\n".join([_HEADER, "|---" * 6 + "|", *map(_row, OPTIONS.values())])
    text, found = re.subn(rf"{re.escape(_HEADER)}(\n\|.*)*", lambda _: table, PAGE.read_text())
    if found != 1:
        raise SystemExit(f"{PAGE} must have one table that begins: {_HEADER}")
    return text


def _row(option: Option) -> str:
    flags = [flag for spelling in option.spellings for flag in spelling.split("/")]
    if flags and option.kind.wire is not bool:
        usual = "N" if option.kind.bounds else option.kind.word.upper()
        flags[-1] += f" {option.metavar or usual}"
    repeats = " (repeatable)" if option.kind.repeats else ""
    cells = (
        ", ".join(f"`{flag}`" for flag in flags) + repeats,
        f"`{option.name}`" if option.sdk else f"`{option.name}` (not in the SDK's `submit`)",
        option.value or _value(option),
        option.default,
        _EDITABLE[option.edit],
        _meaning(option),
    )
    return f"| {' | '.join(cells)} |"


def _value(option: Option) -> str:
    if option.kind.wire is bool:
        return "Boolean"
    if option.kind.bounds:
        least, most = option.kind.bounds
        return f"From {least}" if most is None else f"{least} to {most}"
    return _VALUES.get(option.kind.word, "Text")


def _meaning(option: Option) -> str:
    sentences = [option.doc or option.help.removesuffix(".")]
    for verb, is_refused in (("Refused", True), ("Ignored", False)):
        places = [_PLACES[t] for t, why in option.not_on.items() if bool(why) == is_refused]
        if places:
            sentences.append(f"{verb} {' and '.join(sorted(places))}")
    return ". ".join(sentences)


def generated() -> dict[Path, str]:
    """Returns each file with the text that it should have."""
    return {STUB: stub(), PAGE: page()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
