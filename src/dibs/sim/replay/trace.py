"""The jobs of a CSV file, or of what `sacct --parsable2` printed."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.queue import DEFAULT_QUEUE
from dibs.model.resources import Request
from dibs.model.spreadsheets import Column, Row, rows_of
from dibs.model.text import check_name, listing, plural, quote
from dibs.model.units import UNIT, Amount
from dibs.sim.replay import cells
from dibs.sim.replay.cells import read_times
from dibs.sim.replay.columns import NO_COLUMN, Header, find_header
from dibs.sim.replay.total_rows import TotalRows
from dibs.sim.replay.workload import PastJob

_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
_NO_ROW: Row = (0, [])
_NO_TIME = ("None", "Unknown")
_SPLIT_BY_SACCT = (
    "; sacct does not quote a | inside a field, so leave free text, such as JobName and "
    "Constraints, out of its --format"
)


class Trace(NamedTuple):
    jobs: list[PastJob]
    notes: list[str]


def read_trace(
    text: str,
    source: str,
    chosen: Mapping[str, str],
    time_format: str | None = None,
    known_queues: Collection[str] = (),
) -> Trace:
    header = find_header(text, source, chosen)
    columns, notes = _read_columns(text, source, header)
    count, slurm = len(columns["submit"].cells), header.from_slurm
    if not count:
        raise Invalid("; ".join([f"{source} holds no jobs", *notes]))
    submitted = read_times(columns["submit"], time_format)
    if "queue" in columns and "queue" not in chosen and header.name("queue").lower() == "queue":
        rest = header.without("queue", chosen)
        other = rest.name("queue") if "queue" in rest.indices else None
        if _holds_waits(columns, other, known_queues, time_format, notes):
            note = f"the column {quote(header.name('queue'))} is how long each job waited"
            notes.append(f"{note}, so queues come from {quote(other)}" if other else note)
            columns, _ = _read_columns(text, source, rest)
    if "duration" in columns:
        lasted = cells.durations(columns["duration"], header.seconds_in_unit("duration"), slurm)
    else:
        lasted = _between(columns["start"], columns["end"], time_format)
    gpus = (cells.slurm_gpus if slurm else cells.gpu_amounts)(columns["gpus"])
    if not any(gpus):
        cause = "; Slurm records them only with gres/gpu in AccountingStorageTRES" if slurm else ""
        notes.append(f"no job has a GPU in the column {quote(header.name('gpus'))}{cause}")
    queues = columns["queue"].read(_queue_name) if "queue" in columns else [DEFAULT_QUEUE] * count
    if "queue" not in columns and "queue" not in chosen:
        notes.append(
            f"no column gives the queue, so every job is in {DEFAULT_QUEUE}; "
            f"{header.describe_columns()}, and --column queue=NAME names one"
        )
    ids = columns["job"].cells if "job" in columns else [""] * count
    limits: list[float | None] = [None] * count
    if "time_limit" in columns:
        unit = header.seconds_in_unit("time_limit")
        limits = cells.time_limits(columns["time_limit"], unit, slurm)
    priorities = [0] * count
    if "priority" in columns:
        priorities = cells.whole_numbers(columns["priority"], -(2**31), 2**31)
    request = cache(_request_for)
    jobs = [
        PastJob(
            id=ids[n] or str(n + 1),
            queue=queues[n],
            submitted=submitted[n],
            duration=lasted[n],
            request=request(gpus[n]),
            priority=priorities[n],
            time_limit=limits[n],
        )
        for n in range(count)
    ]
    return Trace(jobs, notes)


def _request_for(gpus: Amount) -> Request:
    return Request(gpus=1, gpu_fraction=gpus) if 0 < gpus < UNIT else Request(gpus=gpus // UNIT)


def _queue_name(cell: str) -> str:
    return check_name("it", unicodedata.normalize("NFC", cell) or DEFAULT_QUEUE)


def _read_columns(text: str, source: str, header: Header) -> tuple[dict[str, Column], list[str]]:
    """Returns the columns by field, and notices about the rows that were left out."""
    found: dict[str, list[str]] = {field: [] for field in header.indices}
    filling = [(found[field].append, index) for field, index in header.indices.items()]
    lines, total_rows, left_out = list[int](), TotalRows(header.indices, found), 0
    width, least, slurm = len(header.cells), max(header.indices.values()) + 1, header.from_slurm
    rows = chain(rows_of(text, header.delimiter, source), [_NO_ROW])
    for (line, row), following in pairwise(rows):
        if line <= header.line or row == header.cells:  # joined files repeat the header
            continue
        if total_rows.is_total(line, row, is_last=following is _NO_ROW):
            continue
        is_split = slurm and header.delimiter == "|" and len(row) > width
        if is_split or len(row) < least or any(row[width:]):
            raise Invalid(
                f"{source}, line {line}: it has {plural(len(row), 'cell')}, and the header on "
                f"line {header.line} has {width}{_SPLIT_BY_SACCT if is_split else ''}"
            )
        if any(["\n" in row[index] for _, index in filling]):
            raise Invalid(f"{source}, line {line}: a quotation mark is left open")
        if slurm:
            values = {field: row[index] for field, index in header.indices.items()}
            if "." in values.get("job", ""):  # a step of a job
                continue
            if not _ran_to_its_end(values, header):
                left_out += 1
                continue
        lines.append(line)
        for append, index in filling:
            append(row[index])
    notes = []
    if left_out:
        notes.append(f"left out {plural(left_out, 'job')} that never ran, or had not ended")
    if skipped := total_rows.lines:
        notes.append(f"skipped {plural(len(skipped), 'row')} of totals, on line {listing(skipped)}")
    return {
        field: Column(source, header.name(field), found[field], lines, header.delimiter)
        for field in found
    }, notes


def _ran_to_its_end(values: dict[str, str], header: Header) -> bool:
    undated = values.get("start") in _NO_TIME or values.get("end") in _NO_TIME
    only_asked = "start" not in values and header.name("gpus").lower().startswith("req")
    got_nothing = (only_asked or not values["gpus"]) and not values.get("duration", "1").strip("0:")
    return not (undated or got_nothing or values.get("state") in _UNFINISHED)


def _between(starts: Column, ends: Column, time_format: str | None) -> list[float]:
    pairs = zip(read_times(starts, time_format), read_times(ends, time_format), strict=True)
    lasted = [end - start for start, end in pairs]
    for n, seconds in enumerate(lasted):
        if seconds < 0:
            raise Invalid(
                f"{ends.source}, line {ends.lines[n]}: it ends at {quote(ends.cells[n])}, before "
                f"it starts at {quote(starts.cells[n])}"
            )
    return lasted


def _holds_waits(
    columns: Mapping[str, Column],
    other: str | None,
    known_queues: Collection[str],
    time_format: str | None,
    notes: list[str],
) -> bool:
    """Whether the `queue` column is how long each job waited. Raises Invalid if it is unclear.

    `other` is the name of another column that could give the queues.
    """
    column = columns["queue"]
    written = set(column.cells) - {""}
    if written <= set(known_queues) or any(re.fullmatch("0[0-9]+", cell) for cell in written):
        return False
    try:
        amounts = cells.durations(column._replace(cells=[c or "0" for c in column.cells]), 1, False)
    except Invalid:
        return False
    if _are_start_less_submit(amounts, columns, time_format):
        return True
    # Numbers that name teams are whole and of similar size, and waits are not.
    spread = max(amounts) >= 60 + 10 * min(amounts) or any(amount % 1 for amount in amounts)
    if other is None and not spread:
        notes.append(
            f"the numbers in the column {quote(column.name)} are taken for names; if they are "
            f"times waited, give --column queue={NO_COLUMN}"
        )
        return False
    longest = column.cells[amounts.index(max(amounts))]
    raise column.error(
        longest,
        f"{quote(longest)} could be a queue's name or the time that the job waited; give "
        f"--column queue={column.name} for names, or else --column queue={other or NO_COLUMN}",
    )


def _are_start_less_submit(
    amounts: list[float], columns: Mapping[str, Column], time_format: str | None
) -> bool:
    if "start" not in columns:
        return False
    try:
        submits, starts = (read_times(columns[field], time_format) for field in ("submit", "start"))
    except Invalid:
        return False
    rows = zip(amounts, submits, starts, strict=True)
    return all(abs(start - submit - amount) < 1 for amount, submit, start in rows)
