"""The variables that keep numerical libraries to a job's `--cpus`, rather than to every core."""

from dibs.model.resources import CPU, Request
from dibs.model.units import UNIT
from dibs.node.keeper.sitecustomize import DIVIDED_MARK, THREAD_VARIABLES, THREADS_MARK


def thread_variables(request: Request, env: dict[str, str], in_pod: bool) -> dict[str, str]:
    """Returns the variables to add to a job's own. Their mark says which number dibs chose."""
    cpus = dict(request.resources).get(CPU)
    # Most of the others fall back on OMP_NUM_THREADS, so setting them would overrule it.
    if not cpus or "OMP_NUM_THREADS" in env:
        return {}
    # Under a keeper, each rank takes its share as it starts. Nothing of dibs runs in a Pod.
    ranks = max(1, request.gpus) if in_pod else 1
    names = [name for name in THREAD_VARIABLES if name not in env]
    if "NUMEXPR_NUM_THREADS" in env and "NUMEXPR_MAX_THREADS" in names:
        names.remove("NUMEXPR_MAX_THREADS")
    return dict.fromkeys([*names, THREADS_MARK], str(max(1, cpus // UNIT // ranks)))


def without_thread_variables(env: dict[str, str]) -> dict[str, str]:
    """Returns a job's environment without what `thread_variables` added to it."""
    added = (*THREAD_VARIABLES, THREADS_MARK)
    kept = {k: v for k, v in env.items() if not (k in added and v == env.get(THREADS_MARK))}
    kept.pop(DIVIDED_MARK, None)
    return kept
