"""Translates the `%` patterns of a batch job's `--output`, `--error` and `--input`."""

import os
import pwd
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dibs.model.file_patterns import escaped
from dibs.model.text import os_to_wire
from dibs.slurm.file_symbols import NO_ARRAY_INDEX, FileSymbol, pieces_of
from dibs.slurm.request import JobRequest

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
    known = _known_now(request, in_array)

    def translated(piece: str | FileSymbol) -> str:
        if isinstance(piece, str):
            return literal(piece)
        if piece.letter in known:
            return literal(piece.padded(known[piece.letter]))
        return later("j" if piece.letter == "A" and not in_array else piece.letter, piece.width)

    return "".join(map(translated, pieces_of(pattern)))


def _known_now(request: JobRequest, in_array: bool) -> Mapping[str, str]:
    known = {"n": "0", "t": "0", "s": "batch", "u": str(os.getuid())}
    with suppress(KeyError):  # as in a container that is run with a bare user id
        known["u"] = pwd.getpwuid(os.getuid()).pw_name
    if not in_array:
        known["a"] = NO_ARRAY_INDEX
    if request.name and "/" in request.name:  # dibs's placeholder would not lead into a folder
        known["x"] = request.name
    return known
