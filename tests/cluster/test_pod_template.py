"""A site's Pod template, as the real API server and scheduler take it."""

import re

import pytest

from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import ROOT
from tests.support.programs.control_plane import NODES

RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"


@pytest.fixture
def documented(kube):
    """The manual's example, in a file, and its runtime class, which only some nodes have."""
    runtime = {"handler": "nvidia", "scheduling": {"nodeSelector": {"runtime": "nvidia"}}}
    kube.plane.call("POST", RUNTIME_CLASSES, {"metadata": {"name": "nvidia"}, **runtime})
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/admin/kubernetes.md").read_text(), re.S)
    (path := kube.work / "pod.yaml").write_text(example[1])
    yield path
    kube.plane.call("DELETE", f"{RUNTIME_CLASSES}/nvidia")


def test_jobs_run_with_the_template_on_the_nodes_that_it_allows(kube, documented):
    documented.write_text(documented.read_text() + "  tolerations: [{key: gpu, operator: Exists}]")
    both = {"pool": "training", "runtime": "nvidia"}
    for name, labels in {"a": {"runtime": "nvidia"}, "b": {"pool": "training"}, "c": both}.items():
        kube.kubelets.add_node(name, taints=[{"key": "gpu", "value": "1", "effect": "NoSchedule"}])
        kube.plane.call("PATCH", f"{NODES}/{name}", {"metadata": {"labels": labels}})
    kube.start("--pod-template", documented, "--no-local-jobs")
    nodes = {node["name"]: node["closed"] for node in kube.get("/api/v1/nodes")["nodes"]}
    assert [nodes[name] for name in "abc"] == [
        "the Pod template selects pool=training",
        "the Pod template selects runtime=nvidia",
        None,
    ]
    pod = kube.running_pod(kube.gated(image=IMAGE, gpus=1))
    assert (pod["spec"]["runtimeClassName"], pod["spec"]["nodeName"]) == ("nvidia", "c")
    assert pod["metadata"]["labels"]["cost-center"] == "research"
    echo = ("run", "--image", IMAGE, "--shell", "echo $HF_HOME")
    assert kube.dibs(*echo).stdout == "/scratch/hf\n"
    assert kube.dibs(*echo, "--env", "HF_HOME=own").stdout == "own\n"


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("runtimeClassName: nvidai", 'RuntimeClass "nvidai" not found'),
        ("volumes: [{name: host, hostPath: {path: /}}]", "violates PodSecurity"),
        ("dnsPolicy: Sometimes", "spec.dnsPolicy"),
    ],
)
def test_a_template_that_the_cluster_refuses_stops_the_server(kube, spec, said):
    (path := kube.work / "pod.yaml").write_text(f"spec: {{{spec}}}")
    refusal = kube.dibs("server", "start", *kube.cluster_flags, "--pod-template", path, code=1)
    assert f"Kubernetes refuses Pods from {path}" in refusal.stderr
    assert said in refusal.stderr
    assert not kube.leftovers()
