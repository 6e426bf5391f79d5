"""Queues as tables."""

from collections.abc import Iterator
from typing import Any

from dibs.cli.output import can_draw, print_table
from dibs.model.errors import NotFound
from dibs.model.text import did_you_mean, quote
from dibs.model.units import UNIT, format_size, parse_quantity

View = dict[str, Any]

_BAR_CELLS = 8
_VGPU = "volcano.sh/vgpu-"
_QUOTAS = ("GUARANTEE", "DESERVED", "CAPABILITY")


def print_tree(queues: list[View], resource: str | None) -> None:
    """Prints the tree of queues: a row for the main resource, and for each other with a quota."""
    offered = queues[0]["ceiling"]
    if resource and resource.lower() not in offered:
        raise NotFound(f"there is no resource {quote(resource)}{did_you_mean(resource, offered)}")
    main = [name for name, total in offered.items() if name.endswith("/gpu") and total] or ["cpu"]
    rows: list[list[object]] = []
    for queue, branch, below in _branches(queues):
        for nth, name in enumerate([resource.lower()] if resource else worth_showing(queue, main)):
            state = "" if queue["state"] == "Open" else f" ({queue['state']})"
            weight = queue["spec"]["weight"] if queue["spec"]["weight"] != 1 else None
            jobs = f"{queue['running_jobs']}+{queue['pending_jobs']}"
            own = [below, "", None] if nth else [branch + queue["name"] + state, jobs, weight]
            borrowed = queue["allocated"][name] - (_deserved(queue, name) or 0)
            borrows = borrowed > 0 and _deserved(queue, name) is not None
            rows.append(
                [
                    *own,
                    name.removeprefix("nvidia.com/"),
                    *_cells(queue, name),
                    amount(name, borrowed) if borrows else None,
                    "" if name.startswith(_VGPU) else _bar(queue, name, offered[name]),
                ]
            )
    headings = ("QUEUE", "RUN+WAIT", "WEIGHT", "OF", "USED", *_QUOTAS, "BORROWED", "")
    # Columns that say nothing make way for the bar, which is the first to go on a narrow screen.
    shown = [n for n in range(len(headings)) if any(row[n] is not None for row in rows)]
    print_table([headings[n] for n in shown], [[row[n] for n in shown] for row in rows])


def worth_showing(queue: View, main: list[str]) -> list[str]:
    """Returns the resources to show. A queue that deserves only models gets no total of GPUs."""
    guarantee, deserved, capability = _stated(queue)
    by_model = {name.partition("/")[0] for name in deserved}
    overall = [name for name in main if name.partition("/")[0] not in by_model or name in deserved]
    return list(dict.fromkeys([*overall, *deserved, *guarantee, *capability]))


def print_queue_numbers(queue: View) -> None:
    rows = [
        (name, *_cells(queue, name), amount(name, most)) for name, most in queue["ceiling"].items()
    ]
    print_table(("RESOURCE", "USED", *_QUOTAS, "CEILING"), rows, elastic=("RESOURCE",))


def amount(resource: str, number: float | None) -> str | None:
    if number is None:
        return None
    return format_size(int(number)) if resource == "memory" else f"{round(number, 3):.12g}"


def _stated(queue: View) -> list[dict[str, float]]:
    spec = queue["spec"]
    quotas = (
        spec.get("guarantee", {}).get("resource", {}),
        spec.get("deserved", {}),
        spec.get("capability", {}),
    )
    return [{name.lower(): parse_quantity(text) / UNIT for name, text in q.items()} for q in quotas]


def _deserved(queue: View, name: str) -> float | None:
    """Returns what a queue deserves. Under a vGPU name that is nothing unless it states it."""
    is_unstated = name.startswith(_VGPU) and name not in _stated(queue)[1]
    return None if is_unstated else float(queue["deserved"][name])


def _cells(queue: View, name: str) -> list[str | None]:
    guarantee, _, capability = (quota.get(name) for quota in _stated(queue))
    numbers = queue["allocated"][name], guarantee, _deserved(queue, name), capability
    return [amount(name, number) for number in numbers]


def _bar(queue: View, name: str, total: float) -> str:
    """Draws what a queue uses, borrows and leaves unused, on the scale of the whole cluster."""
    used, deserved = queue["allocated"][name], queue["deserved"][name]

    def cells(number: float) -> int:
        return (
            min(_BAR_CELLS, max(bool(number), round(number / total * _BAR_CELLS))) if total else 0
        )

    own, borrowed, unused = "█▒·" if can_draw() else "#+."
    within = cells(min(used, deserved))
    return (own * within).ljust(cells(used), borrowed).ljust(cells(deserved), unused)


def _branches(queues: list[View]) -> Iterator[tuple[View, str, str]]:
    """Yields each queue, with the tree's lines for its first row and for its further rows."""
    fork, corner, stem = ("├─ ", "└─ ", "│  ") if can_draw() else ("|- ", "`- ", "|  ")
    last_child = {queue["parent"]: queue["name"] for queue in queues}
    indent: dict[str, str] = {}
    for queue in queues:
        name, parent = queue["name"], queue["parent"]
        last = last_child[parent] == name
        indent[name] = indent[parent] + ("   " if last else stem) if parent else ""
        branch = indent[parent] + (corner if last else fork) if parent else ""
        yield queue, branch, indent[name] + (stem if name in last_child else "")
