import json
from contextlib import suppress

import pytest
import yaml

from dibs.control.queues import apply as queues
from dibs.manifests.queues import API_VERSION, as_yaml, manifest_of, read_manifests
from dibs.model.errors import DibsError, Invalid
from tests.support.outside import SHARED, cases
from tests.support.rig import ALICE, Rig

GPU = "nvidia.com/gpu"
HEAD = f"apiVersion: {API_VERSION}\nkind: Queue\nmetadata:\n  name: q\n"
RICH = """\
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: "1e3"
  labels: {team: "yes"}
  annotations: {dibs/max-time-limit: 2h, owner: "é"}
spec:
  weight: 3
  priority: 7
  reclaimable: false
  dequeueStrategy: fifo
  guarantee: {resource: {cpu: 500m}}
  deserved: &amounts {cpu: 1.5, hugepages-1Gi: 2Gi}
  capability: {<<: *amounts, cpu: 1e3}
  affinity:
    nodeGroupAntiAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [slow]}
"""


def manifest(name, **spec):
    return {"apiVersion": API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def apply(rig, document):
    text = document if isinstance(document, str) else json.dumps(document)
    return rig.do(lambda state: queues.apply(state, ALICE, read_manifests(text, "f.yaml"), False))


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, gpus="a100:4")


@pytest.mark.parametrize(
    "case",
    cases(lambda: json.loads((SHARED / "manifests" / "expected.json").read_text()).items()),
    ids=lambda c: c and c[0],
)
def test_a_published_manifest_gives_what_is_expected(rig, case):
    name, expected = case
    text = (SHARED / "manifests" / name).read_text()
    if "refuse" in expected:
        with pytest.raises(
            Invalid, match=r"f\.yaml, line \d+: .*(misplaced|not defined|render it)"
        ):
            apply(rig, text)
        return
    applied = apply(rig, text)
    assert list(applied.results) == expected["queues"]
    about_the_file = [
        w for w in applied.warnings if "cluster's" not in w and "offers memory" not in w
    ]
    if any(word in expected["remark"] for word in ("warn", "skipped")):
        assert about_the_file
    rig.restart()
    written = "---\n".join(as_yaml(manifest_of(q)) for q in rig.controller.state.queues.values())
    assert set(apply(rig, written).results.values()) == {"unchanged"}


@pytest.mark.parametrize("case", cases(lambda: json.loads((SHARED / "admission.json").read_text())))
def test_a_change_to_the_tree_is_allowed_or_not(rig, case):
    if case["existing"]:
        apply(rig, [manifest(each["name"], **each["spec"]) for each in case["existing"]])
    for name in case.get("running_jobs", ()):
        rig.submit(queue=name)
    before, name = rig.controller.state.queues, case["queue"]["name"]
    with suppress(DibsError):
        if case["operation"] == "delete":
            rig.do(lambda state: queues.delete(state, ALICE, name))
        else:
            apply(rig, manifest(name, **case["queue"]["spec"]))
    assert (rig.controller.state.queues != before) is case["allowed"], case["description"]


def test_everything_in_a_manifest_is_read_and_written_again():
    found = read_manifests(RICH, "f")
    queue = found.queues["1e3"]
    assert (queue.weight, queue.priority, queue.reclaimable, queue.max_time_limit) == (
        3,
        7,
        False,
        7200,
    )
    assert (queue.guarantee, queue.capability["cpu"]) == ({"cpu": 500}, 10**6)
    assert (queue.capability["hugepages-1gi"], queue.affinity.avoided) == (2**31 * 1000, ("slow",))
    assert [w.split()[2:5] for w in found.warnings] == [
        ["the", "annotation", "owner"],
        ["spec.dequeueStrategy", "is", "kept,"],
    ]
    written = as_yaml(manifest_of(queue))
    assert read_manifests(written, "f").queues == found.queues
    assert ('name: "1e3"' in written, "hugepages-1Gi: 2Gi" in written) == (True, True)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + RICH,
        RICH.replace("\n", "\r\n"),
        f"---\n---\n# nothing\n---\n{RICH}---\n...\n",
        json.dumps(yaml.safe_load(RICH), indent="\t"),
        json.dumps({"kind": "List", "items": [yaml.safe_load(RICH)]}, separators=(",", ":")),
        f"kind: ConfigMap\napiVersion: v1\n---\n{RICH}status: {{state: Closed}}",
    ],
)
def test_however_it_was_saved_it_loads_the_same(saved):
    assert read_manifests(saved, "f").queues == read_manifests(RICH, "f").queues


