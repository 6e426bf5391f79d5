"""dibs's nodes and queues, as Slurm would describe nodes and partitions."""

import re
from collections import Counter
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from dibs.client.connection import Connection
from dibs.model.gpu_models import model_of
from dibs.model.units import UNIT, parse_quantity
from dibs.slurm.hostlist import sorted_hosts
from dibs.slurm.queries.notation import index_list

Partition = dict[str, Any]

# Each state of a node, with its short form.
NODE_STATES = {
    "down": "down",
    "draining": "drng",
    "drained": "drain",
    "maint": "maint",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}


class SlurmNode:
    def __init__(self, view: dict[str, Any]) -> None:
        self.view = view
        self.name: str = view["name"]
        self.cpus = self._amount("resources", "cpu") // UNIT
        self.cpus_in_use = min(self.cpus, -(-self._amount("allocated", "cpu") // UNIT))
        self.mebibytes = self._amount("resources", "memory") // UNIT // 2**20
        self.mebibytes_in_use = self._amount("allocated", "memory") // UNIT // 2**20
        self.gpus: list[dict[str, Any]] = view["devices"]
        self.is_away = view["status"] in ("offline", "connecting")
        in_force = (each for each in view["drains"] if each["in_force"] and each["gpu"] is None)
        self.drain: dict[str, Any] = next(in_force, {})

    def _amount(self, kind: str, name: str) -> int:
        return parse_quantity(self.view[kind].get(name, 0))

    @cached_property
    def use(self) -> str:
        """Its state as far as its jobs decide that."""
        if not self.view["running_jobs"]:
            return "idle"
        return "allocated" if self.cpus_in_use == self.cpus else "mixed"

    @property
    def is_closed(self) -> bool:
        return self.is_away or bool(self.view["closed"]) or self.view["status"] == "draining"

    @cached_property
    def state(self) -> str:
        if self.is_away:
            return "down"
        if self.drain.get("starts_at"):
            return "maint"
        if self.is_closed:
            return "drained" if self.use == "idle" else "draining"
        return self.use

    @property
    def flags(self) -> list[str]:
        """Its state in parts, as in MIXED+DRAIN."""
        if self.is_away:
            return ["DOWN", "NOT_RESPONDING"]
        closure = "MAINTENANCE" if self.state == "maint" else "DRAIN"
        return [self.use.upper(), closure] if self.is_closed else [self.use.upper()]

    @property
    def reason(self) -> str | None:
        """Why it takes no jobs, less who said so."""
        stated = self.drain.get("reason") or re.sub(
            r"^by \S+: ", "", self.view["drain_reason"] or ""
        )
        return stated or self.view["closed"] or ("Not responding" if self.is_away else None)

    @property
    def closed_by(self) -> str:
        found = re.match(r"by ([^\s:]+)", self.view["drain_reason"] or "")
        return str(self.drain.get("by") or (found[1] if found else "Unknown"))

    @property
    def closed_since(self) -> float | None:
        when = self.view["last_heartbeat"] if self.is_away else self.drain.get("starts_at")
        return datetime.fromisoformat(when).timestamp() if when else None

    @property
    def cpu_states(self) -> tuple[int, int, int]:
        """Its allocated, idle and other CPUs."""
        rest = self.cpus - self.cpus_in_use
        return (self.cpus_in_use, 0, rest) if self.is_closed else (self.cpus_in_use, rest, 0)

    @cached_property
    def features(self) -> str:
        """The models of its GPUs and the values of its labels, which `--constraint` takes."""
        words = [*(model_of(gpu["name"]) for gpu in self.gpus), *self.view["labels"].values()]
        return ",".join(dict.fromkeys(filter(None, words))) or "(null)"

    @cached_property
    def gres(self) -> str:
        counts = Counter(map(_gres_name, self.gpus))
        return ",".join(f"{name}:{count}" for name, count in counts.items()) or "(null)"

    @property
    def gres_in_use(self) -> str:
        entries = []
        for name, gpus in groupby(sorted(self.gpus, key=_gres_name), _gres_name):
            held = [gpu["index"] for gpu in gpus if gpu["allocated"]]
            entries.append(f"{name}:{len(held)}(IDX:{index_list(held) or 'N/A'})")
        return ",".join(entries) or "gpu:0"


def _gres_name(gpu: dict[str, Any]) -> str:
    return f"gpu:{model}" if (model := model_of(gpu["name"])) else "gpu"


def fetch_cluster(connection: Connection) -> tuple[list[Partition], list[SlurmNode]]:
    """Returns the partitions, and the nodes in the order of their names."""
    views = {view["name"]: view for view in connection.get("/api/v1/nodes")["nodes"]}
    partitions = connection.get("/api/v1/queue-choices")["queues"]
    for partition in partitions:
        partition["nodes"] = views.keys() & partition["nodes"]
    return partitions, [SlurmNode(views[name]) for name in sorted_hosts(views)]
