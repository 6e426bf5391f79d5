"""Text that users wrote: carrying it exactly, and showing it safely."""

import os
import re
from collections.abc import Iterable, Sequence

from dibs.model.errors import Invalid

MAX_NAME_LENGTH = 253
_MOST_LABELS = 64

# Arguments, paths and variables are bytes, and JSON holds only Unicode. A byte that is not UTF-8
# travels as the private-use character at this base plus its value.
_RAW_BYTE_BASE = 0x10FF00
_HIGH_BYTES = range(0x80, 0x100)
_FROM_WIRE = {_RAW_BYTE_BASE + byte: 0xDC00 + byte for byte in _HIGH_BYTES}
_TO_WIRE = {surrogate: chr(private) for private, surrogate in _FROM_WIRE.items()}


def bytes_to_wire(raw: bytes) -> str:
    text = raw.decode("utf-8", "surrogateescape")
    if text.isascii():
        return text
    return "".join(
        # One of the private characters itself goes as its bytes, so that nothing is ambiguous.
        "".join(chr(_RAW_BYTE_BASE + byte) for byte in char.encode())
        if ord(char) in _FROM_WIRE
        else _TO_WIRE.get(ord(char), char)
        for char in text
    )


def wire_to_bytes(text: str) -> bytes:
    if text.isascii():
        return text.encode()
    return text.translate(_FROM_WIRE).encode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """Returns the text with everything that a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spell(char) for char in text)


def _spell(char: str) -> str:
    if ord(char) in _FROM_WIRE:
        return f"\\x{ord(char) - _RAW_BYTE_BASE:02x}"
    return char.encode("unicode_escape").decode()


def quote(value: object) -> str:
    """Returns a user's value in quotes, short and harmless enough for an error message."""
    text = str(value)
    return f"'{printable(text if len(text) <= 80 else text[:77] + '...')}'"


def spreadsheet_text(text: str) -> str:
    """Returns the text for a CSV cell, with an apostrophe before what a spreadsheet would run.

    A spreadsheet that expects another delimiter may start a new cell in the middle of this one.
    """
    return re.sub(r'(^|[;\t\r\n])(?=[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20])', r"\1'", text)


def check_name(what: str, name: str) -> str:
    if not name:
        raise Invalid(f"{what} is empty")
    if len(name) > MAX_NAME_LENGTH:
        raise Invalid(f"{what} has {len(name)} characters; the limit is {MAX_NAME_LENGTH}")
    if "\0" in name:
        raise Invalid(f"{what} contains a NUL character")
    return name


def check_labels(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > _MOST_LABELS:
        raise Invalid(f"there may be at most {_MOST_LABELS} labels")
    for key, value in labels.items():
        check_name("a label's key", key)
        check_name(f"the value of label {quote(key)}", value)
    return labels


def did_you_mean(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:MAX_NAME_LENGTH], list(known), n=1)
    return f"; did you mean {quote(close[0])}?" if close else ""


def plural(count: float, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def failure_cause(ending: str | None, error_line: str | None) -> str:
    """Joins how a job ended and its error line, without the exit code that both may name."""
    if not (ending and error_line) or error_line == ending:
        return ending or error_line or ""
    code, found, last_words = error_line.partition(", after: ")
    if found and code.startswith("exit code ") and re.search(rf"{re.escape(code)}\b", ending):
        return f"{ending}{found}{last_words}"
    return f"{ending}: {error_line}"


def listing(items: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def os_to_wire(given: str | bytes | os.PathLike[str]) -> str:
    """Encodes a path, an argument or a variable for JSON, exactly as the system gave it."""
    return bytes_to_wire(os.fsencode(given))


def wire_to_os(text: str) -> str:
    return os.fsdecode(wire_to_bytes(text))