def test_a_name_that_looks_like_a_number_is_text():
    assert list(read_manifests(HEAD.replace(": q", ": 01"), "f").queues) == ["01"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            HEAD + "spec:\n  weigth: 1",
            "line 6: queue 'q': spec has no field 'weigth'; did you mean 'weight'",
        ),
        (HEAD + "weight: 1", "line 5: weight is misplaced .* under spec"),
        (
            HEAD + "spec: {weight: 0}",
            "line 5: queue 'q': weight must be a whole number from 1 to 2147483647",
        ),
        (HEAD + "spec: {weight: 2147483648}", "weight must be"),
        (HEAD + "spec: {deserved: {cpu: -1}}", "queue 'q': deserved: cpu: '-1' is negative"),
        (HEAD + "spec: {deserved: {cpu: 1, CPU: 2}}", "twice"),
        (HEAD + "spec: {deserved: {resource: {cpu: 1}}}", "only guarantee has a resource level"),
        (HEAD + "spec: {guarantee: {resources: {cpu: 1}}}", "did you mean 'resource'"),
        (HEAD + "spec: {reclaimable: maybe}", "true or false"),
        (
            HEAD + "spec:\n  capability: {cpu: 1}\n  guarantee: {resource: {cpu: 4}}",
            "line 7: .*guarantee of 4 cpu .* capability of 1",
        ),
        (HEAD + "spec: {parent: q}", "cycle: q -> q"),
        (HEAD + "spec: {parent: defualt}", "did you mean 'default'"),
        (HEAD + "  annotations: {dibs/max-timelimit: 1h}", "did you mean 'dibs/max-time-limit'"),
        (HEAD + "spec:\n\tweight: 1", "line 6: .*has a tab"),
        (HEAD + HEAD, "line 5: .*is a --- missing"),
        (HEAD + "---\n" + HEAD, "defined twice"),
        (HEAD.replace(": q", ": My_Team"), "lower-case letters"),
        (HEAD.replace(": q", ": " + "q" * 254), "the limit is 253"),
        (HEAD.replace("Queue", "queue"), "did you mean 'Queue'"),
        (HEAD.replace("Queue", "QUEUE"), "did you mean 'Queue'"),
        (HEAD.replace("v1beta1", "v1"), "apiVersion must be"),
        (HEAD + "x: \0", "line 5: not valid YAML"),
        ("# nothing", "holds no Queue"),
        ("just words", "must be a mapping"),
        ("[" * 65 + "]" * 65, "64 levels"),
        ("&a [*a]", "names no finished anchor"),
        (BOMB, "1,000,000 nodes"),
        ([manifest(f"q{n}", parent=f"q{n - 1}" if n else "root") for n in range(17)], "16 levels"),
        ([manifest(f"q{n}") for n in range(9999)], "the limit is 10,000"),
        ([manifest("good"), manifest("default", parent="good")], "always root"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_whole_with_its_line_and_cause(rig, text, cause):
    with pytest.raises(Invalid, match=cause):
        apply(rig, text)
    assert list(rig.controller.state.queues) == ["root", "default"]


def test_documents_may_come_in_any_order_and_sixteen_deep(rig):
    chain = [manifest(f"q{n}", parent=f"q{n - 1}" if n else "root") for n in range(16)]
    apply(rig, chain[::-1])
    assert rig.statuses(rig.submit(queue="q15")) == ["running"]


def test_quotas_that_the_cluster_cannot_meet_are_applied_with_a_warning(rig):
    stated = [{"nvidia.com/gpu": 3, "cpus": 1}, {"nvidia.com/gpu": 2, "nvidia.com/a100": 9}]
    warnings = apply(rig, [manifest(f"q{n}", deserved=d) for n, d in enumerate(stated)]).warnings
    assert warnings == [
        "queue q0: no node offers cpus; did you mean 'cpu'?",
        "queue q1: its deserved of 9 nvidia.com/a100 is above the cluster's 4",
        "the deserved of root's children adds up to 5 nvidia.com/gpu, above the cluster's 4",
    ]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (manifest("q", deserved={"gpu": 1}), "did you mean 'nvidia.com/gpu'"),
        (
            manifest("q", guarantee={"resource": {GPU: 3}}),
            "queue team: other queues' quotas leave it 1 of the 2",
        ),
        (manifest("q", parent="default"), "every job must name its queue"),
        (manifest("team", capability={GPU: 2}), "no longer states a deserved of nvidia.com/gpu"),
        (manifest("team", capability={GPU: 2}), "can no longer start: it needs 3"),
    ],
)
def test_what_is_allowed_but_looks_like_a_slip_gets_a_warning(rig, change, warning):
    apply(rig, manifest("team", deserved={GPU: 2}))
    for _ in range(2):
        rig.submit(queue="team", gpus=3)
    assert any(warning in said for said in apply(rig, change).warnings)


