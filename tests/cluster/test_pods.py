"""Jobs as Pods, while nothing goes wrong."""

import json

from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import ROOT, eventually
from tests.support.programs.control_plane import NAMESPACE, NODES, PODS, SERVICES

SAVES_ON_TERM = "trap 'echo saved; exit 0' TERM; echo up; while :; do sleep 0.05; done"
QUEUE = """
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: %s}
spec: {deserved: {nvidia.com/gpu: 2}}
"""


def test_run_gives_a_containers_output_and_exit_code_and_leaves_nothing(kube, hooks):
    kube.kubelets.add_node("a")
    kube.start()
    script = r"""printf '%s $(HOME) $$ \r\377\n' "$A,$B,$C,$CUDA_VISIBLE_DEVICES"; exit 7"""
    options = ("--image", IMAGE, "--gpus", 2, "--env", "A=given", "--pass-env", "B", "--shell")
    options = ("--notify", hooks.url("pod"), *options)
    ran = kube.dibs("run", *options, script, env={"B": "passed", "C": "no"}, code=7, text=False)
    assert ran.stdout == b"given,passed,, $(HOME) $$ \r\xff\n"
    assert hooks.one("pod")["message"].endswith(":\n\ufffd")  # what a terminal would leave
    (job,) = kube.get("/api/v1/jobs", status="failed")["jobs"]
    assert (job["target"], job["image"], job["nodes"], job["cwd"]) == (
        "kubernetes",
        IMAGE,
        ["a"],
        "",
    )
    eventually(lambda: not kube.leftovers())
    assert [path.suffix for path in (kube.home / "logs").iterdir()] == [".log"]


def test_a_pods_result_is_its_termination_message_and_its_error_line_is_from_its_log(kube):
    kube.kubelets.add_node("a")
    kube.start()
    failing = """echo '{"loss": NaN, "n": 1}' > $DIBS_RESULT; trian"""
    large = """printf '{"text": "%05000d"}' 0 > $DIBS_RESULT"""
    jobs = [kube.shell(script, image=IMAGE) for script in (failing, large, "true")]
    failed, cut, silent = map(kube.wait, jobs)
    assert (failed["result"], failed["error_line"]) == (
        {"loss": None, "n": 1},
        "sh: 1: trian: not found",
    )
    assert (cut["status"], cut["result"]) == ("completed", None)
    assert "Kubernetes keeps only 4,096 bytes" in cut["result_error"]
    assert (silent["result"], silent["result_error"]) == (None, None)


def test_a_pod_has_its_requests_and_its_node_and_no_secret_in_the_clear(kube):
    kube.kubelets.add_node("a")
    taint = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    kube.kubelets.add_node("v", model="Tesla-V100", taints=[taint], **{"hugepages-2Mi": "1Gi"})
    kube.start("--tolerations", "gpu=yes:NoSchedule")
    wishes = {"gpus": "v100:2", "cpus": "1500m", "memory": "2Gi", "grace": 0, "stop_signal": "INT"}
    wishes |= {"resource": {"hugepages-2Mi": "4Mi"}, "env": {"TOKEN": "hunter22"}}
    job = kube.gated(image=IMAGE, **wishes)
    pod = kube.running_pod(job)
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    assert (spec["nodeName"], spec["restartPolicy"]) == ("v", "Never")
    limits = {"nvidia.com/gpu": "2", "hugepages-2Mi": "4Mi"}
    requests = limits | {"cpu": "1500m", "memory": "2Gi"}
    assert container["resources"] == {"requests": requests, "limits": limits}
    assert container["workingDir"] == str(kube.work)
    assert spec["terminationGracePeriodSeconds"] == 1
    assert [volume["name"] for volume in spec["volumes"]] == ["dibs-shm"]  # and so no token
    assert "hunter22" not in json.dumps(pod) + json.dumps(kube.job(job)) + kube.server_output
    assert "VISIBLE_DEVICES" not in json.dumps(pod)
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    kube.open_gate()
    assert kube.wait(job)["status"] == "completed"


def test_a_variable_stays_secret_when_a_sweep_fills_it_in(kube):
    kube.kubelets.add_node("a")
    kube.start()
    options = ("--image", IMAGE, "--sweep", "n=1", "--env", "URL=db://hunter22@host/{n}")
    kube.dibs("submit", *options, "--", "sleep", "99")
    (job,) = kube.get("/api/v1/jobs")["jobs"]
    assert "hunter22" not in json.dumps(kube.running_pod(job["job_id"]))


