"""Finds the URL that a job printed for its port, which may hold a token, as Jupyter's does."""

import re
from contextlib import suppress

from dibs.client.connection import Connection
from dibs.model.errors import DibsError

_MOST_BYTES = 256 * 1024
_TAIL_LINES = 200
_URL = rb"(https?)://(?:[\w.-]+|\[[0-9a-fA-F:]+\]):%d(?![0-9])(/[\w.~:/?#@$&*+,;=%%-]*)?"


def url_in(output: bytes, remote_port: int, local_port: int) -> str | None:
    """Returns the first URL of that port, or the first with a query, as one of the local port."""
    found = [
        # A full stop may end the sentence, and Jupyter writes a token that was chosen as dots.
        (scheme, re.sub(rb"\?\w+=\.\.\.$|[.,;:]+$", b"", path))
        for scheme, path in re.findall(_URL % remote_port, output)
    ]
    if not found:
        return None
    scheme, path = next((each for each in found if b"?" in each[1]), found[0])
    return f"{scheme.decode()}://localhost:{local_port}{path.decode() or '/'}"


def ends_of_log(connection: Connection, job_id: str, attempt: int, rank: int) -> bytes:
    """Returns whole lines from the start of a log and from its end, as far as it can be read."""
    pieces = []
    for tail in (None, _TAIL_LINES):
        query, piece = {"attempt": attempt, "rank": rank, "tail": tail}, b""
        with suppress(DibsError), connection.stream(f"/api/v1/jobs/{job_id}/logs", query) as reply:
            for chunk in reply[1]:
                if len(piece := piece + chunk) >= _MOST_BYTES:
                    break
        pieces.append(piece[: piece.rfind(b"\n") + 1])
        if len(piece) < _MOST_BYTES:
            break
    return b"".join(pieces)
