"""Passes a job's warnings on to whoever follows its output."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from dibs.client.connection import Connection
from dibs.model.errors import DibsError

# The pause also spares a short job the request.
_PAUSE_SECONDS = 1.0
_LONG_POLL_SECONDS = 30.0


@contextmanager
def passing_on_warnings(
    connection: Connection, job_id: str, tell: Callable[[str], None], said: Iterable[str] = ()
) -> Iterator[None]:
    """Tells each of the job's warnings once, from a thread, for as long as the block runs.

    `said` has those that the reply to its submission has told already.
    """
    done, telling = threading.Event(), threading.Lock()

    def listen() -> None:
        told = {(1, warning) for warning in said}
        path, known = f"/api/v1/jobs/{job_id}/wait", 0
        while not done.wait(_PAUSE_SECONDS):
            with suppress(DibsError):  # the follower says so, if the server is away
                query = {"warnings": known, "timeout": _LONG_POLL_SECONDS}
                job = connection.get_once(path, 2 * _LONG_POLL_SECONDS, **query)
                known = len(job["warnings"])
                with telling:
                    for warning in job["warnings"]:
                        if (job["attempt"], warning) not in told and not done.is_set():
                            told.add((job["attempt"], warning))
                            tell(f"{job_id} has a warning: {warning}")

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        with telling:
            done.set()
