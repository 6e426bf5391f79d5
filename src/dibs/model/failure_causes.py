"""Groups failed jobs by cause: by their error lines, less what differs from run to run."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_ID_LENGTH = 6
_COMPARED = 240  # characters; the rest of a long message is mostly advice, or was cut off
_JOBS_NAMED = 5

# The report of a GPU's memory has other sentences on each card, by who else is on it.
_OUT_OF_MEMORY = re.compile(r"\b(?:CUDA|HIP|XPU|MPS backend) out of memory")
_VARYING = re.compile(
    r"""
    (?P<kept>(?i:exit\ code|exit\ status|signal|errno|error|status|http)\ \d{1,3}\b)
    | ^rank\ \d+\ on\ \S+:\                                   # which replica of a gang it was
    | ;\ it\ (?:held|asked\ for)\ .*                          # the figures of a lack of memory
    | \bpython[\d.]*(?=:)
    | (?<![\w./~-])(?:\w+://|(?:~|\.{1,2})?/|[\w.-]+/(?!O\b))[^\s'"`,:;()\[\]]+  # a path or a URL
    | (?<![\w-])(?=[\w-]*?\d)[\w-]++\.[a-z]\w{0,10}\b(?![.\w])  # a numbered file
    | \b0x[0-9a-fA-F]+ | \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b
    | \b(?=[a-f]*\d)[0-9a-f]{8,}\b
    | (?<![A-Za-z\d])[-+]?\d+(?:[.,:x]\d+)*(?:e[-+]?\d+)?(?:\ ?(?:[KMGTP]i?B|bytes?|B)\b)?
    """,
    re.VERBOSE,
)
_KIND_OF_FILE = re.compile(r"(\.[a-z][a-z0-9]{0,10})\.?$")
# One data set often mixes these.
_SAMPLE = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?|wav|mp3|flac|mp4|avi)")
_NUMBERS_IN_A_ROW = re.compile(r"#(?:[, ]+#)+")


class Cause(NamedTuple):
    id: str
    error_line: str  # of its first job
    size: int
    job_ids: list[str]  # the first few


@lru_cache(maxsize=256)
def cause_id(error_line: str) -> str:
    """Returns the id that all error lines of one cause have, in any group and at any time."""
    if memory := _OUT_OF_MEMORY.search(error_line):
        essence = memory[0]
    else:
        essence = _VARYING.sub(_placeholder, error_line)
        essence = _NUMBERS_IN_A_ROW.sub("#", essence)[:_COMPARED]
    return hashlib.sha256(essence.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _placeholder(found: re.Match[str]) -> str:
    if found["kept"] or found[0].startswith(("rank ", "; it ")):
        return found["kept"] or ""
    # A missing checkpoint is another cause than a missing table, wherever each of them lies.
    kind = _KIND_OF_FILE.search(found[0].lower())
    return f"#{kind[1]}" if kind and not _SAMPLE.fullmatch(kind[1]) else "#"


def by_cause(failures: Iterable[tuple[str, str]]) -> list[Cause]:
    """Groups jobs, given each one's id and error line. The commonest cause comes first."""
    found: dict[str, tuple[str, list[str]]] = {}
    for job_id, line in failures:
        found.setdefault(cause_id(line), (line, []))[1].append(job_id)
    causes = (Cause(key, line, len(ids), ids[:_JOBS_NAMED]) for key, (line, ids) in found.items())
    return sorted(causes, key=lambda cause: -cause.size)
