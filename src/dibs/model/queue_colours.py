"""Which of the dashboard's colours each queue has."""

from collections import Counter
from collections.abc import Mapping

from dibs.model.queue import Tree

COLOURS = 8


def with_colours(tree: Tree, before: Mapping[str, int]) -> dict[str, int]:
    """Returns a colour for each leaf: the one that it had, or else the least used."""
    leaves = sorted(tree.keys() - {queue.parent for queue in tree.values()})
    colours = {name: before[name] for name in leaves if name in before}
    uses = Counter(colours.values())
    for name in leaves:
        if name not in colours:
            colours[name] = min(range(COLOURS), key=uses.__getitem__)
            uses[colours[name]] += 1
    return colours
