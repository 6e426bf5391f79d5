"""Reads a list of people from CSV, as a spreadsheet saves it. It knows nothing of the server."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from dibs.model.accounting import BudgetAction, Period, Unit
from dibs.model.errors import Invalid, TooLarge
from dibs.model.people import Level, check_handle, read_level
from dibs.model.spreadsheets import Column, is_total_label, plain_name, rows_of, top_rows, words_of
from dibs.model.text import check_name, listing, plural, quote

MOST_PEOPLE = 10_000
_MOST_PROBLEMS_SHOWN = 10

# Each field's column names, without case, spaces or punctuation. The first one found wins, since
# beside a `Username`, a `Name` is the person's full name.
_NAMES = {
    "name": ("username", "user", "login", "loginname", "name"),
    "role": ("role",),
    "team": ("team", "teamname"),
    "unix_user": ("unixuser", "unixusername", "unixaccount", "unixlogin", "unix", "linuxuser"),
    "gpu_hours": ("gpuhours", "gpuhrs", "gpuh"),
    "usd": ("usd", "dollars"),
    "per": ("per", "period", "budgetper", "budgetperiod"),
    "action": ("action", "budgetaction"),
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
# The other fields' names are too like other words, as `action` is like `location`.
_EASILY_MISSPELT = ("role", "team", "unix_user", "gpu_hours")
_PERIODS = {period.value: period for period in Period}
_PERIODS |= {"daily": Period.DAY, "weekly": Period.WEEK, "monthly": Period.MONTH}
# Words that a budget's column may have beside its unit, as in `Budget (GPU hours per week)`.
_BUDGET_WORDS = {"budget", "limit", "quota", "max", "in", "per", "a", *_PERIODS}
_NOTHING = {"", "-", "\u2013", "\u2014", "n/a"}


class StatedBudget(NamedTuple):
    unit: Unit
    limit: float | None  # None removes the budget
    per: Period
    action: BudgetAction | None


class Person(Struct, frozen=True):
    """What one row states. UNSET stands for an empty cell, and None for `none`."""

    line: int
    name: str
    level: Level | UnsetType = UNSET
    team: str | UnsetType | None = UNSET
    unix_user: str | UnsetType | None = UNSET
    budgets: tuple[StatedBudget, ...] = ()


class Problems:
    """Collects what is wrong with a file's rows, so that one try shows more than the first."""

    def __init__(self, source: str) -> None:
        self._source, self._found = source, list[tuple[int, str]]()

    @contextmanager
    def on_line(self, line: int) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            self._found.append((line, str(error)))

    def refuse_any(self) -> None:
        if self._found:
            found = [f"line {line}: {problem}" for line, problem in sorted(self._found)]
            shown, more = found[:_MOST_PROBLEMS_SHOWN], found[_MOST_PROBLEMS_SHOWN:]
            rest = f" | and {plural(len(more), 'more row')}" if more else ""
            raise Invalid(f"nothing was imported; {self._source}, {' | '.join(shown)}{rest}")


class Roster(NamedTuple):
    people: list[Person]  # without the rows that have problems
    notices: list[str]
    problems: Problems


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    indices: dict[str, int]  # of each field's column


def read_roster(text: str, source: str) -> Roster:
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
    header, problems = _find_header(text, source), Problems(source)
    notices, rows, totals = _check_other_columns(header, source), {}, []
    for line, cells in rows_of(text, header.delimiter, source):
        if line <= header.line or cells == header.cells:  # joined files repeat the header
            continue
        with problems.on_line(line):
            row = _cells_by_field(header, cells)
            if _is_total(row, cells):
                totals.append(line)
            else:
                rows[line] = row
        if len(rows) > MOST_PEOPLE:
            raise TooLarge(f"{source} has over {MOST_PEOPLE:,} people; import it in parts")
    if totals:
        notices.append(f"skipped {plural(len(totals), 'row')} of totals, on line {listing(totals)}")
    amounts = {unit: _amounts(header, unit, rows, source) for unit in Unit}
    people: dict[str, Person] = {}
    for line, row in rows.items():
        with problems.on_line(line):
            person = _person(line, row, header, amounts)
            first = people.setdefault(person.name.casefold(), person)
            if replace(person, line=first.line) != first:
                raise Invalid(f"{quote(person.name)} is on line {first.line} too, and differs")
    if not people:
        problems.refuse_any()
        raise Invalid(f"{source} has a header, on line {header.line}, and no people below it")
    return Roster(list(people.values()), notices, problems)


def _find_header(text: str, source: str) -> _Header:
    """Returns the row near the top that names the most fields, under any of the delimiters."""
    candidates = [
        _Header(line, cells, delimiter, _find_columns(cells))
        for delimiter, line, cells in top_rows(text[:100_000], source)
    ]
    if not candidates:
        raise Invalid(f"{source} is empty")
    header = max(candidates, key=lambda each: (len(each.indices), -each.line, len(each.cells)))
    if header.indices.keys().isdisjoint({"name", "unix_user"}):
        has = listing([quote(cell) for cell in header.cells if cell], most=12)
        raise Invalid(
            f"{source}, line {header.line}: no column is called name or username; it has {has}. "
            "Put a header above the people, such as name,role,team,unix_user"
        )
    return header


def _find_columns(cells: list[str]) -> dict[str, int]:
    names = [_name_of(cell) for cell in cells]
    found = {
        field: [names.index(n) for n in usual if n in names] for field, usual in _NAMES.items()
    }
    return {field: indices[0] for field, indices in found.items() if indices}


def _name_of(heading: str) -> str:
    unit = "".join(word for word in words_of(heading) if word not in _BUDGET_WORDS)
    return unit if _FIELD_OF.get(unit) in list(Unit) else plain_name(heading)