def test_a_config_brings_its_files_and_variables_to_the_default_image(kube):
    kube.kubelets.add_node("a")
    kube.start()
    command = ["sh", "-c", "echo $RATE; cat {dir}/data.json {dir}/config.json"]
    values = {"command": command, "num_processes": 2, "accelerate_visible_devices": [6, 7]}
    values |= {"data_backend_config": "data.json"}
    kube.write_config("train", values, data_json="[]\n", config_env="RATE=3e-4")
    assert "default_image" in kube.dibs("submit", "train", "-t", "kubeflow", code=1).stderr
    kube.limits(default_image=IMAGE)
    kube.gated(target="kubernetes", gpus=1)
    ran = kube.dibs("run", "train", "-t", "kubeflow")
    assert "its Pod has no volume" in ran.stderr
    rate, data, config = ran.stdout.split("\n", 2)
    assert (rate, data) == ("3e-4", "[]")
    assert "accelerate_visible_devices" not in json.loads(config)
    assert json.loads(config)["data_backend_config"] == "/dibs/config/data.json"


def test_a_script_goes_with_its_job_to_a_node_that_it_allows(kube):
    kube.kubelets.add_node("a")
    kube.kubelets.add_node("b")
    kube.start()
    options = {"image": IMAGE, "script": '#!/bin/sh\necho "$1"', "exclude_node": ["a"]}
    job = kube.submit("{script}", "from a Secret", **options)
    assert (kube.output(job), kube.job(job)["nodes"]) == ("from a Secret\n", ["b"])


def test_two_queues_borrow_and_reclaim(kube):
    kube.kubelets.add_node("a")
    kube.start("--no-local-jobs").limits(preemption=True)
    kube.post("/api/v1/queues", {"manifest": "---".join(QUEUE % q for q in ("vision", "speech"))})
    borrowers = [kube.shell(SAVES_ON_TERM, image=IMAGE, gpus=2, queue="vision") for _ in range(2)]
    eventually(lambda: all(kube.log(job) == b"up\n" for job in borrowers))
    owner = kube.gated(image=IMAGE, gpus=2, queue="speech")
    kube.running_pod(owner)
    (victim,) = [job for job in borrowers if kube.status(job) == "pending"]
    (attempt,) = kube.job(victim)["attempts"]
    assert (attempt["outcome"], attempt["evicted_for"]) == ("evicted", owner)
    assert kube.log(victim, attempt=1) == b"up\nsaved\n"
    kube.open_gate()
    eventually(lambda: kube.job(victim)["attempt"] == 2 and kube.log(victim) == b"up\n")


def test_a_cancel_and_a_time_limit_stop_a_pod_with_its_grace(kube):
    kube.kubelets.add_node("a")
    kube.start()
    deaf = kube.shell("trap '' TERM; echo up; sleep 600", image=IMAGE, gpus=1, grace=1)
    late = kube.submit("sleep", 600, image=IMAGE, gpus=1, time_limit=1)
    eventually(lambda: kube.log(deaf) == b"up\n")
    kube.cancel(deaf)
    assert (kube.wait(deaf)["status"], kube.job(deaf)["signal"]) == ("cancelled", 9)
    assert kube.wait(late)["error_message"] == "reached its time limit of 1s"
    eventually(lambda: not kube.leftovers())


def test_a_gang_finds_rank_0_through_a_service_and_ends_as_one(kube):
    for name in "ab":
        kube.kubelets.add_node(name)
    kube.start()
    script = """echo $NODE_RANK/$NNODES $PET_MASTER_ADDR
        until [ -e gate$NODE_RANK ]; do sleep 0.1; done; exit 3"""
    job = kube.shell(script, image=IMAGE, gpus=4, nodes=2)
    eventually(lambda: kube.log(job, rank=0) and kube.log(job, rank=1))
    (service,), pods = kube.plane.items(SERVICES), kube.pods(job)
    assert service["spec"]["clusterIP"] == "None"
    assert {pod["spec"]["nodeName"] for pod in pods} == {"a", "b"}
    for pod in pods:
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    address = f"{pods[0]['spec']['hostname']}.{service['metadata']['name']}.{NAMESPACE}.svc"
    assert [kube.log(job, rank=r).decode() for r in (0, 1)] == [
        f"{r}/2 {address}\n" for r in (0, 1)
    ]
    kube.open_gate("gate1")
    ended = kube.wait(job)
    assert (ended["status"], ended["exit_code"]) == ("failed", 3)
    assert [replica["signal"] for replica in ended["attempts"][0]["replicas"]] == [15, None]
    eventually(lambda: not kube.leftovers())


