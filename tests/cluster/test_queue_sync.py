"""With --sync-queues, the cluster's Queue objects are the tree."""

from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import eventually
from tests.support.programs.control_plane import QUEUES

GPU = "nvidia.com/gpu"


def queues(kube):
    return {queue["name"]: queue for queue in kube.get("/api/v1/queues")["queues"]}


def test_the_clusters_queues_are_the_tree_and_local_changes_are_refused(kube):
    kube.kubelets.add_node("a")
    kube.add_queue("vision", parent="research", capability={GPU: 1})
    kube.add_queue("research", capability={"deviceclass/mig.nvidia.com": 1})
    kube.start("--sync-queues")
    assert "queue research: deviceclass/mig.nvidia.com limits nothing" in kube.server_output
    assert queues(kube)["vision"]["parent"] == "research"
    first, second = (kube.gated(image=IMAGE, gpus=1, queue="vision") for _ in range(2))
    assert (kube.status(first), kube.reason(second)) == ("running", "capability")
    kube.plane.call("PATCH", f"{QUEUES}/vision", {"spec": {"capability": {GPU: "2"}}})
    kube.running_pod(second)

    manifest = kube.http.get("/api/v1/queues/vision/manifest").text
    for refused in (
        kube.http.post("/api/v1/queues", json={"manifest": manifest}),
        kube.http.post("/api/v1/queues/vision/close"),
        kube.http.delete("/api/v1/queues/vision"),
    ):
        assert refused.is_client_error
        assert "takes its queues from the cluster" in refused.text
    kube.plane.call("PATCH", f"{QUEUES}/vision/status", {"status": {"state": "Closed"}})
    eventually(lambda: queues(kube)["vision"]["state"] == "Closing")


def test_a_bad_or_deleted_queue_loses_nothing(kube):
    kube.kubelets.add_node("a")
    kube.add_queue("research")
    kube.add_queue("vision", parent="research", capability={GPU: 1})
    kube.add_queue("speech", weight=3)
    kube.start("--sync-queues")
    jobs = [kube.gated(image=IMAGE, gpus=1, queue="vision") for _ in range(2)]

    kube.plane.call("PATCH", f"{QUEUES}/speech", {"spec": {"weight": "heavy"}})
    kube.add_queue("stray", parent="nobody")
    kube.add_queue("child", parent="speech", deserved={GPU: 3}, capability={GPU: 2})
    for name in ("vision", "research"):
        kube.plane.call("DELETE", f"{QUEUES}/{name}")
    kube.add_queue("fine")
    found = eventually(lambda: "fine" in (found := queues(kube)) and found)
    assert found.keys() == {"root", "default", "research", "vision", "speech", "fine"}
    assert (found["speech"]["spec"]["weight"], found["vision"]["state"]) == (3, "Closing")
    assert "'heavy'" in kube.dibs("queue", "get", "speech").stdout
    assert "its parent 'nobody' is not defined" in kube.dry_run(queue="stray")["error"]
    assert "is above its capability" in kube.server_output
    assert "is closed" in kube.dry_run(queue="vision")["error"]

    kube.open_gate()
    assert [kube.wait(job)["status"] for job in jobs] == ["completed"] * 2
    eventually(lambda: queues(kube).keys() == {"root", "default", "speech", "fine"})
