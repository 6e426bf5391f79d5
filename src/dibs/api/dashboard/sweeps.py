"""A sweep's values and results, as a table and as a plot."""

from litestar.params import FromPath, FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.dashboard.common import PREFIX, TAG
from dibs.api.routes import Routes
from dibs.control.services.dashboard.sweep_plot import SweepPlot, plot_of
from dibs.control.services.queries import check_page
from dibs.control.services.sweep_tables import SweepTable, TableRequest
from dibs.model.job_results import value_text
from dibs.model.sweep_table import ColumnKind, TableColumn, TableRow, as_number

_MOST_RESULTS = 40
_LONGEST_CELL = 200
_DIGITS = 6

routes = Routes(TAG)


class ColumnView(Struct):
    name: str
    kind: ColumnKind
    is_numeric: bool


class ResultRowView(Struct):
    """A job in the table. Its cells are text, since a browser would round a large integer."""

    job_id: str
    status: str
    duration_seconds: float | None
    cells: list[str | None]
    error_line: str | None
    result_error: str | None


class ResultsView(Struct):
    columns: list[ColumnView]
    hidden_columns: int
    rows: list[ResultRowView]
    total: int
    has_results: bool
    bad_results: int  # jobs with a `result_error`, on any page
    plot: SweepPlot | None


@routes.get(PREFIX + "/groups/{group:str}/results", "A group's results, sorted and plotted")
async def group_results(
    request: Call,
    group: FromPath[str],
    sort: FromQuery[str | None] = None,
    cause: FromQuery[str | None] = None,
    x: FromQuery[str | None] = None,
    y: FromQuery[str | None] = None,
    colour: FromQuery[str | None] = None,
    limit: FromQuery[int] = 50,
    offset: FromQuery[int] = 0,
) -> ResultsView:
    check_page(limit, offset)

    def view(table: SweepTable) -> ResultsView:
        values = sum(column.kind is ColumnKind.VALUE for column in table.columns)
        shown = table.columns[: values + _MOST_RESULTS]
        shown += [c for c, _ in table.keys if c in table.columns and c not in shown]
        rows = table.rows[offset : offset + limit]
        return ResultsView(
            [_column_view(column, rows) for column in shown],
            len(table.columns) - len(shown),
            [_row_view(row, shown) for row in rows],
            len(table.rows),
            any(row.result or row.result_error for row in table.all_rows.values()),
            sum(bool(row.result_error) for row in table.rows),
            plot_of(table, x, y, colour),
        )

    asked = TableRequest(request.group(group), cause=cause, sort=sort)
    results = await request.service.sweep_tables.read(asked, view)
    for row in results.rows:
        row.error_line = request.redactor.text(row.error_line)
    return results


def _column_view(column: TableColumn, rows: list[TableRow]) -> ColumnView:
    cells = [cell for cell in map(column.of, rows) if cell is not None]
    return ColumnView(column.name, column.kind, all(as_number(cell) is not None for cell in cells))


def _row_view(row: TableRow, columns: list[TableColumn]) -> ResultRowView:
    cells = [_cell(column.of(row)) for column in columns]
    return ResultRowView(
        row.job_id, row.status, row.duration_seconds, cells, row.error_line, row.result_error
    )


def _cell(value: object) -> str | None:
    if value is None:
        return None
    text = value_text(value, _DIGITS)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
