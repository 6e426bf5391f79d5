"""`sinfo`: partitions and their nodes. Nodes that agree in what is shown share a line."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.slurm import console
from dibs.slurm.hostlist import expand_hosts
from dibs.slurm.queries import columns
from dibs.slurm.queries.arguments import CLUSTER, ONE_CLUSTER, Arguments, Syntax
from dibs.slurm.queries.cluster import NODE_STATES, Partition, SlurmNode, fetch_cluster
from dibs.slurm.queries.columns import ColumnField, FormatColumn
from dibs.slurm.queries.notation import host_list, short_duration, timestamp

_SYNTAX = Syntax(
    "Usage: sinfo [OPTIONS]",
    f"""-a --all, -d --dead, -e --exact, -o --format=, -O --Format=, --help, --hide, -i --iterate=,
    -R --list-reasons, -l --long, --noconvert, -N --Node, -n --nodes=, -h --noheader,
    -p --partition=, -r --responding, -S --sort=, -t --states=, -s --summarize, {ONE_CLUSTER}""",
    {
        "--json, --yaml": "`dibs node list --format json` gives nodes as JSON",
        "-T --reservation": "`dibs status` shows bookings and maintenance windows",
        "-v --verbose": "leave it out",
    },
    {"SINFO_FORMAT": "format", "SINFO_PARTITION": "partition", "SINFO_SORT": "sort"},
)
# People ask for these too, and no node of dibs's is ever in them.
_OTHER_STATES = """unknown unk future futr reserved resv perfctrs npc cloud completing comp fail
planned powering_down powered_down power_down powering_up reboot"""


class _Line(NamedTuple):
    """Nodes that agree in what is shown, with the first partition that they were found in."""

    partition: Partition
    nodes: list[SlurmNode]


def _of_partition(
    letter: str, names: str, heading: str, value: Callable[[Partition], object]
) -> ColumnField:
    return ColumnField(letter, names, heading, lambda line: value(line.partition))


def _of_node(
    letter: str, names: str, heading: str, value: Callable[[SlurmNode], object]
) -> ColumnField:
    return ColumnField(letter, names, heading, lambda x: value(x.nodes[0]) if x.nodes else "n/a")


def _least(letter: str, names: str, heading: str, value: Callable[[SlurmNode], int]) -> ColumnField:
    """Returns a field that shows the least of its nodes' values, and `+` if they differ."""

    def least(line: _Line) -> int:
        return min(map(value, line.nodes), default=0)

    def shown(line: _Line) -> str:
        return f"{least(line)}{'+' if len(set(map(value, line.nodes))) > 1 else ''}"

    return ColumnField(letter, names, heading, shown, least)


def _node_counts(line: _Line) -> list[int]:
    """Returns how many nodes are allocated, idle and neither, and then the total."""
    busy = sum(node.use != "idle" and not node.is_away for node in line.nodes)
    idle = sum(node.state == "idle" for node in line.nodes)
    return [busy, idle, len(line.nodes) - busy - idle, len(line.nodes)]


def _cpu_counts(line: _Line) -> list[int]:
    counts = [sum(node.cpu_states[nth] for node in line.nodes) for nth in range(3)]
    return [*counts, sum(counts)]


def _slashed(counts: Sequence[int]) -> str:
    return "/".join(map(str, counts))


def _starred(node: SlurmNode, state: str) -> str:
    return f"{state}*" if node.is_away else state


def _state_order(line: _Line) -> int:
    return list(NODE_STATES).index(line.nodes[0].state) if line.nodes else -1


def _limit(seconds: float | None, none: str) -> str:
    return short_duration(seconds) if seconds else none


