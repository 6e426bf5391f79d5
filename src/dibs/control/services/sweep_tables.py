"""A sweep's jobs with their values and results, sorted. All of the work is done in a thread."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.queries import Queries, check_page
from dibs.model.failure_causes import cause_id
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.sweep_table import TableColumn, TableRow, columns_of, sort_keys, sorted_rows
from dibs.store import sweep_rows
from dibs.store.reader import Reader

T = TypeVar("T")


class TableRequest(NamedTuple):
    group: GroupRef  # one that the caller may read, since even an order tells of results
    wanted: JobFilter = JobFilter()
    cause: str | None = None
    sort: str | None = None
    whole: bool = False  # with long values in full, which only an export needs


class SweepTable(NamedTuple):
    """The rows that were asked for. The columns are those of all jobs, whatever their status."""

    columns: list[TableColumn]
    rows: list[TableRow]
    keys: list[tuple[TableColumn, bool]]  # what it is sorted by, and whether that descends
    all_rows: dict[int, TableRow]  # by the job's number


class SweepTables:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def read(self, request: TableRequest, use: Callable[[SweepTable], T]) -> T:
        """Returns what `use` makes of the table."""
        now = self._loop.state.clock.wall()
        return await self._queries.read(lambda reader: use(_table(reader, request, now)))

    async def jobs(
        self, request: TableRequest, limit: int, offset: int
    ) -> tuple[list[JobRecord], int]:
        """Returns a page of the table's jobs, whole, and how many it has in all."""
        check_page(limit, offset)
        await self._queries.nudge_forecast()
        now = self._loop.state.clock.wall()

        def page(reader: Reader) -> tuple[list[JobRecord], int]:
            table = _table(reader, request, now)
            numbers = {row.job_id: number for number, row in table.all_rows.items()}
            rows = table.rows[offset : offset + limit]
            return reader.numbered([numbers[row.job_id] for row in rows]), len(table.rows)

        return await self._queries.read(page)


def _table(reader: Reader, request: TableRequest, now: float) -> SweepTable:
    wanted = replace(request.wanted, group_id=request.group.id, latest=True)
    all_rows = sweep_rows.table_rows(reader, wanted, now, request.whole)
    rows = list(all_rows.values())
    columns = columns_of(rows)
    keys = sort_keys(columns, request.sort, rows) if request.sort and rows else []
    if wanted.statuses is not None:
        rows = [row for row in rows if row.status in wanted.statuses]
    if request.cause is not None:
        rows = [row for row in rows if row.error_line and cause_id(row.error_line) == request.cause]
    return SweepTable(columns, sorted_rows(rows, keys), keys, all_rows)
