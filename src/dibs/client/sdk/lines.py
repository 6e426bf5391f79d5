"""A log's bytes as lines of text, in constant memory."""

import codecs
import re
from collections.abc import Iterable, Iterator

LONGEST_LINE = 2**20

# A progress bar never writes a newline, so a carriage return ends a line too.
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    """Each with its ending. A line is given up in pieces once it is over `LONGEST_LINE`."""
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        if whole := max(text.rfind("\n"), text.rfind("\r")) + 1:
            yield from _LINE.findall(rest + text[:whole])
            rest = ""
        rest += text[whole:]
        if len(rest) > LONGEST_LINE:
            yield rest
            rest = ""
    if rest:
        yield rest
