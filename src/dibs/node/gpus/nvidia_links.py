"""How NVIDIA cards are connected to each other, and to the machine's memory."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import pynvml

# A set of NUMA nodes is a mask of this many 64-bit words.
_NODE_SET_WORDS = 16


class CardLinks(NamedTuple):
    """The fields of a `Device` that say how it is connected."""

    linked: tuple[str, ...] = ()
    pcie_switch: str | None = None
    numa_node: int | None = None


def read_links(cards: Mapping[str, Any]) -> dict[str, CardLinks]:
    """Reads the links of whole cards, given their handles by UUID. What NVML lacks is left out."""
    linked: dict[str, list[str]] = {uuid: [] for uuid in cards}
    switches: dict[str, str] = {}  # each is named after the first card behind it
    for one, other in combinations(cards, 2):
        if _have_nvlink(cards[one], cards[other]):
            linked[one].append(other)
            linked[other].append(one)
        if _share_a_switch(cards[one], cards[other]):
            switches[other] = switches.setdefault(one, one)
    return {
        uuid: CardLinks(tuple(linked[uuid]), switches.get(uuid), _numa_node(handle))
        for uuid, handle in cards.items()
    }


def _have_nvlink(one: Any, other: Any) -> bool:
    """Whether NVLink joins two cards, directly or through an NVSwitch."""
    try:
        status = pynvml.nvmlDeviceGetP2PStatus(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError:
        return False
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _share_a_switch(one: Any, other: Any) -> bool:
    """Whether the PCIe path between two cards crosses no host bridge."""
    try:
        level = pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other)
    except pynvml.NVMLError:
        return False
    return bool(level < pynvml.NVML_TOPOLOGY_HOSTBRIDGE)


def _numa_node(card: Any) -> int | None:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    try:
        words = pynvml.nvmlDeviceGetMemoryAffinity(card, _NODE_SET_WORDS, scope)
    except pynvml.NVMLError:
        return None
    mask: int = sum(word << 64 * nth for nth, word in enumerate(words))
    return mask.bit_length() - 1 if mask.bit_count() == 1 else None
