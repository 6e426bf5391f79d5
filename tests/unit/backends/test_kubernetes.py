"""Nodes, Pods' statuses and options, translated."""

import asyncio

import msgspec
import pytest
import yaml

from dibs.backends.kubernetes import inventory
from dibs.backends.kubernetes.api import Api
from dibs.backends.kubernetes.nodes import describe_node, requests_of
from dibs.backends.kubernetes.objects import KubeNode, Pod
from dibs.backends.kubernetes.options import read_toleration
from dibs.backends.kubernetes.pods.endings import (
    ending_of,
    has_ended,
    is_refused_by_node,
    obstacle_to,
)
from dibs.control.drafting.spec import Context, draft_submission
from dibs.home import Home
from dibs.model.backend_messages import AttemptRef, Ending
from dibs.model.errors import DibsError, Invalid
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.model.submission import Submission
from dibs.server.options import load_options
from tests.support.lab import ROOT

GPU = "nvidia.com/gpu"
SHARES = "nvidia.com/gpu.shared"
GKE, INSTANCE = "cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"


def node(taints=(), labels=None, healthy="4", annotations=None, more=None):
    allocatable = {GPU: healthy, "cpu": "8", "pods": "110", **(more or {})}
    status = {"capacity": {GPU: "4"}, "allocatable": allocatable}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    metadata = {"name": "a", "labels": labels or {}, "annotations": annotations or {}}
    found = {"metadata": metadata, "spec": {"taints": taints}, "status": status}
    return msgspec.convert(found, KubeNode)


def pod(state, phase="Failed", deleted=False, others=(), **status):
    status |= {"phase": phase, "containerStatuses": [*others, {"name": "job", "state": state}]}
    metadata = {"deletionTimestamp": "2026-01-01T00:00:00Z" if deleted else None}
    return msgspec.convert({"metadata": metadata, "spec": {"nodeName": "a"}, "status": status}, Pod)


def exited(code, reason="Error"):
    return {"terminated": {"exitCode": code, "reason": reason}}


def test_a_nodes_gpus_take_their_model_and_memory_from_its_labels():
    labels = {f"{GPU}.product": "NVIDIA-A100-SXM4-80GB", f"{GPU}.memory": "81920"}
    found = describe_node(node(labels=labels), {"cpu": 500}, (), ())
    assert (found.resources, found.labels["gpu_type"]) == ({"cpu": 7500}, "a100")
    assert found.devices[3].suits(Request(gpu_model="a100", gpu_memory=80 * 10**9))
    assert not found.devices[3].suits(Request(gpu_model="a10"))


@pytest.mark.parametrize(
    ("labels", "model", "gibibytes"),
    [
        ({GKE: "nvidia-tesla-a100"}, "a100", None),
        ({GKE: "nvidia-h100-mega-80gb"}, "h100", 80),
        ({GKE: "nvidia-l4", f"{GPU}.product": "NVIDIA-L40S"}, "l40s", None),
        ({"karpenter.k8s.aws/instance-gpu-name": "a10g"}, "a10g", None),
        (
            {
                f"eks.amazonaws.com/instance-gpu-{k}": v
                for k, v in [("name", "t4"), ("memory", "16384")]
            },
            "t4",
            16,
        ),
        ({"karpenter.azure.com/sku-gpu-name": "A100"}, "a100", None),
        (
            {
                "aliyun.accelerator/nvidia_name": "Tesla-T4",
                "aliyun.accelerator/nvidia_mem": "15360MiB",
            },
            "t4",
            15,
        ),
        ({"accelerator": "nvidia", INSTANCE: "Standard_NC24ads_A100_v4"}, "a100", None),
        ({INSTANCE: "Standard_NV6ads_A10_v5"}, None, None),  # a sixth of a card
        ({INSTANCE: "BM.GPU.A100-v2.8"}, "a100", None),
        ({INSTANCE: "p4de.24xlarge"}, "a100", 80),
        ({INSTANCE: "k3s"}, None, None),
    ],
)
def test_a_cloud_providers_labels_give_the_model(labels, model, gibibytes):
    found = describe_node(node(labels=labels), {}, (), ())
    assert found.labels.get("gpu_type") == model
    assert found.devices[0].suits(Request(gpu_model=model))
    assert found.devices[0].memory == (gibibytes and gibibytes * 2**30)


@pytest.mark.parametrize(
    "labels",
    [
        {GKE: "nvidia-a100-80gb", "cloud.google.com/gke-gpu-partition-size": "1g.10gb"},
        {
            f"{GPU}.product": "A100-SXM4-80GB-MIG-1g.10gb",
            "karpenter.k8s.aws/instance-gpu-count": "1",
        },
    ],
)
def test_a_mig_slice_is_known_as_one_and_has_its_own_memory(labels):
    devices = describe_node(node(labels=labels), {}, (), ()).devices
    assert [(device.mig, device.memory) for device in devices] == [(True, 10 * 2**30)] * 4
    suited = [devices[0].suits(Request(1, gpu_model=model)) for model in ("a100-80gb", "1g.10gb")]
    assert suited == [False, True]