def _check_other_columns(header: _Header, source: str) -> list[str]:
    """Refuses a column that is not read and seems meant to be. Returns a notice of the rest."""
    others = [cell for n, cell in enumerate(header.cells) if n not in header.indices.values()]
    taken = {_name_of(header.cells[index]) for index in header.indices.values()}
    missing = [_NAMES[field][0] for field in _EASILY_MISSPELT if field not in header.indices]
    for heading in others:
        where, name = f"{source}, line {header.line}: column {quote(heading)}", _name_of(heading)
        if name in taken or _FIELD_OF.get(name, "name") != "name":
            raise Invalid(f"{where} gives the {_FIELD_OF[name]}, as another does; remove one")
        if name in ("budget", "quota", "hours"):
            raise Invalid(f"{where} has no unit; call it gpu_hours or usd")
        import difflib  # late, to save the server's memory

        if close := difflib.get_close_matches(name[:64], missing, n=1, cutoff=0.75):
            raise Invalid(
                f"{where} is not known; call it {_FIELD_OF[close[0]]} if that is meant, and "
                "otherwise note"
            )
    named = [quote(heading) for heading in others if heading]
    return [f"these columns are not read: {listing(named, most=12)}"] if named else []


def _cells_by_field(header: _Header, cells: list[str]) -> dict[str, str]:
    """Returns a row's cells that state something. A spreadsheet may leave off the last ones."""
    if any(cells[len(header.cells) :]):
        raise Invalid(
            f"it has {len(cells)} cells, and the header on line {header.line} has "
            f"{len(header.cells)}"
        )
    row = {field: cells[index] for field, index in header.indices.items() if index < len(cells)}
    if any("\n" in cell for cell in row.values()) or _swallows_rows(cells, header):
        raise Invalid("a cell runs over several lines; is a quotation mark left open?")
    return {field: cell for field, cell in row.items() if cell.lower() not in _NOTHING}


def _swallows_rows(cells: list[str], header: _Header) -> bool:
    """Whether a cell that is not read holds what looks like whole rows, and not a long note."""
    later_lines = (line for cell in cells for line in cell.splitlines()[1:])
    return any(line.count(header.delimiter) >= len(header.cells) - 1 for line in later_lines)


def _is_total(row: Mapping[str, str], cells: list[str]) -> bool:
    """Whether a row sums up others: its only text is a label, as in `Total` or `vision Sum`."""
    texts = [cell for cell in cells if re.search(r"[^\W\d]", cell)]
    return len(texts) == 1 and is_total_label(texts[0]) and row.get("name") in (None, texts[0])


def _amounts(
    header: _Header, unit: Unit, rows: Mapping[int, Mapping[str, str]], source: str
) -> dict[str, float]:
    """Returns the number in each cell of a budget's column, which decides what a comma means."""
    if unit not in header.indices:
        return {}
    cells = [_without_unit(row.get(unit, ""), unit) for row in rows.values()]
    heading = header.cells[header.indices[unit]]
    return Column(source, heading, cells, list(rows), header.delimiter).numbers()


def _without_unit(cell: str, unit: Unit) -> str:
    marks = r"US\$|\$|USD" if unit is Unit.USD else r"(?:GPU[- ]?)?h(?:ours?|rs)?$"
    return re.sub(f"(?i){marks}", "", cell).strip()


def _person(
    line: int, row: Mapping[str, str], header: _Header, amounts: Mapping[Unit, Mapping[str, float]]
) -> Person:
    name = row.get("name" if "name" in header.indices else "unix_user", "")
    check_handle("the user's name", name)
    level = read_level(row["role"]) if "role" in row else UNSET
    team, account = (_stated(row, field) for field in ("team", "unix_user"))
    if isinstance(team, str):
        check_handle("the team's name", team)
    if isinstance(account, str):
        check_name("the Unix account", account)
    budgets = [_budget(row, header, unit, amounts[unit]) for unit in Unit if unit in row]
    return Person(line, name, level, team, account, tuple(budgets))


def _stated(row: Mapping[str, str], field: str) -> str | UnsetType | None:
    if field not in row:
        return UNSET
    return None if row[field].lower() == "none" else row[field]


def _budget(
    row: Mapping[str, str], header: _Header, unit: Unit, amounts: Mapping[str, float]
) -> StatedBudget:
    limit = amounts.get(_without_unit(row[unit], unit))
    is_lifted = row[unit].lower() in ("none", "unlimited")
    if not is_lifted and (limit is None or not 0 <= limit <= 1e12):
        raise Invalid(f"{unit} must be a number from 0 to 10^12, or none, not {quote(row[unit])}")
    # A sheet whose thousands have a point may be saved with commas between its columns.
    if limit and limit < 1000 and re.fullmatch(r"\D*[1-9]\d{0,2}\.\d{3}\D*", row[unit]):
        raise Invalid(
            f"{quote(row[unit])} could be {limit:g} or {limit * 1000:g}; write one of those"
        )
    in_heading = (word for word in words_of(header.cells[header.indices[unit]]) if word in _PERIODS)
    per = row.get("per") or next(in_heading, Period.MONTH)
    if per.lower() not in _PERIODS:
        raise Invalid(f"per must be one of {', '.join(Period)}, not {quote(per)}")
    if (action := row.get("action", "").lower()) and action not in list(BudgetAction):
        raise Invalid(f"action must be one of {', '.join(BudgetAction)}, not {quote(action)}")
    return StatedBudget(
        unit, limit, _PERIODS[per.lower()], BudgetAction(action) if action else None
    )
