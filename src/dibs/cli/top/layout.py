"""Shares a screen among the tables."""

from collections import Counter

from dibs.cli.output import cut, styled, terminal_width
from dibs.cli.top import parts
from dibs.cli.top.parts import Part
from dibs.cli.top.snapshot import Snapshot
from dibs.model.text import plural

PAGES = {
    "GPUs": parts.gpus,
    "queues": parts.queues,
    "running": parts.running,
    "waiting": parts.waiting,
}
_NO_JOBS = "No jobs run or wait. Try: dibs run -- echo hello"
_FRAME_LINES = 2  # a blank one, and the heading


def summary(snapshot: Snapshot, width: int | None) -> str:
    """What needs a look comes first, so that a narrow screen keeps it."""
    states = Counter(parts.state_of(snapshot, *each) for each in snapshot.gpus)
    alarms = [
        f"{plural(states[state], 'GPU')} {what}"
        for state, what in (("IDLE", "held but idle"), ("fault", "faulty"))
        if states[state]
    ]
    gpus = f"{states['free']} of {plural(states.total(), 'GPU')} free" if states else "no GPUs"
    gpus += " (simulated)" * any(gpu["simulated"] for _, gpu in snapshot.gpus)
    text = ", ".join([*alarms, gpus, f"{snapshot.running} running", f"{snapshot.pending} pending"])
    return styled(cut(text, width), "red" if alarms else None, bold=True)


def whole(snapshot: Snapshot) -> list[str]:
    """With no limit to its height."""
    lines = [summary(snapshot, width := terminal_width())]
    for part in (make(snapshot, width) for make in PAGES.values()):
        if part.rows:
            lines += ["", part.heading, *part.rows, *_more(part, len(part.rows), width)]
    return lines + ["", _NO_JOBS] * _is_empty(snapshot)


def overview(snapshot: Snapshot, width: int, height: int) -> list[str]:
    shown = [make(snapshot, width) for make in PAGES.values()]
    if shown[0].rows and sum(map(_height, shown)) > height and _height(shown[0]) > height * 0.6:
        brief = parts.nodes(snapshot, width)
        shown[0] = brief._replace(heading=f"{cut(parts.legend(), width)}\n{brief.heading}")
    shown = [part for part in shown if part.rows]
    # On a low screen the queues go first, and then the running jobs, which the GPUs also name.
    for noun in ("queue", "running job", "node", "GPU"):
        if len(shown) > 1 and sum(min(_height(p), _FRAME_LINES + 3) for p in shown) > height:
            shown = [part for part in shown if part.noun != noun]
    lines = []
    for part, room in zip(shown, _share(shown, height), strict=True):
        lines += _fitted(part, 0, width, room)[0]
    return (lines + ["", cut(_NO_JOBS, width)] * _is_empty(snapshot))[:height]


def page(
    snapshot: Snapshot, name: str, first: int, width: int, height: int
) -> tuple[list[str], range]:
    """One table from its row `first`, or from as far as is worth scrolling; and the rows shown."""
    part = PAGES[name](snapshot, width)
    if not part.rows:
        return ["", cut(f"No {part.noun}s to show.", width)], range(0)
    last, room = len(part.rows), height - _FRAME_LINES - (part.total > len(part.rows))
    while last and (room := room - _lines_in(part.rows[last - 1])) >= 0:
        last -= 1
    first = max(0, min(first, last, len(part.rows) - 1))
    lines, count = _fitted(part, first, width, height)
    return lines, range(first, first + count)


def _share(shown: list[Part], height: int) -> list[int]:
    """A line at a time, each in turn; GPUs and waiting jobs get more. What fits whole drops out."""
    needs = list(map(_height, shown))
    rooms = [0] * len(shown)
    while sum(rooms) < min(height, sum(needs)):
        for n, part in enumerate(shown):
            favoured = part.noun not in ("queue", "running job") and rooms[n] >= _FRAME_LINES + 3
            rooms[n] += min(1 + 2 * favoured, needs[n] - rooms[n], height - sum(rooms))
    return rooms


def _fitted(part: Part, first: int, width: int, room: int) -> tuple[list[str], int]:
    """Its lines, and how many rows they show."""
    lines, count = ["", *part.heading.split("\n")], 0
    for row in part.rows[first:]:
        more_follow = first + count + 1 < part.total
        if count and len(lines) + _lines_in(row) + more_follow > room:
            break
        lines, count = lines + row.split("\n"), count + 1
    more = _more(part, first + count, width)
    return (lines[: max(_FRAME_LINES + 1, room - len(more))] + more)[:room], count


def _more(part: Part, seen: int, width: int | None) -> list[str]:
    left = part.total - seen
    text = cut(f"and {plural(left, f'more {part.noun}')}", width)
    return [styled(text, "bright_black")] if left > 0 else []


def _height(part: Part) -> int:
    lines = sum(map(_lines_in, [part.heading, *part.rows])) + (part.total > len(part.rows))
    return 1 + lines if part.rows else 0


def _lines_in(row: str) -> int:
    return row.count("\n") + 1


def _is_empty(snapshot: Snapshot) -> bool:
    return not (snapshot.jobs or snapshot.running or snapshot.pending)
