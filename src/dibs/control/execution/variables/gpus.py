"""Tells a job how much of a GPU it has, and keeps its framework to that."""

import math
from collections.abc import Mapping

from dibs.model.backend_messages import Launch
from dibs.model.gpu_variables import (
    ALLOCATOR_FRACTION,
    FRACTION,
    JAX_FRACTION,
    JAX_PREALLOCATE,
    MEMORY,
    NEWER_JAX_FRACTION,
    TF_GROWTH,
    TF_LIMIT,
)
from dibs.model.units import UNIT, as_number

# A process's CUDA context, kernels and library handles count against its part, and no framework's
# allocator counts them.
_CONTEXT_BYTES = 2**30


def describe_gpus(launch: Launch, stated: Mapping[str, str]) -> None:
    """Adds the variables to a launch. A framework's variable that is `stated` keeps its value."""
    env, part = launch.env, launch.gpu_part
    if not launch.devices:
        return
    memory = part.memory if part else min(device.memory or 0 for device in launch.devices)
    env[FRACTION] = str(as_number(part.amount if part else UNIT))
    if memory:
        env[MEMORY] = str(memory)
    if part is None:
        return
    limits, fraction = {TF_GROWTH: "true"}, part.amount / UNIT
    if memory and (card := launch.devices[0].memory):
        room = max(memory - _CONTEXT_BYTES, memory // 2)
        fraction = max(1, room * 10**5 // card) / 10**5
        # JAX obeys this one too, so it must not be less than what JAX may take in one piece.
        limits[TF_LIMIT] = _at_most(env.get(TF_LIMIT), str(math.ceil(room / 2**20)))
    limits[ALLOCATOR_FRACTION] = f"{fraction:.5f}".rstrip("0").rstrip(".")
    if NEWER_JAX_FRACTION in stated:
        if JAX_FRACTION not in stated:
            env.pop(JAX_FRACTION, None)
    else:
        inherited = env.pop(NEWER_JAX_FRACTION, None) or env.get(JAX_FRACTION)
        limits[JAX_FRACTION] = _at_most(inherited, limits[ALLOCATOR_FRACTION])
    # Otherwise each of a job's processes that imports JAX could take the whole part.
    env.setdefault(JAX_PREALLOCATE, "false")
    env |= {name: value for name, value in limits.items() if name not in stated}


def _at_most(inherited: str | None, limit: str) -> str:
    """Returns the inherited limit if it is the tighter one. To TensorFlow, 0 means no limit."""
    try:
        return inherited if inherited and 0 < float(inherited) < float(limit) else limit
    except ValueError:
        return limit
