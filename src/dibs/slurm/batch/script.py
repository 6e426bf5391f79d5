"""Reads a batch script: its directives, and what is amiss with it."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.scripts import check_script
from dibs.model.text import listing, quote
from dibs.slurm.batch.script_text import to_wire
from dibs.slurm.options import flags_of
from dibs.slurm.parser import BadOption, Given, parse

NO_HETEROGENEOUS_JOBS = "dibs has no heterogeneous jobs; submit each part as a job of its own"

_DIRECTIVE = re.compile(r"#SBATCH|#SLURM(?=\s+-)")
_LOOKS_LIKE_ONE = re.compile(r"\s*#SBATCH\s+-")
_FOREIGN = re.compile(r"#(PBS|BSUB)\s+-")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*\\?['"]?([A-Za-z_][\w-]*)""")
# Slurm takes a backslash as an escape even between single quotes, but never of a blank.
_PIECE = re.compile(
    r"""(?P<blank>\s+)|(?P<comment>\#.*)|"(?P<double>(?:\\.|[^"\\])*)"|"""
    r"""'(?P<single>(?:\\.|[^'\\])*)'|(?P<open>['"])|(?P<plain>\\\S?|[^\s\#'"\\]+)""",
    re.DOTALL,
)


class BatchScript(NamedTuple):
    text: str  # with plain line ends, and without a byte-order mark
    directives: Given
    unread: dict[int, str]  # the lines that look like directives and are none, by their numbers
    remarks: list[str]
    foreign: str | None  # PBS or BSUB, if it has that scheduler's directives


def read_script(text: str) -> BatchScript:
    """Reads the directives, which end at the first line that is neither blank nor a comment."""
    _check(text)
    lines = text.split("\n")
    is_command = (bool(line.strip()) and not line.lstrip().startswith("#") for line in lines)
    first_command = next((n for n, found in enumerate(is_command, 1) if found), len(lines) + 1)
    head = dict(enumerate(lines[: first_command - 1], 1))
    words = [
        (number, word)
        for number, line in head.items()
        if (start := _DIRECTIVE.match(line))
        for word in _words(line[start.end() :], number)
    ]
    indented = {n: s for n, s in head.items() if s[:1].isspace() and _LOOKS_LIKE_ONE.match(s)}
    late = dict(_directives_from(lines, first_command))
    remarks = []
    if indented:
        remarks.append(f"{_ignored_on(indented)}, since it does not begin the line")
    if late:
        command = quote(lines[first_command - 1].strip())
        remarks.append(
            f"{_ignored_on(late)}, since it comes after the first command, {command} on line "
            f"{first_command}"
        )
    foreign = next((found[1] for line in head.values() if (found := _FOREIGN.match(line))), None)
    return BatchScript(text, _options_in(words), indented | late, remarks, foreign)


def _check(text: str) -> None:
    if not text.strip():
        raise Invalid(f"Batch script {'contains only whitespace' if text else 'is empty'}!")
    if not text.startswith("#!"):
        raise Invalid(
            "a batch script's first line must start with #! and a program, as in #!/bin/bash"
        )
    if "\0" in text:
        raise Invalid("a batch script cannot hold a NUL character")
    check_script(to_wire(text))


def _words(line: str, number: int) -> Iterator[str]:
    pieces: list[str] = []
    for piece in _PIECE.finditer(line + " "):
        if piece["open"]:
            raise Invalid(f"line {number}: Unmatched {piece['open']} in {quote(line.strip())}")
        if piece.lastgroup not in ("blank", "comment"):
            pieces.append(re.sub(r"\\(.?)", r"\1", piece[piece.lastgroup or 0]))
        elif pieces:
            # A path in a directive is the same bytes as on a command line, in any locale.
            yield os.fsdecode("".join(pieces).encode("utf-8", "surrogateescape"))
            pieces = []


def _options_in(words: list[tuple[int, str]]) -> Given:
    """Parses all directives as one command line, so an option's argument may be on the next."""
    try:
        given, others = parse([word for _, word in words], flags_of("sbatch"))
    except BadOption as error:
        raise BadOption(f"{error}, in an #SBATCH line") from None
    if not others:
        return given
    number, word = words[-len(others)]
    if word.lower() in ("hetjob", "packjob", ":"):
        raise Invalid(f"line {number}: {NO_HETEROGENEOUS_JOBS}")
    if word.startswith(tuple("\u2010\u2011\u2012\u2013\u2014\u2212")):
        advice = "its dash is a typographic one, as a web page or a word processor makes them"
    else:
        advice = "put no blank around =, quotes around a value with blanks, and # before a remark"
    raise Invalid(f"Invalid directive found in batch script: {word} (line {number}); {advice}")


def _directives_from(lines: list[str], first: int) -> Iterator[tuple[int, str]]:
    """Yields the later directives, but for those in the text of another script that this writes."""
    document_end = None
    for number, line in enumerate(lines[first - 1 :], first):
        if document_end:
            document_end = None if line.strip() == document_end else document_end
        elif _LOOKS_LIKE_ONE.match(line):
            yield number, line
        elif not line.lstrip().startswith("#") and (found := _HERE_DOCUMENT.search(line)):
            document_end = found[1]


def _ignored_on(lines: dict[int, str]) -> str:
    return f"warning: #SBATCH is ignored on line{'s' if len(lines) > 1 else ''} {listing([*lines])}"