# fmt: off
_SUMMED = (
    ColumnField("A", "nodeai", "NODES(A/I)", lambda x: _slashed(_node_counts(x)[:2])),
    ColumnField("C", "cpusstate", "CPUS(A/I/O/T)", lambda x: _slashed(_cpu_counts(x))),
    ColumnField("D", "nodes", "NODES", lambda x: len(x.nodes)),
    ColumnField("F", "nodeaiot", "NODES(A/I/O/T)", lambda x: _slashed(_node_counts(x))),
    ColumnField("N", "nodelist", "NODELIST", lambda x: host_list([n.name for n in x.nodes])),
)
# These part the nodes only with --exact.
_RANGED = (
    _least("c", "cpus", "CPUS", lambda n: n.cpus),
    _least("e", "freemem", "FREE_MEM", lambda n: n.mebibytes - n.mebibytes_in_use),
    _least("m", "memory", "MEMORY", lambda n: n.mebibytes),
    _least("X", "sockets", "SOCKETS", lambda n: n.cpus),
)
_FIELDS = (
    *_SUMMED,
    *_RANGED,
    _of_partition("a", "available", "AVAIL", lambda p: "up" if p["open"] else "drain"),
    _of_node("b", "features_act", "ACTIVE_FEATURES", lambda n: n.features),
    _least("d", "disk", "TMP_DISK", lambda _: 0),
    _of_node("f", "features", "AVAIL_FEATURES", lambda n: n.features),
    _of_partition("g", "groups", "GROUPS", lambda p: ",".join(p["teams"]) or "all"),
    _of_partition("h", "oversubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
    _of_partition("l", "time", "TIMELIMIT", lambda p: _limit(p["max_time_limit"], "infinite")),
    _of_node("n", "nodehost", "HOSTNAMES", lambda n: n.name),
    _of_node("o", "nodeaddr", "NODE_ADDR", lambda n: n.name),
    _of_partition("p", "prioritytier", "PRIO_TIER", lambda p: p["priority"] + 1),
    _of_partition("r", "root", "ROOT", lambda _: "no"),
    _of_partition("s", "size", "JOB_SIZE", lambda _: "1-infinite"),
    _of_node("t", "statecompact", "STATE", lambda n: _starred(n, NODE_STATES[n.state]))
        ._replace(order=_state_order),
    _of_node("u", "user", "USER", lambda n: n.closed_by),
    _least("w", "weight", "WEIGHT", lambda _: 1),
    _of_node("z", "socketcorethread", "S:C:T", lambda n: f"{n.cpus}:1:1"),
    _of_partition("B", "maxcpuspernode", "MAX_CPUS_PER_NODE", lambda _: "UNLIMITED"),
    _of_node("E", "reason", "REASON", lambda n: n.reason or "none"),
    _of_node("G", "gres", "GRES", lambda n: n.gres),
    _of_node("H", "timestamp", "TIMESTAMP", lambda n: timestamp(n.closed_since)),
    _of_partition("L", "defaulttime", "DEFAULTTIME",
                  lambda p: _limit(p["default_time_limit"], "n/a")),
    _of_partition("O", "cpusload", "CPU_LOAD", lambda _: "N/A"),
    _of_partition("P", "partition", "PARTITION",
                  lambda p: p["name"] + ("*" if p["default"] else "")),
    _of_partition("R", "partitionname", "PARTITION", lambda p: p["name"]),
    _of_node("T", "statelong", "STATE", lambda n: _starred(n, n.state))
        ._replace(order=_state_order),
    _of_node("U", "userlong", "USER", lambda n: n.closed_by),
    _of_partition("V", "cluster", "CLUSTER", lambda _: CLUSTER),
    _least("Y", "cores", "CORES", lambda _: 1),
    _least("Z", "threads", "THREADS", lambda _: 1),
    _of_node("", "allocmem", "ALLOCMEM", lambda n: n.mebibytes_in_use),
    _of_node("", "gresused", "GRES_USED", lambda n: n.gres_in_use),
    _of_node("", "statecomplete", "STATECOMPLETE", lambda n: "+".join(n.flags).lower()),
)
# fmt: on


def main(words: list[str]) -> int:
    arguments = Arguments(_SYNTAX, words)
    if arguments.words:
        raise Invalid(f"Unrecognized option: {arguments.words[0]}")
    is_wanted, connection = _node_filter(arguments), console.connect()

    def look() -> tuple[list[FormatColumn], list[_Line]]:
        partitions, nodes = fetch_cluster(connection)
        if named := arguments.items("partition"):
            partitions = [each for each in partitions if each["name"] in named]
        table = _columns(arguments, partitions, nodes)
        return table, _lines(arguments, table, partitions, list(filter(is_wanted, nodes)))

    columns.print_tables(arguments, look)
    return 0


def _columns(
    arguments: Arguments, partitions: Sequence[Partition], nodes: Sequence[SlurmNode]
) -> list[FormatColumn]:
    if "format" not in dict(arguments.given) and (long := arguments.last("Format")):
        return columns.long_format(long, _FIELDS, "node")
    width = max([9, *(len(each["name"]) + each["default"] for each in partitions)])
    partition = f"%.{width}P" if arguments.has("Node") else f"%{width}P"
    node = f"%{max([8, *(len(each.name) for each in nodes)]) + 1}N"
    if arguments.has("summarize"):
        usual = f"{partition} %.5a %.10l %.16F %N"
    elif arguments.has("Node") and arguments.has("long"):
        usual = f"{node} %.6D {partition} %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
    elif arguments.has("Node"):
        usual = f"{node} %.6D {partition} %6t"
    elif arguments.has("list-reasons"):
        usual = "%20E %12U %19H %6t %N" if arguments.has("long") else "%20E %9u %19H %N"
    elif arguments.has("long"):
        usual = f"{partition} %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    else:
        usual = f"{partition} %.5a %.10l %.6D %.6t %N"
    return columns.short_format(arguments.last("format") or usual, _FIELDS, "node")


def _node_filter(arguments: Arguments) -> Callable[[SlurmNode], bool]:
    hosts = {host for text in arguments.every("nodes") for host in expand_hosts(text)}
    states = [set(each.lower().split("&")) for each in arguments.items("states")]
    known = {*NODE_STATES, *NODE_STATES.values(), *_OTHER_STATES.split(), "no_respond", "all"}
    if unknown := set().union(*states) - known:
        raise Invalid(f"Bad state string: {quote(min(unknown))}; use {', '.join(NODE_STATES)}")

    def is_wanted(node: SlurmNode) -> bool:
        has = {"all", node.state, NODE_STATES[node.state], *map(str.lower, node.flags)}
        if node.is_away:
            has.add("no_respond")
        elif node.use != "idle":
            has |= {"alloc", "allocated", NODE_STATES[node.use]}
        return (
            (not hosts or node.name in hosts)
            and (not states or any(each <= has for each in states))
            and (node.is_closed or bool(states) or not arguments.has("list-reasons"))
            and not arguments.has("responding" if node.is_away else "dead")
        )

    return is_wanted


def _lines(
    arguments: Arguments,
    table: Sequence[FormatColumn],
    partitions: Sequence[Partition],
    nodes: Sequence[SlurmNode],
) -> list[_Line]:
    shown = [each.field for each in table if each.field]
    merged = _SUMMED if arguments.has("exact") else (*_SUMMED, *_RANGED)
    parting = [field.value for field in shown if field not in merged]
    by_node, by_partition = arguments.has("Node"), any(each.letter in ("P", "R") for each in shown)
    lines: dict[object, _Line] = {}
    seen = set()
    for partition in partitions:
        own = [node for node in nodes if node.name in partition["nodes"]]
        if by_partition and not (own or by_node):
            lines[partition["name"]] = _Line(partition, [])
        for node in own:
            alone = _Line(partition, [node])
            key = (partition["name"], node.name) if by_node else tuple([f(alone) for f in parting])
            if (key, node) not in seen:
                seen.add((key, node))
                lines.setdefault(key, _Line(partition, [])).nodes.append(node)
    ordered = list(lines.values())
    if order := arguments.last("sort"):
        columns.sort_rows(ordered, order, _FIELDS)
    elif by_node:
        places = {node: place for place, node in enumerate(nodes)}
        ordered.sort(key=lambda line: places[line.nodes[0]])
    else:
        columns.sort_rows(ordered, "R,t", _FIELDS)
    return ordered
