"""The end of a log as a terminal would leave it, short and without the job's secrets."""

import re
from collections import deque
from collections.abc import Iterable

from dibs.model.job import JobRecord, Payload
from dibs.model.placeholders import fill
from dibs.model.terminal_lines import plain_text, shown_lines
from dibs.model.text import printable, wire_to_bytes

READ_BYTES = 256 * 1024

_MOST_LINES, _LINES_LOOKED_AT = 30, 5000
_LONGEST_LINE = 400
_MOST_CHARACTERS = 3000
_LONGEST_NAME = 64
_SHORTEST_VALUE, _SHORTEST_SECRET = 8, 4

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_BAR = re.compile(r"[0-9]%\||[█━]{4}|\[[=#]*>?[-=#. ]{8,80}\]")


def last_lines(raw: bytes, cut: bool, variables: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a log's last lines, with the values of `variables` replaced by their names.

    `cut` says that `raw` is not the whole log.
    """
    if cut and (first_break := re.search(rb"[\r\n]", raw[: len(raw) // 2])):
        raw = raw[first_break.end() :]
    replacements = _replacements(variables)
    kept, room, below_is_bar = list[str](), _MOST_CHARACTERS, False
    for line in reversed(_shown(raw)):
        is_bar = bool(_BAR.search(line[:_LONGEST_LINE]))
        if not line.strip() or (is_bar and below_is_bar):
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


def _shown(raw: bytes) -> list[str]:
    """Returns the last lines that a terminal shows of the output, as text that can be printed."""
    lines = deque(shown_lines([raw]), maxlen=_LINES_LOOKED_AT)
    return ["".join(c for c in plain_text(line) if c.isprintable() or c == "\t") for line in lines]


def _replacements(variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns each value to hide and its `$NAME`, longest first.

    Short values such as `1` or `true` are left alone, since they are everywhere and tell nothing.
    """
    found = {}
    for name, value in variables:
        shortest = _SHORTEST_SECRET if _SECRET_NAME.search(name) else _SHORTEST_VALUE
        for line in wire_to_bytes(value).splitlines():
            if len(shown := "".join(_shown(line)).strip()) >= shortest:
                found[shown] = f"${printable(name)[:_LONGEST_NAME]}"
    return sorted(found.items(), key=lambda pair: -len(pair[0]))


def _hide(line: str, replacements: list[tuple[str, str]]) -> str:
    """Replaces values by names, in one pass so that no inserted name is taken for a value."""
    present = {value: name for value, name in replacements if value in line}
    if not present:
        return line
    return re.sub("|".join(map(re.escape, present)), lambda found: present[found[0]], line)
