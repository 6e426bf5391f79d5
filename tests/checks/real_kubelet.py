"""The part of `real-kubelet` that runs inside its namespaces."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.lab import Lab, eventually
from tests.support.programs.control_plane import NAMESPACE, NODES, PODS, SECRETS, ControlPlane

IMAGE = "registry.test/busybox:1"
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
containerd.snapshotter = "native"
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "{work}/cni"
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.201.0.0/24"}}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"memory.available": "10Mi"},
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
}


def archive(files, links=()):
    with tarfile.open(fileobj=(raw := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name in links:
            entry = tarfile.TarInfo(f"bin/{name}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(entry)
    return raw.getvalue()


def busybox_image():
    """It is the sandbox's image too, hence its command."""
    program = Path(shutil.which("busybox")).read_bytes()
    layer = archive({"bin/busybox": program, "app/here": b""}, ("sh", "sleep", "cat", "ls"))
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Cmd": ["sleep", "86400"], "Env": ["PATH=/bin"], "WorkingDir": "/app"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    texts = {"config.json": config, "manifest.json": manifest}
    return archive({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in texts.items()})


def start_node(work, programs, plane):
    (work / "cni").mkdir()
    (work / "cni" / "pods.conflist").write_text(json.dumps(NETWORK))
    (work / "containerd.toml").write_text(CONTAINERD.format(image=IMAGE, work=work))
    (work / "kubelet.json").write_text(json.dumps(KUBELET))
    with open(work / "node.log", "w") as log:
        subprocess.Popen(["containerd", "--config", work / "containerd.toml"], stderr=log)
        eventually(Path("/run/containerd/containerd.sock").exists, "containerd")
        load = ["ctr", "--namespace", "k8s.io", "images", "import", "--snapshotter", "native", "-"]
        subprocess.run(load, input=busybox_image(), stdout=log, check=True)
        flags = ["--config", work / "kubelet.json", "--kubeconfig", plane.admin_config]
        subprocess.Popen([programs / "kubelet", *flags, "--node-ip", "10.200.0.1"], stderr=log)
    eventually(lambda: any(not n["spec"].get("taints") for n in plane.items(NODES)), "the node")
    gpus = {"nvidia.com/gpu": "2"}
    plane.call("PATCH", f"{NODES}/box/status", {"status": {"capacity": gpus, "allocatable": gpus}})


def as_in_a_pod(plane):
    """Lays out the service account as a kubelet does, and returns the variables that go with it."""
    (folder := Path("/var/run/secrets/kubernetes.io/serviceaccount")).mkdir(parents=True)
    (folder / "token").write_text(plane.token_of("dibs", "dibs"))
    (folder / "namespace").write_text("dibs")
    shutil.copy(plane.folder / "tls.crt", folder / "ca.crt")
    url = plane.http.base_url
    return {"KUBERNETES_SERVICE_HOST": url.host, "KUBERNETES_SERVICE_PORT": str(url.port)}


def expect(what, found, wanted):
    assert found == wanted, f"{what}: {found!r}, not {wanted!r}"
    print(f"ok: {what}: {found!r}", flush=True)


def check(lab, plane, start_server):
    script = r"""printf '%s $(HOME) \r\377\n' "$A $PWD"; ls /var/run/secrets 2>&-; exit 7"""
    options = ("--image", IMAGE, "--gpus", 1, "--env", "A=$(B)", "--shell", script)
    ran = lab.dibs("run", *options, code=None, text=False)
    expect("dibs run", (ran.returncode, ran.stdout), (7, b"$(B) /app $(HOME) \r\xff\n"))

    lab.write_config("train", {"command": ["cat", "{dir}/config.env"]}, config_env="A=1\n")
    expect("a config's files", lab.dibs("run", "train", "--image", IMAGE).stdout, "A=1\n")

    def submit(*command, image=IMAGE, **options):
        return lab.submit(*command, image=image, cwd=None, **options)

    counts = "while :; do echo $((n += 1)); sleep 0.01; done"
    job = submit("sh", "-c", f"trap 'sleep 1; echo saved $n; exit' TERM; {counts}")
    eventually(lambda: lab.log(job))
    lab.kill()
    start_server()
    before = lab.log(job)
    eventually(lambda: lab.log(job) != before)
    lab.cancel(job)
    lab.wait(job, "cancelled")
    *numbers, last = lab.log(job).decode().splitlines()
    whole = numbers == [str(n + 1) for n in range(len(numbers))]
    expect("a log across a restart and a cancel", (whole, last), (True, f"saved {len(numbers)}"))

    late, misspelt = submit("sleep", 600, time_limit=5), submit("pyhton")
    unpullable, deleted = submit("ls", image="registry.test/none:1"), submit("sh", "-c", counts)
    eventually(lambda: lab.log(deleted))
    plane.call("DELETE", PODS, labelSelector=f"dibs/job={deleted}")
    for what, job, outcome, cause in (
        ("a deleted Pod", deleted, "lost", "deleted by someone else"),
        ("a time limit", late, "timed_out", "time limit of 5s"),
        ("a missing program", misspelt, "launch_failed", "executable file not found"),
        ("an unpullable image", unpullable, "launch_failed", "its image cannot be pulled"),
    ):
        first = eventually(lambda j=job: [a for a in lab.job(j)["attempts"] if a["outcome"]])[0]
        shown = cause if cause in first["detail"] else first["detail"]
        expect(what, (first["outcome"], shown), (outcome, cause))
    lab.cancel(deleted)
    eventually(lambda: not plane.items(PODS) + plane.items(SECRETS), "the Pods to go")


def main(work, programs):
    plane = ControlPlane(
        work / "plane", K8S_APISERVER_ARGS="--kubelet-preferred-address-types=InternalIP"
    )
    plane.deploy()
    lab = Lab(work / "lab")
    lab.env |= as_in_a_pod(plane)

    def start_server():
        lab.start("--namespace", NAMESPACE, "--pod-timeout", "5s", gpus=None)

    try:
        start_node(work, programs, plane)
        start_server()
        lab.limits(cpu_job_max_concurrent=None, cancel_settle_seconds=0)
        check(lab, plane, start_server)
    except AssertionError:
        print((work / "node.log").read_text()[-4000:], lab.server_output, file=sys.stderr)
        raise


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