def test_the_items_of_a_queue_list_need_no_kind_and_others_annotations_are_kept():
    item = {"metadata": {"name": "q", "annotations": {"dibsy.io/owner": "x"}}}
    found = read_manifests(json.dumps({"kind": "QueueList", "items": [item]}), "f")
    assert found.queues["q"].annotations == {"dibsy.io/owner": "x"}


def test_the_root_is_not_taken_for_the_child_of_a_teams_missing_queue(rig):
    rig.add_user("ada", team="vision")
    assert apply(rig, manifest("root", capability={GPU: 2})).warnings == []


def test_what_a_cluster_fills_in_gets_no_warning_and_is_written_again(rig):
    dumped = manifest("q", dequeueStrategy="traverse", parent="root", weight=1, guarantee={})
    dumped["metadata"]["annotations"] = {"volcano.sh/closed-by-parent": "false"}
    assert apply(rig, dumped).warnings == []
    assert manifest_of(rig.state.queues["q"])["spec"]["dequeueStrategy"] == "traverse"


def test_a_quota_on_the_gpus_device_class_counts_gpus(rig):
    quota = {"deviceclass/gpu.nvidia.com": "1"}
    assert apply(rig, manifest("q", capability=quota, deserved=quota)).warnings == []
    first, second = (rig.submit(queue="q", gpus=1) for _ in range(2))
    assert rig.statuses(first, second) == ["running", "pending"]
    assert manifest_of(rig.state.queues["q"])["spec"]["capability"] == quota


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deviceclass/gpu.nvidia.com", f"its GPUs go by {GPU}"),
        (
            "cores.deviceclass/hami-core-gpu.project-hami.io",
            "jobs make no claims on device classes",
        ),
    ],
)
def test_a_quota_on_a_device_class_that_limits_nothing_says_so(rig, name, cause):
    warnings = apply(rig, manifest("q", capability={GPU: 2}, deserved={name: 8})).warnings
    assert warnings == [f"queue q: {name} limits nothing, since {cause}"]


def test_json_may_escape_an_emoji_and_a_no_break_space_is_named():
    document = manifest("q")
    document["metadata"]["labels"] = labels = {"a": "\U0001f52c", "b": r"\ud83d\udd2c"}
    assert read_manifests(json.dumps(document), "f").queues["q"].labels == labels
    with pytest.raises(Invalid, match="no-break space"):
        read_manifests(HEAD.replace("apiVersion: ", "apiVersion:\u00a0"), "f")
