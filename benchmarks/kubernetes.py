"""How fast a real control plane binds dibs's Pods, against Pods that are created directly."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness import Figure, report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.lab import Lab
from tests.support.programs.control_plane import NAMESPACE, PODS, ControlPlane

NODES, PODS_IN_ALL, ROUNDS = 200, 2000, 3
IMAGE = "registry.test/train:1"
# Its default of 50 requests a second would be all that either side measured.
UNTHROTTLED = "--kube-api-qps=5000 --kube-api-burst=5000"


@contextmanager
def empty_cluster() -> Iterator[ControlPlane]:
    with tempfile.TemporaryDirectory() as folder:
        plane = ControlPlane(
            Path(folder),
            K8S_SCHEDULER_ARGS=os.environ.get("K8S_SCHEDULER_ARGS", UNTHROTTLED),
            K8S_CONTROLLER_ARGS="--node-monitor-grace-period=1h",
        )
        try:
            plane.deploy()
            for nth in range(NODES):
                plane.add_node(f"node-{nth}", gpus=PODS_IN_ALL // NODES)
            yield plane
        finally:
            plane.close()


def rate_of_binding(plane: ControlPlane, create_all: Callable[[], object]) -> float:
    """From the first request until a watch has shown the last Pod bound."""
    version = plane.call("GET", PODS)["metadata"]["resourceVersion"]
    params = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
    bound = set()
    with plane.http.stream("GET", PODS, params=params) as watch, ThreadPoolExecutor(1) as aside:
        began = time.perf_counter()
        creating = aside.submit(create_all)
        for line in watch.iter_lines():
            bound.add(json.loads(line)["object"]["metadata"]["name"])
            if len(bound) == PODS_IN_ALL:
                break
        seconds = time.perf_counter() - began
        creating.result()
    return PODS_IN_ALL / seconds


def directly(plane: ControlPlane) -> float:
    container = {"name": "job", "image": IMAGE, "resources": {"limits": {"nvidia.com/gpu": 1}}}
    spec = {"containers": [container], "restartPolicy": "Never"}

    def create(nth: int) -> None:
        plane.call("POST", PODS, {"metadata": {"name": f"direct-{nth}"}, "spec": spec})

    with ThreadPoolExecutor(8) as pool:
        return rate_of_binding(plane, lambda: list(pool.map(create, range(PODS_IN_ALL))))


def through_dibs(plane: ControlPlane) -> float:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            cluster = ("--kubeconfig", plane.kubeconfig, "--namespace", NAMESPACE)
            lab.start(*cluster, "--no-local-jobs", gpus=None)
            batch = {"jobs": [{"command": ["train"], "image": IMAGE, "gpus": 1}] * PODS_IN_ALL}
            return rate_of_binding(plane, lambda: lab.post("/api/v1/batches", batch))
        finally:
            lab.close()


def remove_pods(plane: ControlPlane) -> None:
    while plane.items(PODS, limit=1):  # in portions, since one request has a minute
        plane.call("DELETE", PODS, {"gracePeriodSeconds": 0}, limit=250)


def main() -> int:
    rates: dict[Callable[[ControlPlane], float], list[float]] = {directly: [], through_dibs: []}
    with empty_cluster() as plane:
        for _ in range(ROUNDS):
            for way, measured in rates.items():
                measured.append(way(plane))
                print(f"{way.__name__}: {measured[-1]:.0f} Pods/s", file=sys.stderr)
                remove_pods(plane)
    direct, dibs = (statistics.median(measured) for measured in rates.values())
    return report(
        [
            Figure("Pods created directly, bound", direct, "Pods/s"),
            Figure("Pods of jobs submitted to dibs, bound", dibs, "Pods/s"),
            Figure("dibs, against directly", dibs / direct, "x", at_least=0.5),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
