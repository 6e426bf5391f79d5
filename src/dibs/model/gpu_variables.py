"""The names of the variables that tell a job how much of a GPU it has."""

FRACTION, MEMORY = "DIBS_GPU_FRACTION", "DIBS_GPU_MEMORY"
ALLOCATOR_FRACTION = "DIBS_GPU_ALLOCATOR_FRACTION"
# Every release of JAX reads the first name. Recent ones also read the second, and fail given both.
JAX_FRACTION, NEWER_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
JAX_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
TF_GROWTH, TF_LIMIT = "TF_FORCE_GPU_ALLOW_GROWTH", "TF_PER_DEVICE_MEMORY_LIMIT_MB"

_OF_A_PART = (
    *(FRACTION, MEMORY, ALLOCATOR_FRACTION),
    *(JAX_FRACTION, JAX_PREALLOCATE, TF_GROWTH, TF_LIMIT),
)


def without_gpu_variables(submitted: dict[str, str]) -> dict[str, str]:
    """Returns a submitter's variables, less those of the job or booking that they are in."""
    if FRACTION not in submitted:
        return submitted
    given = _OF_A_PART if ALLOCATOR_FRACTION in submitted else (FRACTION, MEMORY)
    return {name: value for name, value in submitted.items() if name not in given}
