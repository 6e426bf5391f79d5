"""Puts Slurm's commands in a folder, each a small program that runs this installation of dibs."""

import os
import shlex
import sys
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import listing, quote
from dibs.slurm import COMMANDS

_MARK = "# Written by `dibs slurm install`, which replaces only files that have this line."


class Installed(NamedTuple):
    folder: str
    is_on_path: bool
    shadowed_by: list[str]  # the real commands that PATH finds first


def install(folder: str) -> Installed:
    """Writes all the commands, or none if the folder has another program of such a name."""
    folder = os.path.abspath(folder)
    paths = {name: os.path.join(folder, name) for name in COMMANDS}
    if taken := [name for name, path in paths.items() if _is_anothers(path)]:
        raise Invalid(
            f"{quote(folder)} already has {listing(taken, most=len(COMMANDS))}, which dibs did not "
            "write and never replaces; choose another folder"
        )
    try:
        os.makedirs(folder, exist_ok=True)
        for name, path in paths.items():
            _write(path, _program(name))
    except OSError as error:
        raise Invalid(f"cannot write in {quote(folder)}: {error.strerror}") from None
    searched = [os.path.realpath(each) for each in os.get_exec_path()]
    is_on_path = os.path.realpath(folder) in searched
    earlier = searched[: searched.index(os.path.realpath(folder))] if is_on_path else searched
    found = (os.path.join(each, name) for each in dict.fromkeys(earlier) for name in COMMANDS)
    return Installed(folder, is_on_path, [path for path in found if _is_anothers(path)])


def _program(name: str) -> str:
    """Returns a command's text. It is a shell's, since a `#!` line can hold no blank in a path.

    With -I, neither the current folder nor a job's PYTHONPATH can shadow what the command imports.
    That also hides the user's own packages, so it is left out where dibs is one of them.
    """
    is_in_prefix = sys.prefix != sys.base_prefix
    python = shlex.join([sys.executable, "-I" if is_in_prefix else "-P"])
    return f'#!/bin/sh\n{_MARK}\nexec {python} -m dibs.slurm {name} "$@"\n'


def _is_anothers(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    if not os.path.isfile(path):
        return True
    try:
        with open(path, "rb") as file:
            return _MARK.encode() not in file.read(256)
    except OSError:
        return True


def _write(path: str, text: str) -> None:
    """Replaces the file at once, since a job may be running the old one."""
    unfinished = f"{path}.{os.getpid()}.new"
    with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as file:
        file.write(os.fsencode(text))
    os.replace(unfinished, path)
