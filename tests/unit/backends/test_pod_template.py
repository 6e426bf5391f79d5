"""A site's Pod template: read, refused, merged, and matched against Nodes."""

import pytest
from msgspec import convert
from msgspec.structs import replace

from dibs.backends.kubernetes.nodes import REQUIRED, why_left_out
from dibs.backends.kubernetes.objects import Metadata, Pod
from dibs.backends.kubernetes.options import ClusterOptions
from dibs.backends.kubernetes.pods.pod_specs import manifests_for
from dibs.backends.kubernetes.preflight import _TRIAL
from dibs.backends.kubernetes.template import read_pod_template
from dibs.model.backend_messages import RunOptions
from dibs.model.errors import Invalid


def pod_from(text, **launch):
    template = read_pod_template(text, "pod.yaml")
    options = ClusterOptions(kubeconfig=None, namespace="n", pod_timeout=1, pod_template=template)
    return manifests_for(replace(_TRIAL, **launch), options, "here", {})["pods"]


def job(fields):
    return f"spec: {{containers: [{{name: job, {fields}}}]}}"


def requiring(terms):
    return f"spec: {{affinity: {{nodeAffinity: {{{REQUIRED}: {{nodeSelectorTerms: [{terms}]}}}}}}}}"


@pytest.mark.parametrize(
    "text",
    [
        "spec: {runtimeClassName: nvidia}",
        '{"kind": "PodTemplate", "template": {"spec": {"runtimeClassName": "nvidia"}}}',
        "apiVersion: v1\nkind: Pod\nmetadata: {name: x, creationTimestamp: null}\nstatus: {}\n"
        "spec: {runtimeClassName: nvidia, restartPolicy: Never, resources: {}}",
    ],
)
def test_each_form_of_template_adds_its_field_and_leaves_the_rest(text):
    plain, pod = pod_from("spec: {}"), pod_from(text)
    assert pod["metadata"] == plain["metadata"]
    assert pod["spec"].items() >= plain["spec"].items()
    assert pod["spec"]["runtimeClassName"] == "nvidia"


def test_values_take_the_types_of_kubernetes_schema():
    spec = pod_from("""
spec:
  hostIPC: yes
  nodeSelector: {spot: true}
  volumes: [{name: keys, secret: {secretName: 01, defaultMode: 0440}}]
  containers:
    - {name: job, env: [{name: N, value: 1.10}], readinessProbe: {tcpSocket: {port: 80}}}
""")["spec"]
    assert (spec["hostIPC"], spec["nodeSelector"]) == (True, {"spot": "true"})
    assert spec["volumes"][1]["secret"] == {"secretName": "01", "defaultMode": 0o440}
    assert spec["containers"][0]["env"][1:] == [{"name": "N", "value": "1.10"}]
    assert spec["containers"][0]["readinessProbe"] == {"tcpSocket": {"port": 80}}


def test_lists_merge_by_name_and_the_jobs_own_values_win():
    text = """
spec:
  automountServiceAccountToken: true
  volumes: [{name: config, emptyDir: {}}, {name: big, emptyDir: {medium: Memory}}]
  containers:
    - {name: proxy, image: p, resources: {limits: {cpu: 1}}}
    - name: job
      workingDir: /site
      env: [{name: B, value: $(A)}, {name: A, value: site}]
      volumeMounts: [{name: big, mountPath: /dev/shm}]
"""
    spec = pod_from(text, env={"A": "job"}, cwd="/own", files={"/dibs/config/c": ""})["spec"]
    own, proxy = spec["containers"]
    assert (own["workingDir"], spec["automountServiceAccountToken"]) == ("/own", True)
    assert [(v["name"], v.get("value")) for v in own["env"]] == [
        ("A", None),
        ("DIBS_RESULT", "/dev/termination-log"),
        ("B", "$(A)"),
    ]
    assert [mount["name"] for mount in own["volumeMounts"]] == ["big", "dibs-config"]
    assert [volume["name"] for volume in spec["volumes"]] == [
        "dibs-shm",
        "config",
        "big",
        "dibs-config",
    ]
    assert proxy["resources"] == {"requests": {"cpu": "0"}, "limits": {"cpu": "1"}}


@pytest.mark.parametrize(
    ("enforced", "cap", "limit"),
    [(False, None, None), (True, None, "2Gi"), (True, "8Gi", "2Gi"), (True, "1Gi", "1Gi")],
)
def test_enforce_memory_limits_a_pod_but_never_raises_the_sites_cap(enforced, cap, limit):
    container = replace(_TRIAL.container, resources=(("memory", 2**31 * 1000),))
    template = job(f"resources: {{limits: {{memory: {cap}}}}}") if cap else "spec: {}"
    pod = pod_from(template, container=container, memory=2**31, enforce_memory=enforced)
    assert pod["spec"]["containers"][0]["resources"].get("limits", {}).get("memory") == limit


