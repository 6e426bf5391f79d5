"""The CUDA programs that the checks run. All but `fill` need only the driver."""

import ctypes
import json
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import UUID

CUDA_ERROR_NO_DEVICE = 100
SCRATCH_BYTES = 256 * 2**20


def cuda(function, *arguments):
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        sys.exit(f"{function} returned CUDA error {code}")


def see():
    """Prints the UUIDs of the devices that CUDA shows."""
    total, uuids = ctypes.c_int(0), []
    if ctypes.CDLL("libcuda.so.1").cuInit(0) != CUDA_ERROR_NO_DEVICE:
        cuda("cuInit", 0)
        cuda("cuDeviceGetCount", ctypes.byref(total))
    for ordinal in range(total.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda("cuDeviceGet", ctypes.byref(device), ordinal)
        cuda("cuDeviceGetUuid_v2", raw, device)
        uuids.append(str(UUID(bytes=raw.raw)))
    print(json.dumps(uuids))


def _open_context():
    device, context = ctypes.c_int(), ctypes.c_void_p()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", ctypes.byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda("cuCtxSetCurrent", context)


def _allocate(size):
    memory = ctypes.c_uint64()
    cuda("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(size))
    return memory


def _fill(memory, size):
    cuda("cuMemsetD32_v2", memory, 0x01020304, ctypes.c_size_t(size // 4))
    cuda("cuCtxSynchronize")


def work(size, ready):
    """Holds `size` bytes of the first device and keeps it busy, for as long as `ready` exists."""
    _open_context()
    memory = _allocate(int(size))
    Path(ready).touch()
    while os.path.exists(ready):
        _fill(memory, int(size))


def hold(orders, mood, card=None):
    """Holds as many bytes as the file `orders` says, until it is gone. It never gives any back.

    Its `mood` is `busy` or `idle`. Given a `card`, it uses that one whatever it was granted.
    """
    if card:
        os.environ["CUDA_VISIBLE_DEVICES"] = card
    _open_context()
    scratch, held = _allocate(SCRATCH_BYTES), SCRATCH_BYTES
    with suppress(FileNotFoundError):
        while True:
            if (wanted := int(Path(orders).read_text() or 0)) > held:
                _allocate(wanted - held)
                held = wanted
            if mood == "busy":
                _fill(scratch, SCRATCH_BYTES)
            else:
                time.sleep(0.2)


def fill_with(framework, ready):
    """Takes all that the framework will give, and holds it for as long as `ready` exists."""
    if framework == "torch":
        import torch

        # The line that the guide gives.
        torch.cuda.set_per_process_memory_fraction(
            float(os.environ.get("DIBS_GPU_ALLOCATOR_FRACTION", 1))
        )
        (torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")).sum().item()
        piece = partial(torch.ones, SCRATCH_BYTES // 4, device="cuda")
    else:
        import jax

        if jax.default_backend() != "gpu":
            sys.exit("this JAX cannot use a GPU")
        (jax.numpy.ones((64, 64)) @ jax.numpy.ones((64, 64))).block_until_ready()

        def piece():
            return jax.numpy.ones(SCRATCH_BYTES // 4).block_until_ready()

    pieces = []
    with suppress(RuntimeError, ValueError):  # out of memory, as each of them says it
        while True:
            pieces.append(piece())
    Path(ready).write_text(str(len(pieces) * SCRATCH_BYTES))
    while os.path.exists(ready):
        time.sleep(0.2)


if __name__ == "__main__":
    {"see": see, "work": work, "hold": hold, "fill": fill_with}[sys.argv[1]](*sys.argv[2:])
