"""What becomes of jobs when a Pod, a Node or a watch fails."""

import asyncio
import json
import logging
import os

import pytest
import yaml

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.informer import Informer
from dibs.backends.kubernetes.objects import Object
from dibs.backends.kubernetes.streams.channels import open_channels
from tests.cluster.conftest import outcomes
from tests.support.disks import counted_to, missing_from, small_disk_at, story_of_loss
from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import eventually
from tests.support.programs.control_plane import NAMESPACE, NODES, PODS


def test_a_pod_that_someone_else_deletes_is_a_lost_attempt_even_if_it_exits_0(kube):
    kube.kubelets.add_node("a")
    kube.start()
    script = "trap 'exit 0' TERM; echo up; [ $DIBS_ATTEMPT = 2 ] || while :; do sleep 0.05; done"
    job = kube.shell(script, image=IMAGE, gpus=4)
    eventually(lambda: kube.log(job) == b"up\n")
    kube.plane.call("DELETE", f"{PODS}/{kube.pods(job)[0]['metadata']['name']}")
    ended = kube.wait(job)
    assert outcomes(ended) == ["lost", "completed"]
    assert "deleted by someone else" in ended["attempts"][0]["detail"]


def test_a_job_on_a_lost_node_waits_until_the_node_is_gone_and_is_not_forced(kube):
    kube.kubelets.add_node("a")
    kube.start()
    job = kube.shell("[ $DIBS_ATTEMPT = 2 ] || exec sleep 600", image=IMAGE, gpus=1)
    name = kube.running_pod(job)["metadata"]["name"]
    kube.kubelets.lose("a")
    eventually(lambda: "a (not ready)" in str(kube.dry_run(gpus=1)["reason"]))
    assert "kubectl delete node a" in kube.job(job)["unwatched"]
    kube.plane.call("DELETE", f"{PODS}/{name}")  # as the node controller does in the end
    kube.kubelets.add_node("b")
    assert kube.wait(kube.submit("true", image=IMAGE, gpus=1))["nodes"] == ["b"]
    assert outcomes(kube.job(job)) == [None]
    assert kube.pods(job)[0]["metadata"]["deletionGracePeriodSeconds"] == 30

    kube.plane.call("DELETE", f"{NODES}/a")
    ended = kube.wait(job)
    assert (outcomes(ended), ended["nodes"]) == (["lost", "completed"], ["b"])
    assert "its node a is gone" in ended["attempts"][0]["detail"]


def test_a_job_on_a_node_that_is_not_ready_is_marked_once_and_can_be_given_up(kube):
    kube.kubelets.add_node("a")
    kube.start()
    job = kube.shell("[ $DIBS_ATTEMPT = 2 ] || exec sleep 600", image=IMAGE, gpus=1)
    kube.running_pod(job)
    kube.kubelets.lose("a")
    eventually(lambda: f"dibs requeue {job} --force" in kube.job(job)["events"][-1]["cause"])
    kube.kubelets.add_node("b")
    assert "while a is away" in kube.dibs("requeue", job, code=1).stderr
    kube.dibs("requeue", job, "--force")
    ended = kube.wait(job)
    assert (outcomes(ended), ended["nodes"]) == (["requeued", "completed"], ["b"])
    assert [event["kind"] for event in ended["events"]].count("unwatched") == 1
    eventually(lambda: all(pod["metadata"].get("deletionTimestamp") for pod in kube.pods(job)))


def test_a_pod_that_cannot_start_ends_its_attempt_with_the_cause(kube):
    kube.kubelets.add_node("a")
    kube.kubelets.add_node("full", model="Tesla-V100", pods="0")
    kube.start("--pod-timeout", "2s").limits(max_attempts=1)
    causes = {
        kube.submit("true", image="registry.test/tpyo", gpus="a100:1", env={"A": "b"}): (
            "could not start: its image cannot be pulled: ErrImagePull: failed to pull"
        ),
        kube.submit("true", image=IMAGE, gpus="v100:1"): "its Pod stayed unbound: 0/2 nodes",
        kube.submit("no-such-program", image=IMAGE, gpus="a100:1"): "could not start: [Errno 2]",
        kube.submit("true", image=IMAGE, gpus="a100:1", env={"Ä": "hunter22"}): (
            "could not start: Kubernetes refused it: Pod"
        ),
    }
    for job, cause in causes.items():
        assert cause in kube.wait(job, "failed")["error_message"]
    eventually(lambda: not kube.leftovers())


