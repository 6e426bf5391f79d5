"""The end of a log as a terminal would leave it, short and without the job's secrets."""

import re
from collections.abc import Iterable

from dibs.model.job import JobRecord, Payload
from dibs.model.placeholders import fill
from dibs.model.text import printable, wire_to_bytes

READ_BYTES = 256 * 1024

_MOST_LINES, _LINES_LOOKED_AT = 30, 5000
_LONGEST_LINE = 400
_MOST_CHARACTERS = 3000
_LONGEST_NAME = 64
_SHORTEST_VALUE, _SHORTEST_SECRET = 8, 4

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_CURSOR_UP = re.compile(r"\x1b\[([0-9]{0,4})([AF])")
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G|\x08{8,}")
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)"
)
_BAR = re.compile(r"[0-9]%\||[█━]{4}|\[[=#]*>?[-=#. ]{8,80}\]")


def last_lines(raw: bytes, cut: bool, variables: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a log's last lines, with the values of `variables` replaced by their names.

    `cut` says that `raw` is not the whole log.
    """
    text = raw.decode(errors="replace")
    if cut and (first_break := re.search("[\r\n]", text[: len(text) // 2])):
        text = text[first_break.end() :]
    replacements = _replacements(variables)
    kept, room, below_is_bar = list[str](), _MOST_CHARACTERS, False
    for drawn in reversed(_screen(text)):
        line = _last_state(drawn)
        is_bar = bool(_BAR.search(line[:_LONGEST_LINE]))
        if not line or (is_bar and below_is_bar):
            continue
        line = _hide(line, replacements).expandtabs(4).rstrip()
        if len(line) > _LONGEST_LINE:
            line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
        room, below_is_bar = room - len(line) - 1, is_bar
        if room < 0 or len(kept) == _MOST_LINES:
            break
        kept.append(line)
    return kept[::-1]


def variables_of(job: JobRecord, payload: Payload) -> list[tuple[str, str]]:
    """Returns the names and the values that a message about the job must not give away."""
    urls = {f"NOTIFY_{nth}": url for nth, url in enumerate(payload.notify, 1)}
    values = dict(job.spec.point.values) if job.spec.point else {}
    stated = {name: fill(text, values) for name, text in payload.env.items()}
    layers = urls, payload.inherited_env, payload.config_env, stated
    return [pair for layer in layers for pair in layer.items()]


def without_secrets(line: str, variables: Iterable[tuple[str, str]]) -> str:
    """Returns an error line with the values of `variables` replaced by their names."""
    # An error line has single spaces, and spells out what is not printable.
    values = _replacements(variables)
    return _hide(line, [(printable(" ".join(value.split())), name) for value, name in values])


def _screen(text: str) -> list[str]:
    """Returns each row of a terminal that shows the text, with all that was drawn on that row."""
    rows, row = [[""]], 0
    for line in text.split("\n")[-_LINES_LOOKED_AT:]:
        first, *rest = _CURSOR_UP.split(line)
        rows[row].append(first)
        for count, drawn in zip(rest[::3], rest[2::3], strict=True):
            row = max(0, row - int(count or 1))
            rows[row].append(drawn)
        row += 1
        if row == len(rows):
            rows.append([])
    return ["\r".join(drawings) for drawings in rows]


def _last_state(drawn: str) -> str:
    for state in reversed(_TO_FIRST_COLUMN.sub("\r", drawn).split("\r")):
        plain = "".join(c for c in _ESCAPE.sub("", state) if c.isprintable() or c == "\t")
        if plain.strip():
            return plain
    return ""


def _replacements(variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns each value to hide and its `$NAME`, longest first.

    Short values such as `1` or `true` are left alone, since they are everywhere and tell nothing.
    """
    found = {}
    for name, value in variables:
        shortest = _SHORTEST_SECRET if _SECRET_NAME.search(name) else _SHORTEST_VALUE
        for line in wire_to_bytes(value).decode(errors="replace").splitlines():
            if len(shown := _last_state(line).strip()) >= shortest:
                found[shown] = f"${_last_state(name)[:_LONGEST_NAME]}"
    return sorted(found.items(), key=lambda pair: -len(pair[0]))


def _hide(line: str, replacements: list[tuple[str, str]]) -> str:
    """Replaces values by names, in one pass so that no inserted name is taken for a value."""
    present = {value: name for value, name in replacements if value in line}
    if not present:
        return line
    return re.sub("|".join(map(re.escape, present)), lambda found: present[found[0]], line)
