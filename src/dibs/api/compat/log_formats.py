"""A log as SimpleTuner's client takes it: one string, or one server-sent event for each line."""

import codecs
import io
from collections.abc import AsyncIterator

from dibs.control.services.facade import Service
from dibs.control.services.logs import Logs
from dibs.model.errors import NotFound
from dibs.model.job import JobRecord

# A log is cut to this size, since both the server and the client hold it in memory whole.
_MOST_TEXT_BYTES = 4 * 2**20
_LONGEST_LINE = 64 * 1024


async def as_text(logs: Logs, job: JobRecord) -> tuple[str, bool]:
    """Returns the latest attempt's log, and whether its start was left out."""
    attempt = logs.choose_attempt(job, None, follow=False)
    logs.require_file(job, attempt)
    start = max(0, logs.size(job, attempt) - _MOST_TEXT_BYTES)
    text = b"".join([chunk async for chunk in logs.read(job, attempt, start)])
    notice = f"[dibs: {start:,} bytes are left out; `dibs logs {job.id}` prints all]\n"
    return (notice if start else "") + text.decode(errors="replace"), start > 0


async def as_events(service: Service, job: JobRecord) -> AsyncIterator[str]:
    attempt = service.logs.choose_attempt(job, None, follow=True)
    status = "deleted"
    while True:
        async for lines in _lines(service.logs.follow(job, attempt, 0)):
            # The client takes these words for the end of the stream, wherever they stand.
            yield "".join(f"data: {line}\n\n" for line in lines).replace(
                "event: done", "event:\tdone"
            )
        try:
            job = service.queries.job(job.id)
        except NotFound:
            break
        if job.ended and len(job.attempts) <= attempt:
            status = job.status.value
            break
        attempt += 1
    yield f"event: done\ndata: {status}\n\n"


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[str]]:
    """Splits chunks into lines. A carriage return ends one too, since an event cannot hold it."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), True)
    unfinished = ""
    async for chunk in chunks:
        *lines, unfinished = (unfinished + decoder.decode(chunk)).split("\n")
        if len(unfinished) >= _LONGEST_LINE:
            lines, unfinished = [*lines, unfinished], ""
        if lines:
            yield lines
    if rest := unfinished + decoder.decode(b"", final=True):
        yield rest.removesuffix("\n").split("\n")
