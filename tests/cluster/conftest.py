"""One control plane for all these tests, which therefore run one at a time in one process."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.fakes.kubelets import IMAGE, Kubelets
from tests.support.lab import Lab, eventually
from tests.support.programs.control_plane import (
    NAMESPACE,
    NODES,
    PODS,
    QUEUES,
    SECRETS,
    SERVICES,
    ControlPlane,
)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("cluster"))
            # The first use installs Kubernetes, which k8s-up's own limits do not count.
            item.add_marker(pytest.mark.timeout(300, func_only=True))


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    for program in ("micromamba", "openssl", "curl"):
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {program}")
    plane = ControlPlane(
        tmp_path_factory.mktemp("plane"),
        # Without a cache, a watch of ConfigMaps from before the last compaction gets 410.
        K8S_APISERVER_ARGS="--watch-cache-sizes=configmaps#0 --etcd-compaction-interval=2s",
        # The stand-ins send no heartbeats.
        K8S_CONTROLLER_ARGS="--node-monitor-grace-period=1h",
    )
    try:
        plane.deploy()
        yield plane
    finally:
        plane.close()


def outcomes(job):
    return [attempt["outcome"] for attempt in job["attempts"]]


class ClusterLab(Lab):
    """A dibs under the role of deploy/, beside the kubelets."""

    def __init__(self, folder, plane, db):
        super().__init__(folder, db=db)
        self.plane, self.kubelets = plane, Kubelets(plane, self.work)
        self.cluster_flags = ("--kubeconfig", plane.kubeconfig, "--namespace", NAMESPACE)

    def start(self, *flags, **options):
        return super().start(*self.cluster_flags, *flags, **options)

    def pods(self, job_id=None):
        return self.plane.items(PODS, labelSelector=f"dibs/job={job_id}" if job_id else "")

    def running_pod(self, job_id):
        def running():
            return [pod for pod in self.pods(job_id) if pod["status"]["phase"] == "Running"]

        return eventually(running, f"the Pod of {job_id} to run")[0]

    def dry_run(self, **options):
        body = {"command": ["true"], "image": IMAGE, "dry_run": True, **options}
        return self.post("/api/queue/submit", body)

    def add_pod(self, name, node, amounts=None, labels=None):
        """One that dibs did not make."""
        container = {"name": "main", "image": IMAGE, "command": ["sleep", "600"]}
        spec = {"nodeName": node, "containers": [container | {"resources": {"limits": amounts}}]}
        self.plane.call("POST", PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec})

    def add_queue(self, name, **spec):
        kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue"}
        self.plane.call("POST", QUEUES, kind | {"metadata": {"name": name}, "spec": spec})

    def leftovers(self):
        found = (item for path in (PODS, SECRETS, SERVICES) for item in self.plane.items(path))
        return [item["metadata"]["name"] for item in found]

    def close(self):
        self.plane.start_api()
        self.kubelets.close()
        super().close()
        for path in (PODS, SECRETS, SERVICES, NODES, QUEUES):
            self.plane.call("DELETE", path, {"gracePeriodSeconds": 0})


@pytest.fixture
def kube(plane, tmp_path, new_database):
    """An empty cluster, and a home in which no server runs yet."""
    lab = ClusterLab(tmp_path, plane, new_database())
    yield lab
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output
