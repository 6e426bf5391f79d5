"""A sweep's jobs with their values and results, sorted. All of the work is done in a thread."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, TypeVar

from msgspec.structs import replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.queries import Queries, check_page
from dibs.model.errors import Unavailable
from dibs.model.failure_causes import cause_id
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import User
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.sweep_table import (
    EXCEL_MARK,
    TableColumn,
    TableRow,
    columns_of,
    keys_meant_by,
    sort_keys,
    sorted_rows,
    table_csv_pieces,
)
from dibs.store import sweep_rows
from dibs.store.reader import Reader

_CURSOR_SECONDS = 10
_ROWS_AT_A_TIME = 500
_MOST_BYTES_IN_MEMORY, _PIECE_BYTES = 4 * 2**20, 256 * 1024
_NO_CELLS: dict[str, Any] = {}

T = TypeVar("T")


class TableRequest(NamedTuple):
    group: GroupRef  # one that the caller may read, since even an order tells of results
    wanted: JobFilter = JobFilter()
    cause: str | None = None
    sort: str | None = None


class SweepTable(NamedTuple):
    """The rows that were asked for. The columns are those of all jobs, whatever their status."""

    columns: list[TableColumn]
    rows: list[TableRow]
    keys: list[tuple[TableColumn, bool]]  # what it is sorted by, and whether that descends
    all_rows: dict[int, TableRow]  # by the job's number


class _Cursor(NamedTuple):
    """The order of a table of which a page was given out, and where its next page begins."""

    asker: tuple[object, ...]
    numbers: list[int]
    offset: int
    expiry: asyncio.TimerHandle


class SweepTables:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries
        self._cursors: dict[int, _Cursor] = {}  # each user's latest

    async def read(self, request: TableRequest, use: Callable[[SweepTable], T]) -> T:
        """Returns what `use` makes of the table, in which long values are cut short."""
        now = self._loop.state.clock.wall()

        def read(reader: Reader) -> T:
            rows = dict(sweep_rows.table_rows(reader, _members(request), now, whole=False))
            return use(_table(request, columns_of(rows.values()), rows))

        return await self._queries.read(read)

    async def jobs(
        self, caller: User, request: TableRequest, limit: int, offset: int
    ) -> tuple[list[JobRecord], int]:
        """Returns a page of the table's jobs, whole, and how many it has in all.

        A page that promptly follows the caller's last goes by the same order, so that a listing
        is sorted only once, and no job changes its place in the middle of it.
        """
        check_page(limit, offset)
        await self._queries.nudge_forecast()
        now, asker = self._loop.state.clock.wall(), (request.group.id, *request[1:])
        last = self._drop_cursor(caller.id)

        def page(reader: Reader) -> tuple[list[JobRecord], list[int]]:
            if last and (last.asker, last.offset) == (asker, offset):
                jobs = reader.numbered(asked := last.numbers[offset : offset + limit])
                if len(jobs) == len(asked):  # or some have been deleted
                    return jobs, last.numbers
            _, numbers = _outline(reader, request, now, whole=False)
            return reader.numbered(numbers[offset : offset + limit]), numbers

        jobs, numbers = await self._queries.read(page)
        if limit == MAX_PAGE_ROWS and offset + limit < len(numbers):
            self._drop_cursor(caller.id)
            later = asyncio.get_running_loop().call_later
            expiry = later(_CURSOR_SECONDS, self._drop_cursor, caller.id)
            self._cursors[caller.id] = _Cursor(asker, numbers, offset + limit, expiry)
        return jobs, len(numbers)

    async def as_csv(self, request: TableRequest) -> Iterator[bytes]:
        """Returns the table as CSV, in pieces.

        A large one is written to a file first, so that a slow reader holds no transaction open.
        """
        now = self._loop.state.clock.wall()

        def write(reader: Reader) -> Iterator[bytes]:
            columns, numbers = _outline(reader, request, now, whole=True)
            with ExitStack() as unless_written:
                file = unless_written.enter_context(SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY))
                is_ascii = True
                for piece in table_csv_pieces(columns, _whole_rows(reader, numbers, now)):
                    is_ascii &= piece.isascii()
                    file.write(piece.encode())
                file.seek(0)
                unless_written.pop_all()
            return _pieces_of(file, b"" if is_ascii else EXCEL_MARK.encode())

        try:
            return await self._queries.read(write)
        except OSError as error:
            raise Unavailable(f"cannot write the table to a temporary file: {error}") from None

    def _drop_cursor(self, user_id: int) -> _Cursor | None:
        if cursor := self._cursors.pop(user_id, None):
            cursor.expiry.cancel()
        return cursor


def _members(request: TableRequest) -> JobFilter:
    return replace(request.wanted, group_id=request.group.id, latest=True)


def _table(
    request: TableRequest, columns: list[TableColumn], all_rows: dict[int, TableRow]
) -> SweepTable:
    rows, statuses = list(all_rows.values()), request.wanted.statuses
    keys = sort_keys(columns, request.sort, rows) if request.sort and rows else []
    if statuses is not None:
        rows = [row for row in rows if row.status in statuses]
    if request.cause is not None:
        rows = [row for row in rows if row.error_line and cause_id(row.error_line) == request.cause]
    return SweepTable(columns, sorted_rows(rows, keys), keys, all_rows)


def _outline(
    reader: Reader, request: TableRequest, now: float, whole: bool
) -> tuple[list[TableColumn], list[int]]:
    """Returns the table's columns, and its jobs' numbers in order. It keeps only sort keys."""
    needed, thin = keys_meant_by(request.sort) if request.sort else set(), dict[int, TableRow]()

    def only_needed(cells: dict[str, Any]) -> dict[str, Any]:
        return {key: cells[key] for key in needed if key in cells} or _NO_CELLS

    def rows() -> Iterator[TableRow]:
        for number, row in sweep_rows.table_rows(reader, _members(request), now, whole):
            thin[number] = TableRow(*row[:-2], only_needed(row.values), only_needed(row.result))
            yield row

    table = _table(request, columns_of(rows()), thin)
    numbers = {row.job_id: number for number, row in thin.items()}
    return table.columns, [numbers[row.job_id] for row in table.rows]


def _whole_rows(reader: Reader, numbers: list[int], now: float) -> Iterator[TableRow]:
    for start in range(0, len(numbers), _ROWS_AT_A_TIME):
        portion = numbers[start : start + _ROWS_AT_A_TIME]
        rows = dict(sweep_rows.table_rows(reader, JobFilter(), now, True, portion))
        yield from map(rows.__getitem__, portion)


def _pieces_of(file: IO[bytes], start: bytes) -> Iterator[bytes]:
    with file:
        while piece := start + file.read(_PIECE_BYTES):
            yield piece
            start = b""
