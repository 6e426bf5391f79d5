"""Hard limits on what a user may send."""

import re
from itertools import accumulate

from dibs.model.errors import Invalid

MAX_BODY_BYTES = 2**20
MAX_BATCH_BYTES = 32 * 2**20
MAX_BATCH_JOBS = 100_000
MAX_NESTING = 64
MAX_YAML_NODES = 1_000_000
MAX_PAGE_ROWS = 1000
MAX_AWAITED_JOBS = 250  # in one request, whose URL must pass any proxy
MAX_QUEUES = 10_000
MAX_TREE_DEPTH = 16
# A failed or cancelled job can be retried for this long.
ENVIRONMENT_KEPT_DAYS = 14

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_json_nesting(document: bytes, what: str) -> None:
    """Refuses JSON that is nested too deeply. Call it before a recursive parser."""
    if document.count(b"[") + document.count(b"{") <= MAX_NESTING:
        return
    unescaped = re.sub(rb"\\.", b"", document)
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _ALL_BUT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > MAX_NESTING for depth in depths):
        raise Invalid(f"{what} is nested deeper than the limit of {MAX_NESTING} levels")
