"""Chooses the points of a plot of one result against a sweep's values."""

from msgspec import Struct

from dibs.control.services.sweep_tables import SweepTable
from dibs.model.states import Status
from dibs.model.sweep_table import ColumnKind, TableColumn, as_number

_MOST_POINTS, _EXTREMES = 1200, 100
_MOST_COLOURS = 8


class PlotPoint(Struct):
    job_id: str
    values: dict[str, str]
    y: float


class SweepPlot(Struct, kw_only=True):
    """The completed jobs that have a number for `y`. `x` and `colour` are swept names."""

    x: str
    y: str
    colour: str | None
    x_choices: list[str]
    y_choices: list[str]
    colour_choices: list[str]
    points: list[PlotPoint]
    total: int  # of points; of very many, the lowest, the highest and a sample are given


def plot_of(
    table: SweepTable, x: str | None, y: str | None, colour: str | None
) -> SweepPlot | None:
    """Returns the plot, with its own choice for each of these that is not one it can draw."""
    rows = [row for row in table.all_rows.values() if row.status == Status.COMPLETED]
    numeric = {
        key for row in rows for key, cell in row.result.items() if as_number(cell) is not None
    }
    results = {c.name: c for c in table.columns if c.kind is ColumnKind.RESULT and c.key in numeric}
    swept = [column.key for column in table.columns if column.kind is ColumnKind.VALUE]
    if not (results and swept):
        return None
    spread = {key: len({row.values.get(key) for row in table.all_rows.values()}) for key in swept}
    # A seed tells least of a result, so it is the last choice for an axis.
    likely = sorted(swept, key=lambda key: (spread[key] == 1, "seed" in key.lower()))
    across = x if x in swept else likely[0]
    colours = [key for key in likely if key != across and 1 < spread[key] <= _MOST_COLOURS]
    up = results.get(y or "") or _likely_result(table, results)
    numbers = ((row, as_number(up.of(row))) for row in rows)
    points = [PlotPoint(r.job_id, r.values, float(n)) for r, n in numbers if n is not None]
    return SweepPlot(
        x=across,
        y=up.name,
        colour=colour if colour in colours else next(iter(colours), None),
        x_choices=swept,
        y_choices=list(results),
        colour_choices=colours,
        points=_thinned(points),
        total=len(points),
    )


def _likely_result(table: SweepTable, results: dict[str, TableColumn]) -> TableColumn:
    """Returns the result that the table is sorted by, or else a loss, or else the first."""
    sorted_by = (column for column, _ in table.keys if column.name in results)
    losses = (column for name, column in results.items() if "loss" in name.lower())
    return [*sorted_by, *losses, *results.values()][0]


def _thinned(points: list[PlotPoint]) -> list[PlotPoint]:
    if len(points) <= _MOST_POINTS:
        return points
    ranked = sorted(points, key=lambda point: point.y)
    middle, room = ranked[_EXTREMES:-_EXTREMES], _MOST_POINTS - 2 * _EXTREMES
    sample = [middle[nth * len(middle) // room] for nth in range(room)]
    return [*ranked[:_EXTREMES], *sample, *ranked[-_EXTREMES:]]
