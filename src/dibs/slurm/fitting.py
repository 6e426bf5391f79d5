"""Fits a request, which was often written for another site, to the nodes that this server has."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from dibs.model.errors import Invalid, Rejected
from dibs.model.gpu_models import is_model, model_of
from dibs.model.text import listing, plural, quote
from dibs.model.units import UNIT, format_size, parse_quantity
from dibs.slurm import features, values
from dibs.slurm.features import Node
from dibs.slurm.hostlist import expand_hosts
from dibs.slurm.request import JobRequest
from dibs.slurm.size import JobSize, size_of

_MIB = 2**20
_NAMING_NODES = ("nodelist", "nodefile", "exclude", "constraint", "exclusive", "licenses")


class Fit(NamedTuple):
    """A request as this server can honour it."""

    request: JobRequest  # with fewer CPUs for each task, if no node has enough
    size: JobSize
    fields: dict[str, Any]  # of the submission
    ignored: dict[str, str]  # options that mean nothing here, each with the reason
    remarks: list[str]


def needs_nodes(request: JobRequest) -> bool:
    """Whether fitting the request depends on what nodes there are."""
    size = size_of(request)
    is_plain = size.cpus == 1 and size.memory_mib is None and not size.gpu_model
    may_spread = size.gpus > 1 and not request.gpus_per_node
    names_any = bool(request.other_gres) or any(map(request.has, _NAMING_NODES))
    return not is_plain or may_spread or names_any


def fit(
    request: JobRequest, nodes: list[Node], portable: bool = False, within: Collection[str] = ()
) -> Fit:
    """Returns the request fitted to these nodes, of which its queue may use those `within`.

    Where no node is known, it is left as it is.
    """
    return _Fitting(request, nodes).result(portable, within)


def hosts_in(request: JobRequest, option: str) -> list[str]:
    """Returns the hosts of `--nodelist`, `--nodefile` or `--exclude`. A slash makes it a file."""
    text = request.stated.get(option, "")
    if option == "nodefile" or "/" in text:
        from dibs.configs import read_text

        lines = read_text(text).splitlines() if text else []
        text = " ".join(line.partition("#")[0] for line in lines)
    return list(dict.fromkeys(expand_hosts(text)))


def site_resources(request: JobRequest) -> dict[str, tuple[str, int]]:
    """Returns the name and count of each licence and each gres that is no GPU, by its option."""
    wanted = {
        f"--gres={name}": (name.lower(), amount.number)
        for name, amount in request.other_gres.items()
        if name not in ("mps", "shard")
    }
    for entry in filter(None, request.stated.get("licenses", "").replace("|", ",").split(",")):
        name, _, number = entry.replace("*", ":").partition(":")
        try:
            wanted[f"--licenses={name}"] = name.lower(), values.count(number or "1")
        except ValueError as error:
            raise Invalid(f"Invalid --licenses specification {quote(entry)}: {error}") from None
    return wanted


class _Fitting:
    """Each step narrows the nodes that the job could run on, and adds fields or remarks."""

    def __init__(self, request: JobRequest, nodes: list[Node]) -> None:
        self.request, self.known = request, nodes
        self.nodes = [node for node in nodes if _cpus(node) and node["place"] != "kubernetes"]
        self.fields: dict[str, Any] = {}
        self.ignored: dict[str, str] = {}
        self.remarks: list[str] = []
        self.size = size_of(request)

    def result(self, portable: bool, within: Collection[str]) -> Fit:
        self._choose_by_name()
        self._narrow(lambda node: node["name"] in within)
        if not portable:
            self._narrow(lambda node: node["shared_fs"])
        self._choose_by_feature()
        self._find_gpu_model()
        self._spread()
        self._narrow(lambda node: self._gpus(node) >= self.size.gpus)
        self._add_site_resources()
        self._fit_memory()
        if self.request.stated.get("exclusive") not in (None, "user", "mcs") and self.nodes:
            self._take_whole_nodes()
        self._fit_cpus()
        self._state_size()
        return Fit(self.request, self.size, self.fields, self.ignored, self.remarks)

    def _narrow(self, is_fit: Callable[[Node], bool]) -> bool:
        """Keeps the nodes that fit, and returns True, unless none does."""
        fitting = list(filter(is_fit, self.nodes))
        self.nodes = fitting or self.nodes
        return bool(fitting)

    def _restrict(self, is_fit: Callable[[Node], bool]) -> bool:
        """Narrows the nodes by what the server does not know of, and so names them to it."""
        before = len(self.nodes)
        has_any = self._narrow(is_fit)
        if len(self.nodes) < before:
            self.fields["node"] = [node["name"] for node in self.nodes]
        return has_any

    def _choose_by_name(self) -> None:
        names = [node["name"] for node in self.known]
        wanted = hosts_in(self.request, "nodelist") + hosts_in(self.request, "nodefile")
        if missing := [quote(name) for name in wanted if name not in names]:
            raise Invalid(
                f"Invalid node name specified: there is no {listing(missing)}; the nodes are "
                f"{listing(names, most=12)}"
            )
        if wanted:
            self.fields["node"] = wanted
            self.nodes = [node for node in self.nodes if node["name"] in wanted]
            self.size = size_of(self.request, len(wanted))
        excluded = hosts_in(self.request, "exclude")
        if present := [name for name in excluded if name in names]:
            self.fields["exclude_node"] = present
            self.nodes = [node for node in self.nodes if node["name"] not in present]
        if absent := [name for name in excluded if name not in names]:
            self.ignored[f"--exclude={listing(absent)}"] = "there is no such node"

    def _choose_by_feature(self) -> None:
        constraint = self.request.stated.get("constraint")
        if constraint and not self._restrict(lambda node: features.meets(node, constraint)):
            self.ignored["--constraint"] = "no node has such a label or GPU"

    def _find_gpu_model(self) -> None:
        """Puts the name that the cards have here in place of a site's own name for them."""
        written = self.size.gpu_model
        cards = {gpu["name"] for node in self.nodes for gpu in node["devices"]}
        if not written or not cards or any(is_model(card, written) for card in cards):
            return
        chip, gigabytes = features.loosely(written) or ("", None)
        if not (alike := sorted(card for card in cards if is_model(card, chip))):
            types = sorted({model_of(card) or "gpu" for card in cards})
            raise Rejected(
                f"no GPU here is of the type {quote(written)}; ask for {listing(types)}, or for "
                "any by leaving out the type"
            )
        self.size = self.size._replace(gpu_model=chip)
        memory = f", with at least {gigabytes}GB" if gigabytes else ""
        self.remarks.append(f"the GPU type {quote(written)} is taken for {listing(alike)}{memory}")
        if gigabytes:
            self.fields["gpu_memory"] = f"{gigabytes}GB"

    def _spread(self) -> None:
        """Takes as many nodes as its GPUs need or, if it has none, its tasks, if --nodes allows."""
        if self.request.gpus_per_node:
            return
        rooms = sorted(map(self._gpus if self.size.gpus else _cpus, self.nodes), reverse=True)
        for count in range(self.size.nodes, len(rooms) + 1):
            size = size_of(self.request, count)._replace(gpu_model=self.size.gpu_model)
            if rooms[size.nodes - 1] >= (size.gpus or size.cpus):
                self.size = size
                return

    def _add_site_resources(self) -> None:
        for option, (name, number) in site_resources(self.request).items():
            if any(name in node["resources"] for node in self.known):
                self.fields.setdefault("resources", {})[name] = number
            else:
                self.ignored[option] = "no node offers such a resource"

    def _fit_memory(self) -> None:
        wanted = self.size.memory_mib
        if not wanted or not any(map(_mebibytes, self.nodes)):
            return
        if not self._narrow(lambda node: _mebibytes(node) >= wanted):
            asked = format_size(wanted * _MIB)
            most = format_size(max(map(_mebibytes, self.nodes)) * _MIB)
            raise Rejected(
                f"Memory specification can not be satisfied: it asks for {asked} on a node, and "
                f"the most is {most}; ask for less, or for all there is with --mem=0"
            )

    def _take_whole_nodes(self) -> None:
        """Asks for all CPUs and GPUs of the smallest kind of node of which there are enough."""

        def kind_of(node: Node) -> tuple[int, int]:
            return self._gpus(node), _cpus(node)

        self._narrow(lambda node: _cpus(node) >= self.size.cpus)
        kinds = Counter(map(kind_of, self.nodes))
        if enough := [kind for kind, count in kinds.items() if count >= self.size.nodes]:
            self._restrict(lambda node: kind_of(node) == min(enough))
        self.fields["cpus"] = self._least_share(_cpus)
        self.size = self.size._replace(gpus=max(self.size.gpus, self._least_share(self._gpus)))

    def _fit_cpus(self) -> None:
        """Lowers the CPUs to what the nodes have, since a job with fewer only takes longer."""
        request, size = self.request, self.size
        if not self.nodes or self._holds(size.cpus):
            return
        fewer = range(1, min(size.cpus, max(map(_cpus, self.nodes)) + 1))
        most = bisect_left(fewer, True, key=lambda cpus: not self._holds(cpus))
        if not most:  # it has too many GPUs or nodes, and the server is to name that as the cause
            self.size = size._replace(cpus=1)
            return
        self.remarks.append(
            f"it gets {plural(most, 'CPU')} on a node, in place of {size.cpus}, since that is all "
            "there is"
        )
        self.size = size._replace(cpus=most)
        if request.cpus_per_task:
            request = request._replace(cpus_per_task=max(1, most // size.tasks_on_nodes[0]))
        if request.cpus_per_gpu:
            request = request._replace(cpus_per_gpu=max(1, most // max(1, size.gpus)))
        self.request = request

    def _state_size(self) -> None:
        size = self.size
        memory = size.memory_mib
        if memory == 0 and self.nodes:
            memory = self._least_share(_mebibytes)
        gpus: float = size.gpus
        if not gpus and (part := self.request.other_gres.get("mps")):
            gpus = min(part.number, 100) / 100
        elif not gpus and "shard" in self.request.other_gres:
            gpus = 1
            self.remarks.append("a shard has no size here, so it gets a GPU; mps:25 is a quarter")
        self.fields = {
            "gpus": f"{size.gpu_model}:{gpus}" if size.gpu_model else gpus,
            "cpus": size.cpus,
            **({"memory": f"{memory}Mi"} if memory else {}),
            **({"nodes": size.nodes} if size.nodes > 1 else {}),
            **self.fields,
        }
        if self.request.nodes and size.nodes < self.request.nodes:
            self.remarks.append(f"it gets {plural(size.nodes, 'node')}, one for each of its tasks")
        if self.request.gpus and size.gpus * size.nodes > self.request.gpus.number:
            self.remarks.append(f"each of its nodes gets {plural(size.gpus, 'GPU')}")

    def _holds(self, cpus: int) -> bool:
        """Whether the nodes hold the job with so many CPUs. Several of its nodes may share one."""
        gpus = self.size.gpus
        places = (
            min(_cpus(node) // cpus, self._gpus(node) // gpus if gpus else self.size.nodes)
            for node in self.nodes
        )
        return sum(places) >= self.size.nodes

    def _least_share(self, amount: Callable[[Node], int]) -> int:
        """Returns all that the job can have of something on whichever of the nodes it gets."""
        sharing = -(-self.size.nodes // len(self.nodes))
        return min(map(amount, self.nodes)) // sharing

    def _gpus(self, node: Node) -> int:
        model = self.size.gpu_model
        cards = [gpu for gpu in node["devices"] if not model or is_model(gpu["name"], model)]
        usable = [gpu for gpu in cards if not (gpu["fault"] or gpu["outsider"] or gpu["drained"])]
        # A card that is out of use for now does not make a job too large, only makes it wait.
        return max(len(usable), min(len(cards), self.size.gpus))


def _cpus(node: Node) -> int:
    return parse_quantity(node["resources"].get("cpu", 0)) // UNIT


def _mebibytes(node: Node) -> int:
    return parse_quantity(node["resources"].get("memory", 0)) // UNIT // _MIB