def test_what_others_hold_and_closed_nodes_are_not_given_out(kube):
    kube.kubelets.add_node("a")
    kube.kubelets.add_node("t", taints=[{"key": "team", "effect": "NoSchedule"}])
    kube.kubelets.add_node("c")
    kube.plane.call("PATCH", f"{NODES}/c", {"spec": {"unschedulable": True}})
    kube.start("--no-local-jobs")
    assert "--image runs it" in kube.dibs("submit", "--", "true", code=1).stderr
    assert "dibs node drain" in kube.post("/api/admin/workers/a/drain", expect=404)["detail"]
    refusal = kube.post("/api/v1/nodes/drain", {"node": "a", "gpu": 0}, expect=400)
    assert "Kubernetes chooses the GPUs" in refusal["detail"]
    assert kube.post("/api/v1/nodes/drain", {"node": "a"})["drain"]["in_force"]
    assert kube.post("/api/v1/nodes/resume", {"node": "a"})["left"] == []
    listed = kube.dibs("node", "list").stdout
    assert ("cordoned" in listed, "tainted team:NoSchedule" in listed) == (True, True)
    first = kube.gated(image=IMAGE, gpus=1)
    kube.running_pod(first)
    kube.add_pod("theirs", "a", {"nvidia.com/gpu": 2, "cpu": 15})
    eventually(lambda: kube.dry_run(gpus=2)["waiting"])
    assert kube.dry_run(gpus=1)["nodes"] == ["a"]
    kube.plane.call("DELETE", f"{NODES}/t")
    kube.plane.call("DELETE", f"{NODES}/c")
    job = kube.submit("true", image=IMAGE, gpus=2, cpus=8)
    assert kube.status(job) == "pending"
    assert "never run" in kube.dry_run(gpus=5)["error"]
    kube.plane.call("DELETE", f"{PODS}/theirs")
    assert [attempt["outcome"] for attempt in kube.wait(job)["attempts"]] == ["completed"]


def test_a_share_of_a_card_goes_only_to_a_job_that_asks_for_one(kube):
    kube.kubelets.add_node("sliced", model="Tesla-T4-SHARED", gpus=2)
    kube.start("--no-local-jobs")
    remedy = "--resource nvidia.com/gpu.shared=1"
    assert remedy in kube.dry_run(gpus=1)["error"]
    assert "nvidia.com/gpu.shared=1" in kube.dibs("node", "list").stdout
    kube.kubelets.add_node("renamed", gpus=0, **{"nvidia.com/gpu.shared": 1})
    share = {"image": IMAGE, "resource": {"nvidia.com/gpu.shared": 1}}
    *running, waiting = (kube.gated(**share) for _ in range(4))
    specs = [kube.running_pod(job)["spec"] for job in running]
    assert sorted((s["nodeName"], *s["containers"][0]["resources"]["limits"]) for s in specs) == [
        ("renamed", "nvidia.com/gpu.shared"),
        *[("sliced", "nvidia.com/gpu")] * 2,
    ]
    assert "VISIBLE_DEVICES" not in json.dumps(specs)
    assert kube.status(waiting) == "pending"


def test_a_root_servers_users_need_no_unix_account_and_volumes_are_mounted(kube):
    kube.kubelets.add_node("a")
    kube.start("--volumes", "datasets:/data:ro")
    token = kube.json("user", "add", "ada")["token"]
    body, as_ada = {"command": ["true"], "image": IMAGE}, {"Authorization": f"Bearer {token}"}
    job = kube.post("/api/v1/jobs", body, headers=as_ada)["job_id"]
    spec = eventually(lambda: kube.pods(job))[0]["spec"]
    claim, mount = spec["volumes"][1], spec["containers"][0]["volumeMounts"][1]
    assert claim["persistentVolumeClaim"] == {"claimName": "datasets"}
    assert mount == {"name": claim["name"], "mountPath": "/data", "readOnly": True}


def test_the_api_server_accepts_the_servers_own_manifests(plane):
    said = plane.kubectl("apply", "--dry-run=server", "-f", ROOT / "deploy" / "server.yaml")
    assert "deployment.apps/dibs created" in said
