"""Stands in for the kubelets of all nodes. A Pod's command runs as a plain process of this machine.

It does what dibs can see of a kubelet: it resolves variables and Secrets, reports statuses, stops
deleted and overdue Pods with their grace, and serves stamped logs and the streams of
`pod_streams` to the API server.
"""

import base64
import json
import math
import os
import re
import signal
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, urlsplit

import httpx

from tests.support.fakes import pod_streams
from tests.support.programs.control_plane import NODES, PODS, SECRETS

IMAGE = "registry.test/tools:1"  # the only one that can be pulled


def _stamp(nanoseconds):
    second = datetime.fromtimestamp(nanoseconds // 10**9, UTC)
    return f"{second:%Y-%m-%dT%H:%M:%S}.{nanoseconds % 10**9:09d}Z"


class Kubelets:
    def __init__(self, plane, work):
        self.plane, self.work = plane, work
        self.pods = {}  # by name
        self.silent = set()  # nodes whose kubelet does nothing
        self.broken = set()  # nodes whose device plugin has failed
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Endpoints)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.folder / "tls.crt", plane.folder / "tls.key")
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.pods = self.pods
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def add_node(self, name, **options):
        self.plane.add_node(name, port=self._server.server_port, **options)

    def lose(self, name):
        """As the node controller marks a node that it has not heard from."""
        self.silent.add(name)
        unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        self.plane.call("PATCH", f"{NODES}/{name}/status", {"status": unknown})

    def send(self, method, path, body=None):
        """Until the API server takes it. None if the object is gone."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        while not self.closing.is_set():
            with suppress(httpx.TransportError):
                reply = self.plane.http.request(
                    method, path, json=body, headers={"Content-Type": kind}
                )
                if reply.is_success or reply.status_code == 404:
                    return reply.json() if reply.is_success else None
            self.closing.wait(0.1)
        return None

    def close(self):
        self.closing.set()
        for pod in list(self.pods.values()):
            pod.join()
        self._server.shutdown()
        self._server.server_close()

    def _watch(self):
        params = {"watch": "true", "timeoutSeconds": 10}
        while not self.closing.wait(0.05):
            with suppress(httpx.HTTPError), self.plane.http.stream("GET", PODS, params=params) as r:
                for line in r.raise_for_status().iter_lines():
                    event = json.loads(line)
                    if self.closing.is_set() or event["type"] == "ERROR":
                        break
                    self._see(event["object"], event["type"] == "DELETED")

    def _see(self, manifest, gone):
        name = manifest["metadata"]["name"]
        if name in self.pods:
            self.pods[name].manifest = manifest
            self.pods[name].gone = gone
        elif manifest["spec"].get("nodeName") and not gone:
            self.pods[name] = _Pod(self, manifest)
            self.pods[name].start()


class _Pod(threading.Thread):
    def __init__(self, kubelets, manifest):
        super().__init__(daemon=True)
        self.kubelets, self.manifest, self.gone = kubelets, manifest, False
        self.spec, self.container = manifest["spec"], manifest["spec"]["containers"][0]
        self.path = f"{PODS}/{manifest['metadata']['name']}"
        self.output = []  # pieces of lines, each with its time
        self.output_ended = False
        self.running = None  # its container, once that has started
        self.attached = []
        self._unfinished = {"stdout": b"", "stderr": b""}
        self._commands = []  # those that exec has started

    def run(self):
        if self.spec["nodeName"] in self.kubelets.broken:
            refusal = {"reason": "UnexpectedAdmissionError", "message": "no healthy devices"}
            self.kubelets.send(
                "PATCH", f"{self.path}/status", {"status": {"phase": "Failed", **refusal}}
            )
        elif self.container["image"] == IMAGE:
            self._run_container()
        else:
            message = f'failed to pull image "{self.container["image"]}": not found'
            self._report("Pending", {"waiting": {"reason": "ErrImagePull", "message": message}})
        self.output_ended = True
        self._wait(self._is_deleted)
        self.kubelets.send("DELETE", self.path, {"gracePeriodSeconds": 0})

    def _run_container(self):
        try:
            self.running = self._spawn()
        except OSError as error:
            end = {"exitCode": 128, "reason": "StartError", "message": str(error)}
            return self._report("Failed", {"terminated": end})
        process, readers = self.running.process, self.running.copy_output(self._take)
        deadline = time.monotonic() + self.spec.get("activeDeadlineSeconds", math.inf)
        self._report("Running", {"running": {}})
        self._wait(
            lambda: process.poll() is not None or self._is_deleted() or time.monotonic() > deadline
        )
        overdue = process.poll() is None and not self._is_deleted()
        hook = self.container.get("lifecycle", {}).get("preStop")
        if hook and process.poll() is None:
            stopping = self.run_beside(hook["exec"]["command"], stdin=False, tty=False)
            stopping.copy_output(lambda *_: None)
            with suppress(subprocess.TimeoutExpired):
                stopping.process.wait(self.spec["terminationGracePeriodSeconds"])
        process.terminate()
        grace = self.spec["terminationGracePeriodSeconds"]
        last = time.monotonic() + self.manifest["metadata"].get("deletionGracePeriodSeconds", grace)
        self._wait(lambda: process.poll() is not None or time.monotonic() > last)
        for each in (self.running, *self._commands):
            with suppress(ProcessLookupError):
                os.killpg(each.process.pid, signal.SIGKILL)
        code = process.wait()
        for reader in readers:
            reader.join()
        self.output_ended = True
        for remote in list(self.attached):
            remote.finish()
        end = {"exitCode": code if code >= 0 else 128 - code}
        end["reason"] = "Error" if code else "Completed"
        # A kubelet reads the last 4,096 bytes of the file.
        end["message"] = self._termination_file.read_bytes()[-4096:].decode(errors="replace")
        reason = {"reason": "DeadlineExceeded"} if overdue else {}
        return self._report(
            "Failed" if code or overdue else "Succeeded", {"terminated": end}, reason
        )

    def _spawn(self):
        env = {"PATH": os.environ["PATH"]}
        for variable in self.container.get("env", []):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                env[variable["name"]] = self._secret(source["name"], source["key"]).decode()
            else:
                env[variable["name"]] = _expand(variable.get("value", ""), env)
        # With no mounts of its own, the process is given the termination message's real path.
        self._termination_file = self.kubelets.work / f".{self.manifest['metadata']['name']}.end"
        self._termination_file.touch()
        mounted = self.container["terminationMessagePath"]
        env = {k: str(self._termination_file) if v == mounted else v for k, v in env.items()}
        command = [_expand(word, env) for word in self.container["command"]]
        mounts = {
            mount["name"]: mount["mountPath"] for mount in self.container.get("volumeMounts", [])
        }
        for volume in (volume for volume in self.spec.get("volumes", []) if "secret" in volume):
            # With no mounts of its own, the process is given the folder's real path.
            (folder := self.kubelets.work / self.manifest["metadata"]["name"]).mkdir()
            for item in volume["secret"]["items"]:
                content = self._secret(volume["secret"]["secretName"], item["key"])
                (folder / item["path"]).write_bytes(content)
            command = [word.replace(mounts[volume["name"]], str(folder)) for word in command]
        self._options = {"env": env, "cwd": self.container.get("workingDir", self.kubelets.work)}
        if self._has_own_mounts:
            command = ["unshare", "--mount", *command]
        stdin, tty = (self.container.get(key, False) for key in ("stdin", "tty"))
        return pod_streams.Container(command, stdin, tty, **self._options)

    @property
    def _has_own_mounts(self):
        """Whether dibs looks for its processes, which it tells from others by their mounts."""
        return bool(self.spec.get("hostNetwork") or self.container.get("stdin"))

    def run_beside(self, command, stdin, tty):
        if self._has_own_mounts:
            command = ["nsenter", "--mount", f"--target={self.running.process.pid}", *command]
        self._commands.append(
            started := pod_streams.Container(command, stdin, tty, **self._options)
        )
        return started

    def _secret(self, name, key):
        if (secret := self.kubelets.send("GET", f"{SECRETS}/{name}")) is None:
            raise FileNotFoundError(f'secret "{name}" not found')
        return base64.b64decode(secret["data"][key])

    def _take(self, name, piece):
        """Passes output on, and logs it as containerd does: by lines, and without a last CR."""
        *lines, rest = (self._unfinished[name] + piece).split(b"\n")
        pieces = [line.removesuffix(b"\r") + b"\n" for line in lines]
        if rest and (not piece or len(rest) >= 16384):
            pieces, rest = [*pieces, rest], b""
        self._unfinished[name] = rest
        self.output += [(time.time_ns(), each) for each in pieces]
        for remote in list(self.attached):
            remote.send(name, piece)

    def _is_deleted(self):
        return self.gone or "deletionTimestamp" in self.manifest["metadata"]

    def _wait(self, condition):
        silent, closing = self.kubelets.silent, self.kubelets.closing
        while (self.spec["nodeName"] in silent or not condition()) and not closing.wait(0.02):
            pass

    def _report(self, phase, state, more=None):
        container = {"name": self.container["name"], "image": self.container["image"]}
        container |= {"state": state, "imageID": "", "ready": False, "restartCount": 0}
        status = {"phase": phase, "containerStatuses": [container], **(more or {})}
        self.kubelets.send("PATCH", f"{self.path}/status", {"status": status})


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


class _Endpoints(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        _, kind, _, name, *container = url.path.split("/")
        query, pod = dict(parse_qsl(url.query)), self.server.pods.get(name)
        if pod is None:
            return self.send_error(404)
        if kind == "containerLogs":
            return self._send_log(pod, query)
        if pod.running is None or pod.output_ended or container not in ([], ["job"]):
            return self.send_error(500, explain=f"container not found ({container})")
        if kind == "portForward":
            return pod_streams.forward_port(self, int(query["port"]))
        if kind == "attach" and ("tty" in query) != pod.running.tty:
            return self.send_error(500, explain="tty does not match the container's")
        remote = pod_streams.RemoteCommand(self, query)
        if kind == "attach":
            return pod_streams.attach(remote, pod)
        command = parse_qs(url.query, keep_blank_values=True)["command"]
        return pod_streams.run_command(remote, lambda *io: pod.run_beside(command, *io))

    do_POST = do_GET

    def _send_log(self, pod, query):
        self.send_response(200)
        self.end_headers()
        since = datetime.fromisoformat(query.get("sinceTime", "1970-01-01T00:00:00Z")).timestamp()
        sent = max(0, len(pod.output) - int(query.get("tailLines", len(pod.output))))
        new_line = True
        with suppress(OSError):
            while True:
                last_round = pod.output_ended or query.get("follow") != "true"
                for at, piece in pod.output[sent:]:
                    stamped = new_line and query.get("timestamps") == "true"
                    if at >= since * 10**9:
                        self.wfile.write(f"{_stamp(at)} ".encode() * stamped + piece)
                    sent, new_line = sent + 1, piece.endswith(b"\n")
                if last_round:
                    break
                time.sleep(0.02)

    def log_message(self, *_):
        pass
