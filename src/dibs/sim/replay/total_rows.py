"""Finds the rows of totals and averages that a spreadsheet adds to a trace."""

import math
from collections.abc import Mapping

from dibs.model.spreadsheets import is_total_label

_SUMMED_FIELDS = ("submit", "duration", "gpus")


class TotalRows:
    """Classifies each row in turn. `kept` has the cells, by field, of the jobs above that row."""

    def __init__(self, indices: Mapping[str, int], kept: Mapping[str, list[str]]) -> None:
        self.lines: list[int] = []
        self._indices, self._kept = indices, kept
        self._running_sums = {field: [0.0] for field in _SUMMED_FIELDS if field in indices}
        self._group_start = 0

    def is_total(self, line: int, row: list[str], is_last: bool) -> bool:
        """Whether the row sums up others. A job or a team may be called `total` too."""
        submit = self._cell(row, "submit")
        if not submit.strip("-"):
            found = any(map(is_total_label, row))
        elif math.isnan(_number(submit)):
            found = is_total_label(submit)
        else:  # times in seconds get summed like any other numbers
            is_grand_total = is_last and row[0].lower().rstrip(":") in ("total", "grand total")
            found = is_grand_total or (any(map(is_total_label, row)) and self._adds_up(row))
        if found:
            self.lines.append(line)
            self._group_start = len(self._kept["submit"])
        return found

    def _adds_up(self, row: list[str]) -> bool:
        """Whether the row has the sums or means of all jobs above, or of those since a subtotal."""
        end = len(self._kept["submit"])
        for field, sums in self._running_sums.items():
            for cell in self._kept[field][len(sums) - 1 :]:
                sums.append(sums[-1] + _number(cell))
        stated = {field: _number(self._cell(row, field)) for field in self._running_sums}
        return any(
            all(
                math.isnan(stated[field])
                or abs((sums[end] - sums[start]) / by - stated[field]) <= 0.5
                for field, sums in self._running_sums.items()
            )
            for start in {0, self._group_start} - {end}
            for by in (1, end - start)
        )

    def _cell(self, row: list[str], field: str) -> str:
        index = self._indices[field]
        return row[index] if index < len(row) else ""


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
