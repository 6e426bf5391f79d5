"""Finds a trace's header, and which of its columns says what."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.spreadsheets import plain_name, top_rows, words_of
from dibs.model.text import did_you_mean, listing, quote

# Each field's usual column names, without case, spaces or punctuation. The first one found wins.
NAMES = {
    "submit": (
        *("submittime", "submissiontime", "submittedtime", "submit", "submitted", "submittedat"),
        "timestamp",
    ),
    "duration": ("duration", "elapsedraw", "elapsed", "runtime"),
    "gpus": (
        *("gpus", "numgpus", "numgpu", "gpunum", "gpucount", "ngpus", "gpu"),
        *("alloctres", "reqtres", "allocgres", "reqgres"),
    ),
    "queue": ("queue", "team", "vc", "account", "partition", "cluster"),
    "job": ("job", "jobid", "jobidraw", "id"),
    "start": ("start", "starttime"),
    "end": ("end", "endtime"),
    "time_limit": ("timelimit", "timelimitraw"),
    "state": ("state",),
    "priority": (),  # another scheduler's `priority` is seldom a rank that users chose
}
NO_COLUMN = "none"  # as in --column queue=none
_NEEDED = {"submit": "the submission time", "duration": "the duration", "gpus": "the GPU count"}
# Only a time's name may end in a unit: `gpu_hours` is no count of GPUs, nor `queue_s` a queue.
_TIMES = ("submit", "duration", "start", "end", "time_limit")
_SECONDS_IN = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), 3600.0),
    "days": 86400.0,
    "ms": 0.001,
}
_SACCT = "give sacct --parsable2 --format JobID,Account,Submit,Start,Elapsed,AllocTRES,State"
_SACCT_FIELDS = {"JobID", "JobIDRaw", "JobName", "AllocCPUS", "AllocTRES", "ExitCode"}
# What sacct prints unless it is told to be parsable: its header, or the rule under that.
_PADDED = re.compile(r"\bJobID(Raw)? +[A-Z]|^-{2,}( -{2,})+ *\r?$", re.MULTILINE)


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    indices: dict[str, int]  # of each field's column

    @property
    def from_slurm(self) -> bool:
        """Whether sacct wrote it, so that GPUs are in a list such as `cpu=8,gres/gpu=2`."""
        return plain_name(self.name("gpus")).endswith(("tres", "gres"))

    def name(self, field: str) -> str:
        return self.cells[self.indices[field]]

    def without(self, field: str, chosen: Mapping[str, str]) -> "Header":
        """Returns the header as it would be read if that field's column had no name."""
        cells = self.cells.copy()
        cells[self.indices[field]] = ""
        return self._replace(indices=_find_columns(cells, chosen))

    def describe_columns(self) -> str:
        return f"its columns are {listing([quote(cell) for cell in self.cells if cell], most=12)}"

    def seconds_in_unit(self, field: str) -> float:
        if plain_name(self.name(field)) == "timelimitraw":
            return 60.0
        return _SECONDS_IN.get(words_of(self.name(field))[-1], 1.0)


def find_header(text: str, source: str, chosen: Mapping[str, str]) -> Header:
    """Returns the row near the top that names the most fields, under any of the delimiters."""
    for field in chosen:
        if field not in NAMES:
            hint = did_you_mean(field, NAMES) or f"; it takes {', '.join(NAMES)}"
            raise Invalid(f"--column has no field {quote(field)}{hint}")
    top = text[:100_000]
    candidates = [
        Header(line, cells, delimiter, _find_columns(cells, chosen))
        for delimiter, line, cells in top_rows(top, source)
    ]
    if not candidates:
        raise Invalid(f"{source} is empty")
    header = max(candidates, key=lambda each: (len(each.indices), -each.line, len(each.cells)))
    where, has = f"{source}, line {header.line}", header.describe_columns()
    if len(header.indices) < 2 and _PADDED.search(top):
        raise Invalid(
            f"{source}: its columns are padded with spaces, as in sacct's default table, which "
            f"cuts long values short; save it as CSV, or {_SACCT}"
        )
    for field, name in chosen.items():
        if field not in header.indices and name != NO_COLUMN:
            raise Invalid(f"{where}: there is no column {quote(name)}; {has}")
    for field, meaning in _NEEDED.items():
        derived = field == "duration" and {"start", "end"} <= header.indices.keys()
        if field not in header.indices and not derived:
            remedy = f"Name it with --column {field}=NAME"
            if not _SACCT_FIELDS.isdisjoint(header.cells):
                remedy = f"To get it, {_SACCT}; or --column {field}=NAME names one"
            raise Invalid(f"{where}: no column gives {meaning}; {has}. {remedy}")
    for field in header.indices:
        if [*map(plain_name, header.cells)].count(plain_name(header.name(field))) > 1:
            raise Invalid(f"{where}: two columns are called {quote(header.name(field))}")
    return header


def _find_columns(cells: list[str], chosen: Mapping[str, str]) -> dict[str, int]:
    exact = {plain_name(cell): index for index, cell in enumerate(cells)}
    unitless = {
        "".join(words[:-1]): index
        for index, words in enumerate(map(words_of, cells))
        if words[-1] in _SECONDS_IN or words[-1] == "utc"
    }
    taken = {exact.get(plain_name(name)) for name in chosen.values()}
    indices = {}
    for field, usual in NAMES.items():
        if field in chosen:
            found = [exact.get(plain_name(chosen[field]))]
        else:
            named = unitless | exact if field in _TIMES else exact
            found = [named.get(name) for name in usual]
            found = [index for index in found if index not in taken]
        if (index := next((each for each in found if each is not None), None)) is not None:
            indices[field] = index
    return indices
