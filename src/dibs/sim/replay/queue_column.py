"""Tells a trace's column of queue names from a column, also called `queue`, of times waited."""

import re
from collections.abc import Collection, Mapping

from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.sim.replay import cells
from dibs.sim.replay.cells import Column
from dibs.sim.replay.columns import NO_COLUMN
from dibs.sim.replay.timestamps import read_times


def holds_waits(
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
