"""The variables that tell a job how much of a GPU it has, and keep its framework to that."""

import math
from collections.abc import Mapping

from dibs.model.backend_messages import Launch
from dibs.model.units import UNIT, as_number

_FRACTION, _MEMORY = "DIBS_GPU_FRACTION", "DIBS_GPU_MEMORY"
_ALLOCATOR_FRACTION = "DIBS_GPU_ALLOCATOR_FRACTION"
# Every release of JAX reads the first name. Recent ones also read the second, and fail given both.
_JAX_FRACTION, _NEWER_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_JAX_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_TF_GROWTH, _TF_LIMIT = "TF_FORCE_GPU_ALLOW_GROWTH", "TF_PER_DEVICE_MEMORY_LIMIT_MB"

_OF_A_PART = (
    *(_FRACTION, _MEMORY, _ALLOCATOR_FRACTION),
    *(_JAX_FRACTION, _JAX_PREALLOCATE, _TF_GROWTH, _TF_LIMIT),
)

# A process's CUDA context, kernels and library handles count against its part, and no framework's
# allocator counts them.
_CONTEXT_BYTES = 2**30


def describe_gpus(launch: Launch, stated: Mapping[str, str]) -> None:
    """Adds the variables to a launch. A framework's variable that is `stated` keeps its value."""
    env, part = launch.env, launch.gpu_part
    if not launch.devices:
        return
    memory = part.memory if part else min(device.memory or 0 for device in launch.devices)
    env[_FRACTION] = str(as_number(part.amount if part else UNIT))
    if memory:
        env[_MEMORY] = str(memory)
    if part is None:
        return
    limits, fraction = {_TF_GROWTH: "true"}, part.amount / UNIT
    if memory and (card := launch.devices[0].memory):
        room = max(memory - _CONTEXT_BYTES, memory // 2)
        fraction = max(1, room * 10**5 // card) / 10**5
        # JAX obeys this one too, so it must not be less than what JAX may take in one piece.
        limits[_TF_LIMIT] = _at_most(env.get(_TF_LIMIT), str(math.ceil(room / 2**20)))
    limits[_ALLOCATOR_FRACTION] = f"{fraction:.5f}".rstrip("0").rstrip(".")
    if _NEWER_JAX_FRACTION in stated:
        if _JAX_FRACTION not in stated:
            env.pop(_JAX_FRACTION, None)
    else:
        inherited = env.pop(_NEWER_JAX_FRACTION, None) or env.get(_JAX_FRACTION)
        limits[_JAX_FRACTION] = _at_most(inherited, limits[_ALLOCATOR_FRACTION])
    # Otherwise each of a job's processes that imports JAX could take the whole part.
    env.setdefault(_JAX_PREALLOCATE, "false")
    env |= {name: value for name, value in limits.items() if name not in stated}


def without_gpu_variables(submitted: dict[str, str]) -> dict[str, str]:
    """Returns a submitter's variables, less those of the job or booking that they are in."""
    if _FRACTION not in submitted:
        return submitted
    given = _OF_A_PART if _ALLOCATOR_FRACTION in submitted else (_FRACTION, _MEMORY)
    return {name: value for name, value in submitted.items() if name not in given}


def _at_most(inherited: str | None, limit: str) -> str:
    """Returns the inherited limit if it is the tighter one. To TensorFlow, 0 means no limit."""
    try:
        return inherited if inherited and 0 < float(inherited) < float(limit) else limit
    except ValueError:
        return limit
