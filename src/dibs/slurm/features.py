"""Decides whether a node meets a `--constraint`.

A node's features are its labels' keys and values, `gpu` if it has one, and its GPUs' models.
"""

import re
from collections.abc import Callable
from typing import Any

from dibs.model.gpu_models import is_model

Node = dict[str, Any]

_BRANDS = "nvidia|tesla|geforce|quadro|rtx|gtx|amd|radeon|instinct"


def meets(node: Node, constraint: str) -> bool:
    return _evaluate(constraint, lambda feature: _has(node, feature.strip().lower()))


def loosely(model: str) -> tuple[str, int | None] | None:
    """Returns the chip and the gigabytes in a site's name for a GPU, such as `nvidia_a100-80gb`."""
    bare = re.sub(_BRANDS, " ", model.lower())
    if not (chip := re.search(r"(?<![a-z0-9.])[a-z]{0,2}[0-9]+(?![0-9]|g\.)", bare)):
        return None
    # In a100_3g.20gb, the memory comes last.
    memory = re.search(r"[-_. ]([0-9]{2,3})(?:gb?)?$|[-_. ]([0-9])gb?$", bare[chip.end() :])
    return chip[0], int(memory[1] or memory[2]) if memory else None


def _has(node: Node, feature: str) -> bool:
    labels = node["labels"]
    if feature in (word.lower() for word in (*labels, *labels.values())):
        return True
    chip, gigabytes = loosely(feature) or (feature, None)
    return any(
        feature == "gpu"
        or is_model(gpu["name"], feature)
        or (is_model(gpu["name"], chip) and (gpu["memory"] or 0) >= (gigabytes or 0) * 10**9)
        for gpu in node["devices"]
    )


def _evaluate(constraint: str, has: Callable[[str], bool]) -> bool:
    """Evaluates `a&(b|c)` from left to right, as Slurm does. A count, as in `a*2`, is left out."""
    levels = [(True, "&")]  # for each open bracket: the value so far, and the operator after it
    for token in re.findall(r"[][()&|,]|[^][()&|,]+", re.sub(r"\*[0-9]+", "", constraint)):
        if token in "&|,":
            levels[-1] = levels[-1][0], token
        elif token in "[(":
            levels.append((True, "&"))
        else:
            value = levels.pop()[0] if token in ")]" and levels[1:] else has(token)
            so_far, operator = levels[-1]
            levels[-1] = (so_far or value) if operator == "|" else (so_far and value), "&"
    return levels[-1][0]
