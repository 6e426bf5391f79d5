"""The tables of `top`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from dibs.cli import gpu_words
from dibs.cli.output import can_draw, lay_out_table
from dibs.cli.queues.table import amount, worth_showing
from dibs.cli.top.data import TopData, View
from dibs.model.text import listing
from dibs.model.units import format_duration, format_size

_BAR_CELLS = 5
_WIDE_ENOUGH_FOR_BARS = 100
_MARKS = {"running": "#", "shared": "+", "IDLE": "!", "free": ".", "outside": "o", "fault": "x"}
_CLOSED_MARK = "-"
_MOST_MARKS = 16


class Panel(NamedTuple):
    noun: str  # what its rows are
    heading: str
    rows: list[str]  # each may take several lines
    total: int  # how many there are, fetched or not
    sizes: Sequence[int] = ()  # how many each row stands for; empty if each stands for one

    def left_after(self, rows: int) -> int:
        return max(0, self.total - (sum(self.sizes[:rows]) if self.sizes else rows))


def state_of(data: TopData, node: View, gpu: View) -> str:
    if gpu["fault"]:
        return "fault"
    if gpu["allocated"]:
        if data.is_idle(gpu):
            return "IDLE"
        return "shared" if gpu_words.is_shared(gpu) else "running"
    if gpu["outsider"]:
        return "outside"
    if gpu["available"]:
        return "free"
    return "draining" if node["status"] == "draining" else "offline"


def gpus(data: TopData, width: int | None) -> Panel:
    """Returns a row for each GPU. A shared one has a line for each of its jobs."""
    jobs, rows, firsts = {job["job_id"]: job for job in data.running}, list[list[object]](), []
    bars = bool(width and width >= _WIDE_ENOUGH_FOR_BARS)
    for node, gpu in data.gpus:
        state, name = state_of(data, node, gpu), node["name"] if len(data.nodes) > 1 else None
        idle = f" {format_duration(gpu['idle_seconds'])}" if state == "IDLE" else ""
        use = _use(gpu["utilization_percent"], bars, idle)
        card = [use, _memory(gpu), gpu["name"].removeprefix("NVIDIA ")]
        first, *others = [_holder(each, jobs) for each in gpu["holders"]] or [[None] * 4]
        intruders = [f"{job or gpu_words.SOMEONE_ELSE} trespasses" for job in gpu["trespassers"]]
        first[-1] = gpu["fault"] or first[-1] or ", ".join(intruders) or gpu["outsider"]
        firsts.append(len(rows))
        rows.append([name, gpu["index"], state, *first, *card])
        rows += [[name and "", "", "", *other, *(each and "" for each in card)] for other in others]
    headings = ("NODE", "GPU", "STATE", "PART", "JOB", "USER", "NAME", "USE", "MEMORY", "MODEL")
    panel = _panel("GPU", headings, rows, width)
    by_gpu = ["\n".join(panel.rows[start:end]) for start, end in pairwise([*firsts, len(rows)])]
    return panel._replace(rows=by_gpu, total=len(by_gpu))


def _holder(holder: View, jobs: dict[str, View]) -> list[object]:
    """Returns the cells for a job on a GPU: its part, id, user and name."""
    job, part = jobs.get(holder["job_id"]), holder["fraction"] if holder["fraction"] < 1 else None
    if job:
        return [part, job["job_id"], job["user"], job["metadata"]["run_name"]]
    return [part, holder["job_id"], None, None if holder["job_id"] else gpu_words.SOMEONE_ELSE]


def nodes(data: TopData, width: int | None) -> Panel:
    """Returns the GPUs in brief, a row for each node. Nodes with alarms come first."""
    users, rows = {job["job_id"]: job["user"] for job in data.running}, []
    for node in (node for node in data.nodes if node["devices"]):
        devices = node["devices"]
        marks = "".join(_MARKS.get(state_of(data, node, d), _CLOSED_MARK) for d in devices)
        held: defaultdict[str, float] = defaultdict(float)
        for holder in (each for d in devices for each in d["holders"] if each["job_id"] in users):
            held[users[holder["job_id"]]] += holder["fraction"]
        holders = sorted(held, key=lambda user: -held[user])
        measured = [use for d in devices if (use := d["utilization_percent"]) is not None]
        idle = dict.fromkeys(
            holder["job_id"] or gpu_words.SOMEONE_ELSE
            for device in filter(data.is_idle, devices)
            for holder in device["holders"]
        )
        rows.append(
            [
                node["name"],
                marks if len(marks) <= _MOST_MARKS else _counted(marks),
                _use(round(sum(measured) / len(measured)), False, "") if measured else None,
                listing(list(idle)) or None,
                ", ".join(f"{user} {gpu_words.total([held[user]])}" for user in holders) or None,
            ]
        )
    rows.sort(key=lambda row: not {"!", "x"} & set(str(row[1])))
    return _panel("node", ("NODE", "GPUS", "USE", "IDLE JOBS", "HOLDERS"), rows, width)


def legend() -> str:
    return "  ".join(f"{mark} {state.lower()}" for state, mark in _MARKS.items())


def queues(data: TopData, width: int | None) -> Panel:
    """Returns the table of queues that have jobs. With one queue, the headline says it all."""
    parents = {queue["parent"] for queue in data.queues}
    leaves = [queue for queue in data.queues if queue["name"] not in parents]
    rows = []
    for queue in leaves:
        if len(leaves) > 1 and (queue["running_jobs"] or queue["pending_jobs"]):
            used, deserved = _gpus_of(queue)
            borrowed = used - deserved if used > deserved else None
            figures = [amount("gpu", number) for number in (used, deserved, borrowed)]
            rows.append([queue["name"], queue["running_jobs"], queue["pending_jobs"], *figures])
    headings = ("QUEUE", "RUNNING", "WAITING", "GPUS", "DESERVED", "BORROWED")
    return _panel("queue", headings, rows, width)


def running(data: TopData, width: int | None) -> Panel:
    rows = [
        [
            *_identity(data, job),
            format_duration(job["duration_seconds"]),
            job["time_limit"] and format_duration(job["time_limit"]),
            "stopping" if job["stopping"] else None,
            listing(job["nodes"]) if len(data.nodes) > 1 or job["job_type"] == "cloud" else None,
        ]
        for job in data.running
    ]
    headings = ("RUNNING", "USER", "QUEUE", "NAME", "GPUS", "RAN", "LIMIT", "STATE", "ON")
    return _panel("running job", headings, rows, width, data.total_running)


def waiting(data: TopData, width: int | None) -> Panel:
    jobs, rows = data.waiting, []
    for above, job in zip([None, *jobs], jobs, strict=False):
        why, wait = job["waiting"] and job["waiting"]["message"], job["estimated_wait_seconds"]
        if why and above and above["waiting"] == job["waiting"]:
            why = "likewise"
        own_id, *rest = _identity(data, job)
        own_id = f"{job['group_id']} x{job['count']}" if job["count"] > 1 else own_id
        rows.append([own_id, *rest, f"in {format_duration(wait)}" if wait else None, why or "-"])
    blocked = sum(job["count"] for job in jobs if job["status"] == "blocked")
    headings = ("WAITING", "USER", "QUEUE", "NAME", "GPUS", "STARTS", "WHY")
    panel = _panel("waiting job", headings, rows, width, data.total_pending + blocked)
    return panel._replace(sizes=[job["count"] for job in jobs])


def _panel(
    noun: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    width: int | None,
    total: int = 0,
) -> Panel:
    """Lays rows out as a panel, without the columns that are empty."""
    if not rows:
        return Panel(noun, "", [], total)
    kept = [n for n in range(len(headings)) if any(row[n] is not None for row in rows)]
    heading, *lines = lay_out_table(
        [headings[n] for n in kept],
        [[row[n] for n in kept] for row in rows],
        width,
        elastic=("NODE", "USER", "QUEUE", "NAME", "MODEL", "ON", "HOLDERS", "IDLE JOBS"),
        wrapped="WHY" if "WHY" in headings else None,
        widest={"NAME": max(16, width // 4)} if width else {},
    )
    return Panel(noun, heading, lines, max(total, len(rows)))


def _identity(data: TopData, job: View) -> list[object]:
    queue = job["queue"] if len(data.queues) > 2 else None  # more than root and default
    gpus = gpu_words.wanted(job) or "0"
    if job["gpu_fraction"]:
        gpus = gpu_words.total([job["gpu_fraction"] * len(job["allocated_gpus"])])
    return [job["job_id"], job["user"], queue, job["metadata"]["run_name"], gpus]


def _use(percent: int | None, with_bar: bool, idle: str) -> str | None:
    if percent is None:
        return None
    full, empty = "█·" if can_draw() else "#."
    bar = " " + (full * round(percent / 100 * _BAR_CELLS)).ljust(_BAR_CELLS, empty)
    return f"{percent:3}%{idle or (bar if with_bar else '')}"


def _memory(gpu: View) -> str | None:
    sizes = [size for size in (gpu["memory_used"], gpu["memory"]) if size is not None]
    if len(sizes) == 2:
        return f"{sizes[0] / 2**30:.0f}/{sizes[1] / 2**30:.0f}Gi"
    return format_size(sizes[0]) if sizes else None


def _counted(marks: str) -> str:
    return " ".join(f"{count}{mark}" for mark, count in Counter(marks).items())


def _gpus_of(queue: View) -> list[float]:
    """Returns a queue's allocated and deserved GPUs: of the models in its quota, or else of all."""
    overall = [name for name in queue["allocated"] if name.endswith("/gpu")]
    shown = [n for n in worth_showing(queue, overall) if n.partition("/")[0] in _vendors(overall)]
    names = [name for name in shown if name in overall] or shown
    return [sum(queue[kind].get(name, 0) for name in names) for kind in ("allocated", "deserved")]


def _vendors(resources: list[str]) -> set[str]:
    return {name.partition("/")[0] for name in resources}
