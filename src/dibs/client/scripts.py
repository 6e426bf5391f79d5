"""Reads the script that a submission takes a copy of."""

import os

from dibs.model.errors import Invalid
from dibs.model.scripts import MAX_SCRIPT_BYTES, SCRIPT_PLACEHOLDER, check_script
from dibs.model.text import bytes_to_wire, os_to_wire, quote

# Windows line endings can double a script's size, and do not count against its limit.
_MOST_READ = 2 * MAX_SCRIPT_BYTES + 8


def read_script(path: str | os.PathLike[str]) -> str:
    """Returns a file's content as the option `script` takes it."""
    try:
        with open(path, "rb") as file:
            return check_script(bytes_to_wire(file.read(_MOST_READ)))
    except OSError as error:
        raise Invalid(f"script: cannot read {quote(os_to_wire(path))}: {error.strerror}") from None


def default_name(path: str | os.PathLike[str], command: list[str]) -> str | None:
    """Returns the name of a script's file if that is the program, which the command cannot show."""
    return os_to_wire(os.path.basename(path)) if command[:1] == [SCRIPT_PLACEHOLDER] else None