def test_a_node_that_refuses_pods_is_drained_before_it_eats_the_backlog(kube):
    kube.kubelets.add_node("a", gpus=1)
    kube.kubelets.broken.add("a")
    kube.start().limits(drain_after_launch_failures=2)
    jobs = [kube.submit("true", image=IMAGE, gpus=1) for _ in range(3)]
    eventually(lambda: "a (drained for 10m: 2 jobs in a row" in str(kube.dry_run(gpus=1)["reason"]))
    eventually(lambda: all(kube.status(job) == "pending" for job in jobs))
    attempts = [attempt for job in jobs for attempt in kube.job(job)["attempts"]]
    assert ["no healthy devices" in attempt["detail"] for attempt in attempts] == [True] * 2

    kube.kubelets.broken.clear()
    for cordoned in (True, False):
        kube.plane.call("PATCH", f"{NODES}/a", {"spec": {"unschedulable": cordoned}})
    assert [kube.wait(job)["status"] for job in jobs] == ["completed"] * 3


def test_a_pods_log_that_does_not_fit_loses_its_middle_and_the_job_ends(kube, needs):
    needs(os.geteuid() == 0, "root, to mount a small disk")
    kube.kubelets.add_node("a")
    with small_disk_at(kube.folder / "logs", "1m") as disk:
        kube.start("--log-dir", disk)
        job = kube.wait(kube.submit("seq", "-f", "%0200g", 9000, image=IMAGE))
        whole = b"".join(line.zfill(201) for line in counted_to(9000).splitlines(keepends=True))
        missing = missing_from(kube.log(job["job_id"]), whole)
    assert (job["status"], story_of_loss(job).split()[0]) == ("completed", f"{missing:,}")


def test_a_pod_that_the_cluster_keeps_refusing_could_not_start(kube):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        kube.plane.call(
            "PATCH", f"/api/v1/namespaces/{NAMESPACE}", {"metadata": {"labels": labels}}
        )

    kube.kubelets.add_node("a")
    enforce("restricted")
    try:
        kube.start("--pod-timeout", "0.5s")
        ended = kube.wait(kube.submit("true", image=IMAGE, env={"A": "b"}))
    finally:
        enforce("baseline")
    assert outcomes(ended) == ["launch_failed"]
    assert "violates PodSecurity" in ended["error_message"]
    assert not kube.leftovers()


def test_a_wrong_set_up_is_refused_at_start_up(kube):
    def refusal(config, namespace):
        flags = ("--kubeconfig", config, "--namespace", namespace)
        return kube.dibs("server", "run", *flags, code=1).stderr

    plane = kube.plane
    assert "no rights in the namespace 'default'" in refusal(plane.kubeconfig, "default")
    assert "no namespace 'nowhere'" in refusal(plane.admin_config, "nowhere")
    assert "does not accept the credentials" in refusal(plane.config_for("x", "bad"), NAMESPACE)


@pytest.mark.parametrize("source", ["a file", "a plugin"])
def test_a_token_that_is_refused_is_fetched_again(plane, tmp_path, source):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "cat"}
    plugin["args"] = [str(tmp_path / "credential")]
    config = yaml.safe_load(plane.admin_config.read_text())
    config["users"][0]["user"] = {"tokenFile": "token"} if source == "a file" else {"exec": plugin}
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    def issue(token):
        (tmp_path / "token").write_text(token)
        (tmp_path / "credential").write_text(json.dumps({"status": {"token": token}}))

    async def list_nodes():
        api = Api(str(tmp_path / "config"), NAMESPACE)
        issue("expired")
        with pytest.raises(KubeError, match="Unauthorized"):
            await api.call("GET", NODES)
        issue(plane.token_of("dibs", "dibs"))
        # A WebSocket is signed apart from other requests. It gets past 401, to a missing Pod.
        with pytest.raises(KubeError, match='pods "none" not found'):
            async with open_channels(api, "none", "portforward", [("ports", 80)]):
                pass
        return json.loads(await api.call("GET", NODES))

    assert asyncio.run(list_nodes())["kind"] == "NodeList"


def test_a_watch_that_gets_410_lists_again(plane, caplog):
    caplog.set_level(logging.INFO, "dibs")
    path, seen = "/api/v1/namespaces/default/configmaps", []

    async def watch_through_a_compaction():
        api = Api(str(plane.admin_config), None)
        informer = Informer(
            api,
            path,
            Object,
            {"labelSelector": "watched"},
            lambda item, gone: seen.append((item.metadata.name, gone)),
            lambda: None,
            watch_seconds=1,
        )
        watching = asyncio.create_task(informer.run())
        while "410" not in caplog.text:  # others' writes move the cluster on, past the watch
            plane.call("POST", path, {"metadata": {"generateName": "other-"}})
            await asyncio.sleep(0.2)
        plane.call("POST", path, {"metadata": {"name": "new", "labels": {"watched": "yes"}}})
        plane.call("DELETE", f"{path}/old")
        while len(seen) < 3:
            await asyncio.sleep(0.02)
        watching.cancel()

    plane.call("POST", path, {"metadata": {"name": "old", "labels": {"watched": "yes"}}})
    asyncio.run(watch_through_a_compaction())
    assert sorted(seen) == [("new", False), ("old", False), ("old", True)]
