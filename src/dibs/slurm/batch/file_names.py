"""Translates the `%` patterns of a batch job's `--output`, `--error` and `--input`."""

import os
import pwd
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dibs.model.file_patterns import escaped
from dibs.model.text import os_to_wire
from dibs.slurm.request import JobRequest

_SYMBOL = re.compile(r"%%|%([0-9]*)([AaJjNnstux])")
_MOST_DIGITS = 10
_NO_INDEX = "4294967294"  # what Slurm writes for %a outside an array
# For what is known only once the job exists: dibs's placeholder, and Slurm's variable.
_LATER = {
    "A": ("group_number", "SLURM_ARRAY_JOB_ID"),
    "a": ("index", "SLURM_ARRAY_TASK_ID"),
    "j": ("number", "SLURM_JOB_ID"),
    "J": ("number", "SLURM_JOB_ID"),
    "N": ("node", "SLURMD_NODENAME"),
    "x": ("name", "SLURM_JOB_NAME"),
}


def output_fields(request: JobRequest, in_array: bool) -> dict[str, Any]:
    """Returns the fields for the job's files. Standard error joins the output unless it has one."""
    default = "slurm-%A_%a.out" if in_array else "slurm-%j.out"
    written = {
        "output": request.stated.get("output") or default,
        "error": request.stated.get("error"),
    }

    def placeholder(letter: str, width: int) -> str:
        return f"{{{_LATER[letter][0]}{f':0{width}' if width else ''}}}"

    fields: dict[str, Any] = {
        name: os_to_wire(_translated(_or_null(text), request, in_array, escaped, placeholder))
        for name, text in written.items()
        if text
    }
    if fields == {"output": os.devnull}:
        return {}
    return fields | ({"append_output": True} if request.append else {})


def reading_input(request: JobRequest, in_array: bool) -> list[str]:
    """Returns the words to put before a command so that it reads `--input`, if that is stated."""
    if (pattern := _or_null(request.stated.get("input") or "none")) == os.devnull:
        return []

    def variable(letter: str, width: int) -> str:
        value = f'"${_LATER[letter][1]}"'
        return f'"$(printf %0{width}d {value})"' if width else value

    path = _translated(pattern, request, in_array, lambda s: s and shlex.quote(s), variable)
    return ["/bin/sh", "-c", f'exec "$@" <{path}', "sbatch"]


def _or_null(pattern: str) -> str:
    return os.devnull if pattern.lower() == "none" else pattern


def _translated(
    pattern: str,
    request: JobRequest,
    in_array: bool,
    literal: Callable[[str], str],
    later: Callable[[str, int], str],
) -> str:
    if "\\" in pattern:  # a backslash turns every symbol off
        return literal(pattern.replace("\\", ""))
    known = _known_now(request, in_array)
    pieces, at = [], 0
    for symbol in _SYMBOL.finditer(pattern):
        letter = "j" if symbol[2] == "A" and not in_array else symbol[2] or "%"
        width = min(int((symbol[1] or "0")[:3]), _MOST_DIGITS) if letter in "AaJjnt" else 0
        value = literal(known[letter].zfill(width)) if letter in known else later(letter, width)
        pieces += [literal(pattern[at : symbol.start()]), value]
        at = symbol.end()
    return "".join([*pieces, literal(pattern[at:])])


def _known_now(request: JobRequest, in_array: bool) -> Mapping[str, str]:
    known = {"%": "%", "n": "0", "t": "0", "s": "batch", "u": str(os.getuid())}
    with suppress(KeyError):  # as in a container that is run with a bare user id
        known["u"] = pwd.getpwuid(os.getuid()).pw_name
    if not in_array:
        known["a"] = _NO_INDEX
    if request.name and "/" in request.name:  # dibs's placeholder would not lead into a folder
        known["x"] = request.name
    return known