def test_no_term_of_the_sites_affinity_lets_a_pod_leave_its_node():
    terms = (f"{{matchExpressions: [{{key: {key}, operator: Exists}}]}}" for key in "ab")
    affinity = pod_from(requiring(", ".join(terms)))["spec"]["affinity"]["nodeAffinity"]
    assert [
        (term["matchExpressions"][0]["key"], term["matchFields"][0]["values"])
        for term in affinity[REQUIRED]["nodeSelectorTerms"]
    ] == [("a", ["any"]), ("b", ["any"])]


@pytest.mark.parametrize(
    ("rule", "matches"),
    [
        ("key: n, operator: In, values: [3, 4]", True),
        ("key: n, operator: NotIn, values: [4]", False),
        ("key: x, operator: NotIn, values: [4]", True),
        ("key: x, operator: Exists", False),
        ("key: x, operator: DoesNotExist", True),
        ("key: n, operator: Gt, values: [3]", True),
        ("key: n, operator: Lt, values: [4]", False),
        ("key: x, operator: Lt, values: [4]", False),
    ],
)
def test_node_affinity_is_judged_as_kube_scheduler_does(rule, matches):
    spec = read_pod_template(requiring(f"{{}}, {{matchExpressions: [{{{rule}}}]}}"), "f").spec
    assert (why_left_out(Metadata(name="a", labels={"n": "4"}), spec) is None) == matches


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "pod.yaml must hold one Pod template"),
        ("kind: Deployment", "kind must be Pod or PodTemplate"),
        ("runtimeClassName: nvidia", "belongs under spec"),
        ("spec:\n  runtimeClass: nvidia", "pod.yaml, line 2: .*did you mean 'runtimeClassName'"),
        ("spec: {tolerations: {key: a}}", "tolerations must be a list"),
        ("spec: {volumes: [{emptyDir: {}}]}", "needs its name"),
        ("metadata: {labels: {dibs/installation: x}}", "is dibs's own"),
        ("metadata: {finalizers: [a]}", "cannot set finalizers"),
        ("spec: {nodeName: a}", "cannot set nodeName"),
        ("spec: {restartPolicy: Always}", "restartPolicy must be Never"),
        ("spec: {shareProcessNamespace: false}", "must be true"),
        ("spec: {terminationGracePeriodSeconds: 0}", "--grace sets it"),
        ("spec: {volumes: [{name: dibs-config}]}", "dibs's own"),
        ("spec: {containers: [{name: main, image: a}]}", "is called job, not 'main'"),
        ("spec: {containers: [{name: job}, {name: job}]}", "two containers would be called"),
        ("spec: {initContainers: [{name: a}]}", "needs its image"),
        (
            f"spec: {{affinity: {{podAntiAffinity: {{{REQUIRED}: [{{topologyKey: a}}]}}}}}}",
            "chooses",
        ),
        (requiring("{matchExpressions: [{key: a, operator: in}]}"), "operator must be one of"),
        (job("image: other"), "cannot set image"),
        (job("args: [x]"), "cannot set args"),
        (job("securityContext: {privileged: true}"), "GPUs that it was not given"),
        (job("env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]"), "GPUs that it was not given"),
        (
            "spec: {initContainers: [{name: s, image: i, securityContext: {privileged: true}}]}",
            "GPUs that it was not given",
        ),
        (job("resources: {limits: {nvidia.com/gpu: 1}}"), "cannot ask for 'nvidia.com/gpu'"),
        (job("resources: {requests: {cpu: 1}}"), "cannot ask for 'cpu'"),
        (job("volumeMounts: [{name: a, mountPath: /dibs}]"), "a job's config goes there"),
        (job("ports: [{containerPort: 1, hostPort: 1}]"), "the same port"),
    ],
)
def test_a_template_that_is_wrong_or_would_undo_dibs_is_refused(text, said):
    with pytest.raises(Invalid, match=said):
        read_pod_template(text, "pod.yaml")


@pytest.mark.parametrize("terminal", [None, (24, 80)])
def test_a_template_changes_nothing_of_a_jobs_input_and_keeps_its_own_hook(terminal):
    hook = "lifecycle: {preStop: {exec: {command: [sync]}}}"
    options = RunOptions(interactive=True, terminal=terminal)
    pod = pod_from(job(f"stdin: false, stdinOnce: {bool(terminal)}, {hook}"), options=options)
    (container,) = pod["spec"]["containers"]
    assert (container["stdin"], container["stdinOnce"]) == (True, not terminal)
    assert container["lifecycle"] == {"preStop": {"exec": {"command": ["sync"]}}}


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        ("spec: {initContainers: [{name: a, image: a}]}", False),
        ("spec: {initContainers: [{name: a, image: a, restartPolicy: Always}]}", True),
        ("spec: {containers: [{name: job}, {name: a, image: a}]}", True),
        ("spec: {hostNetwork: true}", True),
    ],
)
def test_a_pods_ports_are_not_all_its_jobs_beside_a_sidecar_or_on_the_nodes_network(text, shares):
    assert convert(pod_from(text), Pod).shares_network == shares
