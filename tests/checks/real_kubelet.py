"""The part of `real-kubelet` that runs inside its namespaces."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import httpx

from tests.support.lab import Lab, eventually
from tests.support.programs.control_plane import NAMESPACE, NODES, PODS, SECRETS, ControlPlane
from tests.support.terminals import DETACH, UserTerminal

IMAGE = "registry.test/busybox:1"
_PROGRAMS = ("sh", "sleep", "cat", "ls", "env", "stty", "httpd", "ps", "sha256sum", "vi", "head")
SIDECAR = """
spec:
  containers:
    - name: job
    - name: sidecar
      image: registry.test/busybox:1
      command: [sh, -c, 'trap exit TERM; httpd -p 9000; while sleep 1; do :; done']
      env: [{name: WHERE, value: sidecar}]
"""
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
    layer = archive({"bin/busybox": program, "app/here": b""}, _PROGRAMS)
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


def check_exec(lab):
    job = lab.submit("sleep", 600, image=IMAGE, cwd="/bin", env={"WHERE": "job"}, gpus=1)
    script = 'echo "$WHERE $PWD $B"; echo oh >&2; exit 7'
    ran = lab.dibs("exec", job, "--env", "B=it's", "--", "sh", "-c", script, code=None)
    expect("exec", (ran.returncode, ran.stdout, ran.stderr), (7, "job /bin it's\n", "oh\n"))
    data = os.urandom(20_000_000)
    ran = lab.dibs("exec", "-i", job, "--", "cat", input=data, text=False, code=None)
    expect("20 MB through an exec", (ran.stdout == data, ran.stderr), (True, b""))
    expect(
        "exec of a missing program", lab.dibs("exec", job, "--", "no", code=None).returncode, 127
    )

    shell = UserTerminal(lab, "exec", "-i", job, size=(30, 90)).shows("/bin #")
    shell.type("stty size; sleep 777 & sleep 778\r").shows("30 90").type(DETACH).ends(129)

    def left():
        return re.findall("sleep 77.", lab.dibs("exec", job, "--", "ps").stdout)

    eventually(lambda: not left(), "the shell's commands to end")
    expect("what a shell of exec leaves behind", left(), [])
    waiting = lab.popen("exec", job, "--", "sh", "-c", "echo up; sleep 600")
    waiting.stdout.readline()
    lab.cancel(job)
    expect(
        "exec ends with its job",
        (waiting.wait(), waiting.stderr.read()),
        (137, "dibs: the job has ended\n"),
    )


def check_terminal(lab, start_server):
    run = ("run", "-i", "--image", IMAGE)
    asks = 'stty size; printf "name? "; read -r name; echo "hello $name"; exit 3'
    asked = UserTerminal(lab, *run, "--shell", asks, size=(30, 90)).shows("30 90", "name?")
    asked.type("ada\r").shows("hello ada").ends(3)
    expect("a terminal's first output, and its exit code", asked.process.returncode, 3)

    shell = UserTerminal(lab, *run, "--gpus", 1, "--grace", "5m").shows("/app #")
    job = lab.get("/api/v1/lookup", job="shell")["job_id"]
    shell.type("kept=$((6 * 7)); echo ear''lier; sleep 600\r").shows("earlier").type("\x03")
    shell.shows("^C").resize(40, 120)
    shell.type("sleep 1; stty size\r").shows("40 120")
    lab.kill()
    start_server()
    shell.shows("connected again").type("echo $kept\r").shows("\n42")
    shell.type("vi here\r").shows("here 0/0").type("iunsaved").shows("unsaved").type(DETACH).ends()
    lab.kill()
    start_server()
    shell = UserTerminal(lab, "attach", job).shows("unsaved").type("\x1b").shows("- here")
    shell.type(":q!\r").shows("/app #").type("echo $((kept + 1))\r").shows("\n43")
    expect("a shell and vi across two kills of the server", lab.status(job), "running")
    saves = "trap 'sleep 1; echo sa''ved; exit' TERM; echo wor''king; while sleep 0.1; do :; done"
    shell.type(f'sh -c "{saves}"\r').shows("working")
    began = time.monotonic()
    lab.cancel(job)
    shell.shows("\nsaved")
    lab.wait(job, "cancelled")
    expect("a shell's command saves, within its 5m of grace", time.monotonic() - began < 30, True)
    expect("a terminal's log", lab.log(job).count(b"\nearlier\n"), 1)

    lab.limits(detached_idle_timeout="4s")
    idle, busy = (
        lab.submit(*command, image=IMAGE, cwd=None, interactive=True, terminal=[24, 80])
        for command in (["sh"], ["sh", "-c", "while :; do :; done"])
    )
    detail = lab.wait(idle, "cancelled")["attempts"][0]["detail"]
    expect("a detached, idle shell", detail[:34], "stopped after 4s detached and idle")
    expect("a detached, busy one", lab.status(busy), "running")
    lab.cancel(busy)
    lab.limits(detached_idle_timeout="2h")
    limited = UserTerminal(lab, *run, "--time-limit", "10s").shows("reaches its time limit in")
    screen = limited.shows("reached its time limit of 10s").text
    expect("a terminal's time limit, with one screen", screen.count("BusyBox"), 1)


def check_piped_input(lab, start_server):
    data, run = os.urandom(20_000_000), ("run", "-i", "--image", IMAGE)
    ran = lab.dibs(*run, "--", "sha256sum", input=data, text=False)
    expect(
        "20 MB of piped input", ran.stdout[:64].decode() == hashlib.sha256(data).hexdigest(), True
    )
    ran = lab.dibs(*run, "--shell", "head -n1", input=b"line\n" * 4_000_000, text=False, code=None)
    expect("a job that leaves its input unread", (ran.returncode, ran.stdout), (0, b"line\n"))
    for size in (500_000, 20_000_000):
        ran = lab.dibs(*run, "--", "sleep", 3, input=bytes(size), text=False, code=None)
        expect(f"one that reads none of {size:,} bytes", ran.returncode, 0)

    cut = lab.popen(*run, "-n", "cut", "--", "cat", stdin=subprocess.PIPE)
    print("half", file=cut.stdin, flush=True)
    cut.stdout.readline()
    lab.kill()
    start_server()
    ended = lab.wait(lab.get("/api/v1/lookup", job="cut")["job_id"])
    found = ended["status"], ended["attempts"][0]["detail"], cut.wait() != 0
    expect(
        "input across a kill",
        found,
        ("failed", "lost: its input was cut short, since the server stopped", True),
    )


def check_ports(lab, start_server):
    def serve():
        script = "head -c 20000000 /dev/urandom >big; sha256sum big; exec httpd -f -p {port}"
        job = lab.submit("sh", "-c", script, image=IMAGE, cwd=None, port=True)
        url = re.search(r"http://localhost:\d+", lab.popen("forward", job).stdout.readline())[0]
        fetched = httpx.get(f"{url}/big", trust_env=False, timeout=60).content
        return job, hashlib.sha256(fetched).hexdigest().encode() == eventually(
            lambda: lab.log(job)
        )[:64]

    job, is_whole = serve()
    expect("20 MB through a forward", is_whole, True)
    lab.cancel(job)
    lab.kill()
    (template := lab.work / "template.yaml").write_text(SIDECAR)
    start_server("--pod-template", template)
    job, is_whole = serve()
    expect("the same beside a sidecar", is_whole, True)
    ran = lab.dibs("exec", job, "--", "sh", "-c", 'echo "${WHERE:-job}"; ps')
    expect("exec beside a sidecar", (ran.stdout.split()[0], "-p 9000" in ran.stdout), ("job", True))
    ran = lab.dibs("forward", job, 9000, code=None)
    expect("a sidecar's port", (ran.returncode, "is not the job's" in ran.stderr), (1, True))
    lab.cancel(job)


def main(work, programs):
    plane = ControlPlane(
        work / "plane", K8S_APISERVER_ARGS="--kubelet-preferred-address-types=InternalIP"
    )
    plane.deploy()
    lab = Lab(work / "lab")
    lab.env |= as_in_a_pod(plane)

    def start_server(*flags):
        lab.start("--namespace", NAMESPACE, "--pod-timeout", "5s", *flags, gpus=None)

    try:
        start_node(work, programs, plane)
        start_server()
        lab.limits(cpu_job_max_concurrent=None, cancel_settle_seconds=0)
        check(lab, plane, start_server)
        check_exec(lab)
        for check_more in (check_terminal, check_piped_input, check_ports):
            check_more(lab, start_server)
        expect("errors in the server's log", lab.server_output.count("Traceback"), 0)
    except AssertionError:
        print((work / "node.log").read_text()[-4000:], lab.server_output, file=sys.stderr)
        raise


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
