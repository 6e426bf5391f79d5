"""The options that connect a server to a Kubernetes cluster."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from dibs.backends.kubernetes.options import (
    ClusterOptions,
    PodTemplate,
    check_namespace,
    read_toleration,
    read_volume,
)
from dibs.configs import read_text
from dibs.model.errors import Invalid
from dibs.model.options import naming
from dibs.model.settings import read_switch
from dibs.model.units import parse_duration

CLUSTER_OPTIONS = (
    "kubeconfig",
    "namespace",
    "tolerations",
    "volumes",
    "pod_template",
    "pod_timeout",
    "sync_queues",
)


def read_cluster(
    values: Mapping[str, Any],
    namespace: str | None,
    tolerations: Sequence[str],
    volumes: Sequence[str],
) -> ClusterOptions | None:
    """Returns the cluster's options, or None unless `kubeconfig` or `namespace` is given.

    A server that merely runs in a Pod, or beside a kubeconfig, has no cluster.
    """
    kubeconfig = values.get("kubeconfig")
    with naming("sync_queues"):
        sync_queues = read_switch(values.get("sync_queues", False))
    if not (kubeconfig or namespace):
        if tolerations or volumes or sync_queues or values.keys() & {"pod_template", "pod_timeout"}:
            raise Invalid(
                "tolerations, volumes, pod_template, pod_timeout and sync_queues are for a "
                "cluster; give --kubeconfig FILE, or in a Pod --namespace NAME"
            )
        return None
    if not find_spec("lightkube"):
        raise Invalid("Kubernetes needs lightkube; install the extra dibs-queue[kubernetes]")
    if kubeconfig and not os.path.isfile(kubeconfig):
        raise Invalid(f"kubeconfig: there is no file {kubeconfig}")
    timeout = read_timeout(values, "pod_timeout", 30)
    with naming("namespace"):
        namespace = namespace and check_namespace(namespace)
    with naming("tolerations"):
        tolerated = tuple(map(read_toleration, tolerations))
    with naming("volumes"):
        mounted = tuple(map(read_volume, volumes))
    return ClusterOptions(
        kubeconfig=kubeconfig,
        namespace=namespace,
        tolerations=tolerated,
        volumes=mounted,
        pod_template=_pod_template(values.get("pod_template")),
        pod_timeout=timeout,
        sync_queues=sync_queues,
    )


def read_timeout(values: Mapping[str, Any], key: str, default: int) -> float:
    with naming(key):
        if not (timeout := parse_duration(str(values.get(key, default)))):
            raise Invalid("it must be longer than 0s")
    return timeout


def _pod_template(path: str | None) -> PodTemplate:
    if path is None:
        return PodTemplate()
    from dibs.backends.kubernetes.template.file import read_pod_template  # which needs the extra

    with naming("pod_template"):
        return read_pod_template(read_text(path), path)
