"""A script that is copied at submission: its size limit, and the program that its `#!` line names.

The command line imports this module, so it uses only the standard library.
"""

import codecs
import json

from dibs.model.errors import Invalid, TooLarge
from dibs.model.text import wire_to_bytes

# Stands for the path of the job's copy, in its command and its variables.
SCRIPT_PLACEHOLDER = "{script}"
# Half of what a request may hold, which has the submitter's environment too.
MAX_SCRIPT_BYTES = 512 * 1024
# As JSON, in which a byte that is not text takes up to twelve.
_MOST_ENCODED_BYTES = 896 * 1024


def check_script(text: str) -> str:
    """Returns a script, given as wire text, with Unix line endings and no byte order mark."""
    if wire_to_bytes(text[:2]) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise Invalid("the script is saved as UTF-16, which no shell reads; save it as UTF-8")
    text = text.removeprefix("\ufeff")
    first_line = text.partition("\n")[0]
    if first_line.endswith("\r") or ("\r" in first_line and first_line.startswith("#!")):
        text = text.replace("\r\n" if "\r\n" in text else "\r", "\n")
    if not text:
        raise Invalid("the script is empty")
    if len(wire_to_bytes(text)) > MAX_SCRIPT_BYTES:
        raise TooLarge(
            f"a script may hold {MAX_SCRIPT_BYTES // 1024} KiB; keep its data in a file of its own"
        )
    if len(json.dumps(text)) > _MOST_ENCODED_BYTES:
        raise TooLarge(
            "the script holds more binary data than a request can carry; keep that in a file of "
            "its own"
        )
    return text


def interpreter_of(text: str) -> list[str]:
    """Returns the words that go before a script's path to run it, as Linux reads its `#!` line.

    That is a program and at most one argument. A script without the line is run by `sh`.
    """
    if not text.startswith("#!"):
        return ["/bin/sh"]
    line = text[2:].partition("\n")[0].partition("\0")[0].strip(" \t")
    program = line.replace("\t", " ").partition(" ")[0]
    argument = line[len(program) :].lstrip(" \t")
    return [program or "/bin/sh", *([argument] if argument else [])]
