"""The words that people call a GPU by.

The command line imports this module, so it uses only the standard library.
"""

import re
from functools import lru_cache
from itertools import pairwise


@lru_cache(maxsize=4096)
def is_model(device_name: str, model: str) -> bool:
    """Whether a model names whole tokens of a device's name: `a10` is not `A100`."""
    tokens = _tokens(device_name)
    # People write `rtx4090` for "RTX 4090".
    joined = [first + second for first, second in pairwise(tokens)]
    wanted = _tokens(model)
    return bool(wanted) and set(wanted) <= {*tokens, *joined}


@lru_cache(maxsize=256)
def model_of(device_name: str) -> str | None:
    """Returns the word that people call a card by: the first in its name with a digit."""
    tokens = _tokens(device_name)
    numbered = (token for token in tokens if any(map(str.isdigit, token)))
    return next(numbered, tokens[0] if tokens and tokens[0] != "gpu" else None)


def _tokens(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