@pytest.mark.parametrize(
    "sharing",
    [
        {"labels": {f"{GPU}.product": "Tesla-T4-SHARED"}},
        {"labels": {f"{GPU}.replicas": "4"}},
        {"labels": {f"{GPU}.sharing-strategy": "mps"}},
        {"labels": {"karpenter.k8s.aws/instance-gpu-count": "2"}},
        {"labels": {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}},
        {"annotations": {"hami.io/node-nvidia-register": "[]"}},
    ],
)
def test_shares_of_a_card_are_no_gpus(sharing):
    found = describe_node(node(**sharing), {GPU: 1000}, (), ())
    assert (found.devices, found.resources[SHARES]) == ((), 3000)


def test_cards_that_are_not_shared_stay_whole_beside_renamed_shares():
    # The count is of one model, in a node that has two.
    labels = {f"{GPU}.count": "2", f"{GPU}.replicas": "1", f"{GPU}.sharing-strategy": "none"}
    assert len(describe_node(node(labels=labels), {}, (), ()).devices) == 4
    both = node(labels={f"{GPU}.replicas": "8"}, more={SHARES: "8"})
    found = describe_node(both, {SHARES: 1000}, (), ())
    assert (len(found.devices), found.resources[SHARES]) == (4, 7000)


def test_unhealthy_gpus_and_those_of_others_are_never_the_ones_that_jobs_hold():
    found = describe_node(node(healthy="3"), {GPU: 1000}, {3}, ())
    assert [device.index for device in found.devices if device.usable] == [0, 3]


@pytest.mark.parametrize(
    ("toleration", "effect", "closed"),
    [
        ("team", "NoExecute", None),
        ("team=a:NoSchedule", "NoSchedule", None),
        ("other", "PreferNoSchedule", None),
        ("team=b", "NoSchedule", "tainted team=a:NoSchedule"),
        ("team:NoSchedule", "NoExecute", "tainted team=a:NoExecute"),
    ],
)
def test_a_taint_closes_a_node_unless_it_is_tolerated(toleration, effect, closed):
    tainted = node([{"key": "team", "value": "a", "effect": effect}])
    assert describe_node(tainted, {}, (), [read_toleration(toleration)]).closed == closed


def test_a_pods_requests_count_sidecars_init_containers_and_overhead():
    def asks(cpu, memory, **more):
        return {"resources": {"requests": {"cpu": cpu, "memory": memory}}, **more}

    spec = {
        "initContainers": [asks("1", "1", restartPolicy="Always"), asks("8", "1")],
        "containers": [asks("2", "4"), asks("500m", "4")],
        "overhead": {"cpu": "100m"},
    }
    assert requests_of(msgspec.convert({"spec": spec}, Pod)) == {"cpu": 9100, "memory": 9000}


