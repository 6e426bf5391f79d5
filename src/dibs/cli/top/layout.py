"""Divides the screen among the tables of `top`."""

from collections import Counter

from dibs.cli import gpu_words
from dibs.cli.output import cut, styled, terminal_width
from dibs.cli.top import panels
from dibs.cli.top.data import TopData
from dibs.cli.top.panels import Panel
from dibs.model.text import plural

PAGES = {
    "GPUs": panels.gpus,
    "queues": panels.queues,
    "running": panels.running,
    "waiting": panels.waiting,
}
_NO_JOBS = "No jobs run or wait. Try: dibs run -- echo hello"
_FRAME_LINES = 2  # above a table's rows: a blank line, and the heading
_LEAST_LINES = 5  # a table is left out if it would get fewer


def summary(data: TopData, width: int | None) -> str:
    """Returns the headline. Alarms come first, so that a narrow screen keeps them."""
    states = Counter(panels.state_of(data, *each) for each in data.gpus)
    alarms = [
        f"{plural(states[state], 'GPU')} {what}"
        for state, what in (("IDLE", "held but idle"), ("fault", "faulty"))
        if states[state]
    ]
    free = gpu_words.free_of(gpu for _, gpu in data.gpus)
    gpus = f"{free} of {plural(states.total(), 'GPU')} free" if states else "no GPUs"
    if simulated := sum(gpu["simulated"] for _, gpu in data.gpus):
        gpus += " (simulated)" if simulated == states.total() else f" ({simulated} simulated)"
    jobs = f"{data.total_running} running, {data.total_pending} pending"
    text = ", ".join([*alarms, gpus, jobs])
    return styled(cut(text, width), "red" if alarms else None, bold=True)


def whole(data: TopData) -> list[str]:
    """Returns the lines of every table, with no limit to the height."""
    lines = [summary(data, width := terminal_width())]
    for panel in (make(data, width) for make in PAGES.values()):
        if panel.rows:
            lines += ["", panel.heading, *panel.rows, *_more(panel, len(panel.rows), width)]
    return [*lines, "", _NO_JOBS] if _is_empty(data) else lines


def overview(data: TopData, width: int, height: int) -> list[str]:
    """Fits all tables on one screen. GPUs and waiting jobs get room first, and the others share."""
    gpus, queues, running, waiting = (make(data, width) for make in PAGES.values())
    left = height - min(_height(waiting), max(height // 2 - 1, _LEAST_LINES))
    if _height(gpus) > left:
        brief = panels.nodes(data, width)
        gpus = brief._replace(heading=f"{cut(panels.legend(), width)}\n{brief.heading}")
    rooms = {}
    for panel in (gpus, queues, running) if gpus.rows else (running, queues):
        room = min(_height(panel), left if panel is gpus or not gpus.rows else left // 2 + 3, left)
        rooms[panel.noun] = room if room >= min(_height(panel), _LEAST_LINES) else 0
        left -= rooms[panel.noun]
    rooms[waiting.noun] = min(_height(waiting), height - sum(rooms.values()))
    if rooms.get(running.noun):
        rooms[running.noun] += height - sum(rooms.values())
    lines = []
    for panel in (gpus, queues, running, waiting):
        if room := rooms.get(panel.noun, 0):
            lines += _fitted(panel, 0, width, room)[0]
    if _is_empty(data):
        lines += ["", cut(_NO_JOBS, width)]
    return lines[:height]


def page(data: TopData, name: str, first: int, width: int, height: int) -> tuple[list[str], range]:
    """Returns one table's lines from row `first` (at most its last page), and the rows shown."""
    panel = PAGES[name](data, width)
    if not panel.rows:
        return ["", cut(f"No {panel.noun}s to show.", width)], range(0)
    last, room = len(panel.rows), height - _FRAME_LINES - bool(panel.left_after(len(panel.rows)))
    while last and (room := room - _lines_in(panel.rows[last - 1])) >= 0:
        last -= 1
    first = max(0, min(first, last, len(panel.rows) - 1))
    lines, count = _fitted(panel, first, width, height)
    return lines, range(first, first + count)


def _fitted(panel: Panel, first: int, width: int, room: int) -> tuple[list[str], int]:
    """Returns the lines of a panel that fit in `room`, and how many rows they show."""
    lines, count = ["", *panel.heading.split("\n")], 0
    for row in panel.rows[first:]:
        more_follow = bool(panel.left_after(first + count + 1))
        if count and len(lines) + _lines_in(row) + more_follow > room:
            break
        lines, count = lines + row.split("\n"), count + 1
    more = _more(panel, first + count, width)
    return (lines[: max(_FRAME_LINES + 1, room - len(more))] + more)[:room], count


def _more(panel: Panel, seen: int, width: int | None) -> list[str]:
    left = panel.left_after(seen)
    text = cut(f"and {plural(left, f'more {panel.noun}')}", width)
    return [styled(text, "bright_black")] if left else []


def _height(panel: Panel) -> int:
    more_follow = bool(panel.left_after(len(panel.rows)))
    lines = sum(map(_lines_in, [panel.heading, *panel.rows])) + more_follow
    return 1 + lines if panel.rows else 0


def _lines_in(row: str) -> int:
    return row.count("\n") + 1


def _is_empty(data: TopData) -> bool:
    return not (data.waiting or data.total_running or data.total_pending)
