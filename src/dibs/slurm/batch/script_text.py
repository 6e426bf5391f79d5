"""Turns a script's file into the text that will run."""

import json
import re

from dibs.model.errors import Invalid
from dibs.model.scripts import MAX_SCRIPT_BYTES
from dibs.model.text import bytes_to_wire


def read_file(path: str | None) -> bytes:
    """Returns a script's bytes, from standard input if there is no path."""
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            return file.read(4 * MAX_SCRIPT_BYTES + 4)  # more than the limit, in any encoding
    except OSError as error:
        raise Invalid(f"Unable to open file {path or '-'}: {error.strerror}") from None


def text_of(raw: bytes) -> str:
    """Returns a script's text as a shell can run it, however an editor has saved it."""
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")
    except UnicodeDecodeError:
        raise Invalid("the script is not text; save it as UTF-8") from None
    # A shell would take the CR of a Windows line end as a part of the line's last word.
    return re.sub(r"(?<!\r)\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")


def to_wire(text: str) -> str:
    """Encodes a script's text for JSON, with any bytes that were not UTF-8 as they were."""
    return bytes_to_wire(text.encode("utf-8", "surrogateescape"))