DRAINED = [{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]


@pytest.mark.parametrize(
    ("found", "ending", "detail"),
    [
        (pod(exited(137), reason="Evicted", message="low on disk"), Ending.LOST, "low on disk"),
        (pod({}, reason=f"OutOf{GPU}"), Ending.LOST, f"OutOf{GPU}"),
        (pod(exited(137, "ContainerStatusUnknown")), Ending.LOST, "its node ended its Pod"),
        (pod(exited(0), "Succeeded", True, conditions=DRAINED), Ending.LOST, "EvictionByEviction"),
        (pod({"running": {}}, "Running"), Ending.LOST, "deleted by someone else"),
    ],
)
def test_a_pods_end_is_blamed_on_the_job_only_if_it_is_the_jobs(found, ending, detail):
    ended = ending_of(AttemptRef("a3f9", 1, "handle"), found, deleted_by_dibs=False)
    assert ended.ending is ending
    assert detail in ended.detail


@pytest.mark.parametrize(("reason", "killed"), [("OOMKilled", True), ("Error", False)])
def test_a_pod_ran_out_of_memory_only_if_its_runtime_says_so(reason, killed):
    ended = ending_of(AttemptRef("a3f9", 1, "h"), pod(exited(137, reason)), deleted_by_dibs=False)
    assert (ended.ending, ended.exit_code, ended.oom_killed) == (Ending.EXITED, 137, killed)


def unstarted(message):
    return {"terminated": {"exitCode": 128, "reason": "StartError", "message": message}}


@pytest.mark.parametrize(
    ("found", "blamed"),
    [
        (pod({}, reason="UnexpectedAdmissionError"), True),
        (pod(exited(137, "ContainerStatusUnknown"), reason=f"OutOf{GPU}"), True),
        (pod(unstarted("error running prestart hook #0: nvidia-container-cli: nvml error")), True),
        (pod({"waiting": {"message": "CDI device injection failed"}}, "Pending"), True),
        (pod(unstarted('exec: "pyhton": executable file not found in $PATH')), False),
        (pod({"waiting": {"reason": "ErrImagePull"}}, "Pending"), False),
        (pod({}, reason="DeadlineExceeded"), False),
        (pod(exited(137), reason="Evicted"), False),
    ],
)
def test_a_failure_to_start_counts_against_a_node_only_if_it_is_the_nodes(found, blamed):
    assert is_refused_by_node(found) is blamed


def test_a_node_rests_after_failures_in_a_row_and_then_gets_one_more_try(monkeypatch):
    monkeypatch.setattr(inventory, "_DRAIN_SECONDS", 0.01)

    async def fail_and_rest():
        changes = asyncio.Queue()
        nodes = inventory.NodeHealth(changes.put_nowait)
        nodes.most_failures = 2
        nodes.note_failure("a", "first")
        nodes.note_start("a")
        nodes.note_failure("a", "second")
        for job in ("third", "fourth"):
            assert nodes.why_drained("a") is None
            nodes.note_failure("a", job)
            assert nodes.why_drained("a").endswith(job)
            assert [await changes.get(), await changes.get()] == ["a", "a"]

    asyncio.run(fail_and_rest())


def test_a_container_that_a_webhook_added_does_not_keep_a_job_running():
    assert has_ended(pod(exited(0), "Running", others=[{"name": "proxy"}]))
    assert not has_ended(pod(exited(137), "Running"))  # the reason may be yet to come


def test_an_init_container_that_fails_or_cannot_start_is_named():
    def starting(state, phase):
        statuses = [{"name": "fetch", "state": state}]
        return pod(
            {"waiting": {"reason": "PodInitializing"}}, phase, initContainerStatuses=statuses
        )

    ended = ending_of(AttemptRef("a3f9", 1, "handle"), starting(exited(3), "Failed"), False)
    assert (ended.ending, ended.detail) == (
        Ending.LAUNCH_FAILED,
        "its init container fetch exited with 3",
    )
    stuck = obstacle_to(starting({"waiting": {"reason": "ImagePullBackOff"}}, "Pending"))
    assert stuck.cause.startswith("in its init container fetch, its image cannot be pulled")
    assert obstacle_to(starting({"running": {}}, "Pending")) is None


def test_a_slow_pull_is_no_obstacle_and_a_bad_name_is_not_waited_for():
    assert obstacle_to(pod({"waiting": {"reason": "ContainerCreating"}}, "Pending")) is None
    assert obstacle_to(pod({"waiting": {"reason": "InvalidImageName"}}, "Pending")).timeouts == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "two words"}, "is not an image"),
        ({"image": "a", "target": "local"}, "not on target local"),
        ({"image": "a", "devices": [0]}, "chooses a Pod's GPUs itself"),
        ({"image": "a", "env": {"A": "\U0010ffff"}}, "the variable 'A' is not UTF-8"),
        ({"image": "a", "env": {"A": "x" * 2**20}}, "a Pod can be given 1,000,000"),
        ({"target": "kubernetes"}, "needs an image"),
    ],
)
def test_a_job_that_no_pod_could_run_is_refused(options, message):
    with pytest.raises(DibsError, match=message):
        draft_submission(
            Submission(command=["true"], **options), Context(Settings(), "/", has_cluster=True)
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sync_queues": True}, "are for a cluster"),
        ({"pod_template": "pod.yaml"}, "are for a cluster"),
        ({"namespace": "a", "pod_template": "/no/pod.yaml"}, "pod_template: cannot read /no/pod"),
        ({"kubeconfig": "/no/such/file"}, "there is no file"),
        ({"namespace": "Jobs"}, "namespace: 'Jobs' may hold only"),
        ({"namespace": "a", "tolerations": "gpu:Never"}, "the effects are"),
        ({"namespace": "a", "volumes": "data:relative"}, "is not CLAIM:/PATH"),
        ({"namespace": "a", "pod_timeout": "0"}, "longer than 0s"),
    ],
)
def test_wrong_options_are_refused(tmp_path, flags, message):
    with pytest.raises(Invalid, match=message):
        load_options(Home(str(tmp_path)), flags)


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr("dibs.server.options.find_spec", lambda _: None)
    with pytest.raises(Invalid, match=r"dibs-queue\[kubernetes\]"):
        load_options(Home(str(tmp_path)), {"namespace": "a"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("token: [hunter22", "is not valid YAML$"),
        ("", "has the wrong shape"),
        ("clusters: []", "lacks 'contexts'"),
        ("{clusters: [], contexts: []}", "No current context"),
        ("{clusters: [{name: a, cluster: {server: 1}}], contexts: []}", "Expected `str`"),
    ],
)
def test_a_broken_kubeconfig_is_named(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(Invalid, match=message):
        Api(str(tmp_path / "config"), None)


def test_the_deployments_variables_are_options(tmp_path, monkeypatch):
    _, deployment, _ = yaml.safe_load_all((ROOT / "deploy" / "server.yaml").read_text())
    for variable in deployment["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    options = load_options(Home(str(tmp_path)), {})
    assert (options.cluster.namespace, options.local_jobs) == ("dibs-jobs", False)
