"""Holds `accelerate launch` and SimpleTuner to a dibs job's GPUs, and its ranks to its CPUs.

Variables cannot do that: accelerate takes its GPUs from a config file, SimpleTuner loads a
project's `config.env` over its environment, and only a launcher knows how many ranks it starts. So
a keeper puts a copy of this file on the PYTHONPATH of a job that may use them. It runs in the job's
own Python, as old as 3.8, and then hands over to the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib
import os
import sys

_FOLDER = os.path.dirname(__file__)
# These distributed types shard a model, and accelerate drops them when given --multi_gpu.
_SHARDED = ("DEEPSPEED", "FSDP", "MEGATRON_LM")

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMEXPR_MAX_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"),
)
# Holds the number that dibs gave those variables, which tells them from the submitter's own.
THREADS_MARK = "DIBS_THREADS"
DIVIDED_MARK = "DIBS_THREADS_RANKS"  # set once a rank has taken its share

TYPE_CHECKING = False  # importing `typing` would slow every Python of the job
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from typing import Any


def _share_threads() -> None:
    """Gives a rank its share of the job's threads, unless a script has chosen their number."""
    env = os.environ
    if not (threads := env.get(THREADS_MARK, "")).isdecimal():
        return
    names = [name for name in THREAD_VARIABLES if env.get(name) == threads]
    ranks = env.get("LOCAL_WORLD_SIZE") or env.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    if "OMP_NUM_THREADS" not in names:
        for name in [*names, THREADS_MARK]:
            del env[name]
    elif ranks.isdecimal() and int(ranks) > 1 and DIVIDED_MARK not in env:
        share = str(max(1, int(threads) // int(ranks)))
        env.update(dict.fromkeys([*names, THREADS_MARK], share))
        env[DIVIDED_MARK] = ranks


def _patch_launchers() -> None:
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")[1:]
    program = next((word for word in words if not word.startswith("-")), "")
    name = os.path.basename(program)
    if name in ("accelerate", "accelerate-launch") or name.startswith("accelerate.commands."):
        _amend_accelerate_launch()
    elif name.partition(".")[0] == "simpletuner" or program.endswith("/simpletuner/train.py"):
        _pin_variables(set(_orders()["pinned"]))


def _orders() -> Any:
    import json

    with open(os.path.join(_FOLDER, "orders.json")) as file:
        return json.load(file)


def _pin_variables(names: set[str]) -> None:
    """Makes assignments to those variables do nothing, and keeps this file on the PYTHONPATH."""

    class Pinned(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            if name == "PYTHONPATH" and not value.startswith(_FOLDER):
                value = f"{_FOLDER}:{value}"
            if name not in names:
                super().__setitem__(name, value)

    os.environ.__class__ = Pinned


def _amend_accelerate_launch() -> None:
    from argparse import ArgumentParser

    parse = ArgumentParser.parse_args

    def parse_and_amend(parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        flags = parse(parser, *args, **kwargs)
        if hasattr(flags, "gpu_ids") and hasattr(flags, "training_script"):
            _apply_grant(flags)
        return flags

    ArgumentParser.parse_args = parse_and_amend  # type: ignore[assignment, method-assign]


def _apply_grant(flags: Namespace) -> None:
    """Fills in the flags that were left out, since a flag beats accelerate's config file."""
    env, orders = os.environ, _orders()
    gpus = [gpu for gpu in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if flags.gpu_ids not in (None, "all"):
        named = flags.gpu_ids.split(",")
        gpus = named if set(named) <= set(gpus) else gpus[: len(named)]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    flags.gpu_ids = "all"
    nodes = int(env.get("PET_NNODES", "1")) if orders["gang"] else 1
    if flags.cpu or not (gpus or orders["gang"]):
        return
    if flags.num_machines is None:
        flags.num_machines = nodes
    elif flags.num_machines != nodes:
        return  # the command joins its machines by itself
    wanted = {
        "num_processes": nodes * (len(gpus) or 1),
        "machine_rank": int(env["PET_NODE_RANK"]) if nodes > 1 else 0,
        "main_process_ip": env["PET_MASTER_ADDR"] if nodes > 1 else None,
        "main_process_port": int(env["PET_MASTER_PORT"]) if "PET_MASTER_PORT" in env else None,
    }
    for name, value in wanted.items():
        if getattr(flags, name) is None:
            setattr(flags, name, value)
    if nodes > 1:
        flags.same_network, flags.rdzv_backend = True, "static"
        flags.deepspeed_multinode_launcher = "standard"  # other launchers need ssh
        flags.nondefault = {*getattr(flags, "nondefault", ()), "deepspeed_multinode_launcher"}
    if flags.use_deepspeed or flags.use_fsdp or flags.use_megatron_lm or flags.tpu:
        return
    if _configured_distributed_type(flags.config_file) in _SHARDED:
        flags.multi_gpu = flags.multi_gpu and not orders["adds_multi_gpu"]
    elif flags.num_processes > 1:
        flags.multi_gpu = True
        if orders["on_cpu"]:  # otherwise the ranks find no card, and each trains alone
            env["ACCELERATE_USE_CPU"] = "true"


def _configured_distributed_type(path: str | None) -> str | None:
    configs = importlib.import_module("accelerate.commands.config.config_args")
    if path is None and not os.path.isfile(configs.default_config_file):
        return None
    return str(configs.load_config_from_file(path).distributed_type.value)


def _import_hidden_sitecustomize() -> None:
    """Imports the `sitecustomize` that this file hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _share_threads()
    _patch_launchers()
    _import_hidden_sitecustomize()
