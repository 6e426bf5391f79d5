"""Shares a screen among the tables."""

from collections import Counter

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
_FRAME_LINES = 2  # a blank one, and the heading
_LEAST_LINES = 5  # that a table is worth showing in


def summary(snapshot: TopData, width: int | None) -> str:
    """What needs a look comes first, so that a narrow screen keeps it."""
    states = Counter(panels.state_of(snapshot, *each) for each in snapshot.gpus)
    alarms = [
        f"{plural(states[state], 'GPU')} {what}"
        for state, what in (("IDLE", "held but idle"), ("fault", "faulty"))
        if states[state]
    ]
    gpus = f"{states['free']} of {plural(states.total(), 'GPU')} free" if states else "no GPUs"
    if simulated := sum(gpu["simulated"] for _, gpu in snapshot.gpus):
        gpus += " (simulated)" if simulated == states.total() else f" ({simulated} simulated)"
    jobs = f"{snapshot.total_running} running, {snapshot.total_pending} pending"
    text = ", ".join([*alarms, gpus, jobs])
    return styled(cut(text, width), "red" if alarms else None, bold=True)


def whole(snapshot: TopData) -> list[str]:
    """With no limit to its height."""
    lines = [summary(snapshot, width := terminal_width())]
    for part in (make(snapshot, width) for make in PAGES.values()):
        if part.rows:
            lines += ["", part.heading, *part.rows, *_more(part, len(part.rows), width)]
    return lines + ["", _NO_JOBS] * _is_empty(snapshot)


def overview(snapshot: TopData, width: int, height: int) -> list[str]:
    """The GPUs and the reasons for waiting come first. The rest gets what they leave."""
    gpus, queues, running, waiting = (make(snapshot, width) for make in PAGES.values())
    left = height - min(_height(waiting), max(height // 2 - 1, _LEAST_LINES))
    if _height(gpus) > left:
        brief = panels.nodes(snapshot, width)
        gpus = brief._replace(heading=f"{cut(panels.legend(), width)}\n{brief.heading}")
    rooms = {}
    for part in (gpus, queues, running) if gpus.rows else (running, queues):
        room = min(_height(part), left if part is gpus or not gpus.rows else left // 2 + 3, left)
        rooms[part.noun] = room if room >= min(_height(part), _LEAST_LINES) else 0
        left -= rooms[part.noun]
    rooms[waiting.noun] = min(_height(waiting), height - sum(rooms.values()))
    if rooms.get(running.noun):
        rooms[running.noun] += height - sum(rooms.values())
    lines = []
    for part in (gpus, queues, running, waiting):
        if room := rooms.get(part.noun, 0):
            lines += _fitted(part, 0, width, room)[0]
    return (lines + ["", cut(_NO_JOBS, width)] * _is_empty(snapshot))[:height]


def page(
    snapshot: TopData, name: str, first: int, width: int, height: int
) -> tuple[list[str], range]:
    """One table from its row `first`, or from as far as is worth scrolling; and the rows shown."""
    part = PAGES[name](snapshot, width)
    if not part.rows:
        return ["", cut(f"No {part.noun}s to show.", width)], range(0)
    last, room = len(part.rows), height - _FRAME_LINES - bool(part.left_after(len(part.rows)))
    while last and (room := room - _lines_in(part.rows[last - 1])) >= 0:
        last -= 1
    first = max(0, min(first, last, len(part.rows) - 1))
    lines, count = _fitted(part, first, width, height)
    return lines, range(first, first + count)


def _fitted(part: Panel, first: int, width: int, room: int) -> tuple[list[str], int]:
    """Its lines, and how many rows they show."""
    lines, count = ["", *part.heading.split("\n")], 0
    for row in part.rows[first:]:
        more_follow = bool(part.left_after(first + count + 1))
        if count and len(lines) + _lines_in(row) + more_follow > room:
            break
        lines, count = lines + row.split("\n"), count + 1
    more = _more(part, first + count, width)
    return (lines[: max(_FRAME_LINES + 1, room - len(more))] + more)[:room], count


def _more(part: Panel, seen: int, width: int | None) -> list[str]:
    left = part.left_after(seen)
    text = cut(f"and {plural(left, f'more {part.noun}')}", width)
    return [styled(text, "bright_black")] if left else []


def _height(part: Panel) -> int:
    lines = sum(map(_lines_in, [part.heading, *part.rows])) + bool(part.left_after(len(part.rows)))
    return 1 + lines if part.rows else 0


def _lines_in(row: str) -> int:
    return row.count("\n") + 1


def _is_empty(snapshot: TopData) -> bool:
    return not (snapshot.waiting or snapshot.total_running or snapshot.total_pending)
