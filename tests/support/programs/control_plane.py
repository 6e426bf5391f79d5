"""A real Kubernetes control plane, with the roles of deploy/, and its admin's view of it."""

import os
import ssl
import subprocess

import httpx
import yaml

from tests.support.lab import ROOT, eventually
from tests.support.ports import spare_port

K8S_UP = ROOT / "tests" / "tools" / "k8s-up"
NAMESPACE = "dibs-jobs"
NODES = "/api/v1/nodes"
PODS, SECRETS, SERVICES = (
    f"/api/v1/namespaces/{NAMESPACE}/{kind}" for kind in ("pods", "secrets", "services")
)
QUEUES = "/apis/scheduling.volcano.sh/v1beta1/queues"


class ControlPlane:
    def __init__(self, folder, **extra_flags):
        """`extra_flags` are k8s-up's variables."""
        self.folder = folder
        env = (
            os.environ | extra_flags | {"K8S_PORTS": " ".join(str(spare_port()) for _ in range(4))}
        )
        subprocess.run([K8S_UP, folder], env=env, check=True, stdout=subprocess.DEVNULL)
        self.admin_config = folder / "kubeconfig"
        config = yaml.safe_load(self.admin_config.read_text())
        self.http = httpx.Client(
            base_url=config["clusters"][0]["cluster"]["server"],
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            verify=ssl.create_default_context(cafile=folder / "tls.crt"),
            timeout=60,
            trust_env=False,
        )

    def deploy(self):
        """Afterwards, `kubeconfig` has the rights that deploy/ gives a server, and no others."""
        for name in ("rbac", "sync-queues", "queue-crd"):
            self.kubectl("apply", "-f", ROOT / "deploy" / f"{name}.yaml")
        account = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"
        eventually(lambda: self.http.get(account).is_success and self.http.get(QUEUES).is_success)
        self.kubeconfig = self.config_for(self.token_of("dibs", "dibs"), "dibs")

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def config_for(self, token, name):
        config = yaml.safe_load(self.admin_config.read_text())
        config["users"][0]["user"]["token"] = token
        (path := self.folder / f"{name}.kubeconfig").write_text(yaml.safe_dump(config))
        return path

    def kubectl(self, *args):
        return subprocess.check_output([self.folder / "kubectl", *args], text=True)

    def call(self, method, path, body=None, **params):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self.http.request(
            method, path, json=body, params=params, headers={"Content-Type": kind}
        )
        assert reply.is_success, reply.text
        return reply.json()

    def items(self, path, **params):
        return self.call("GET", path, **params)["items"]

    def add_node(self, name, gpus=4, model="NVIDIA-A100-SXM4-80GB", port=0, taints=(), **amounts):
        amounts = {"cpu": "16", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": gpus} | amounts
        labels = {"nvidia.com/gpu.product": model, "nvidia.com/gpu.memory": "81920"}
        status = {
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        self.call("POST", NODES, node)
        # A new Node is tainted not-ready, which its controller can take five seconds to lift.
        self.call("PATCH", f"{NODES}/{name}", {"spec": {"taints": list(taints)}})

    def kill_api(self):
        subprocess.run([K8S_UP, "--kill-api", self.folder], check=True)

    def start_api(self):
        subprocess.run([K8S_UP, "--start-api", self.folder], check=True)

    def close(self):
        self.http.close()
        subprocess.run([K8S_UP, "--down", self.folder], check=True)
