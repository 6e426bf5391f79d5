"""A scenario's maintenance windows, read and written. Their times count from the decision."""

import math
from collections.abc import Mapping
from typing import Any

from dibs.manifests.documents import Field
from dibs.model.node import Node
from dibs.model.text import did_you_mean, quote
from dibs.model.units import format_duration, parse_duration
from dibs.scheduler.messages import Blackout, SetBlackouts


def read_seconds(field: Field) -> float:
    text = field.text()
    with field.blamed():
        return parse_duration(text)


def read_windows(field: Field, nodes: Mapping[str, Node]) -> list[SetBlackouts]:
    """Returns the change that sets the scenario's windows, if it has any."""
    windows = tuple(_read_window(item, nodes) for item in field.items())
    return [SetBlackouts(windows, 0.0)] if windows else []


def _read_window(item: Field, nodes: Mapping[str, Node]) -> Blackout:
    item.key = "a window"
    fields = item.mapping(("node", "gpus", "in", "for"))
    name = fields["node"].text() if "node" in fields else None
    if name is not None and name not in nodes:
        raise fields["node"].error(f"there is no node {quote(name)}{did_you_mean(name, nodes)}")
    devices, cards = nodes[name].devices if name else (), []
    for each in fields["gpus"].items() if "gpus" in fields else ():
        if (index := each.whole(0, 2**31)) >= len(devices):
            raise each.error(f"{name} has no GPU {index}" if name else "gpus needs a node")
        cards.append(devices[index])
    starts = read_seconds(fields["in"]) if "in" in fields else 0.0
    seconds = read_seconds(fields["for"]) if "for" in fields else math.inf
    if not seconds:
        raise fields["for"].error("a window must last longer than 0s")
    place = name or "every node"
    if cards:
        place = f"GPU {','.join(str(card.index) for card in cards)} of {place}"
    length = f" for {format_duration(seconds)}" if seconds < math.inf else ""
    return Blackout(
        what=f"maintenance of {place} in {format_duration(starts)}{length}",
        node=name,
        gpus=tuple(card.uuid for card in cards),
        starts=starts,
        ends=starts + seconds,
    )


def write_windows(
    change: SetBlackouts, nodes: Mapping[str, Node], index_of: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Returns blackouts as windows. `index_of` numbers the scenario's cards, by UUID."""
    windows = []
    for each in change.blackouts:
        starts = max(each.starts, change.now)
        window: dict[str, Any] = {"in": f"{starts - change.now:.3f}s"}
        if each.ends < math.inf:
            window["for"] = f"{max(each.ends - starts, 0.001):.3f}s"
        if each.gpus:
            window["gpus"] = [index_of[uuid] for uuid in each.gpus if uuid in index_of]
        if each.node is None and not each.but:
            windows.append(window)
        elif window.get("gpus") != []:
            windows += [{"node": name} | window for name in nodes if each.is_on(name)]
    return windows
