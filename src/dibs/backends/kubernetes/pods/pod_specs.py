"""The Pod, the Secret and the Service that a launch becomes, and which of its mounts last."""

import base64
import math
import os
from collections import Counter
from collections.abc import Mapping

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.nodes import REQUIRED
from dibs.backends.kubernetes.options import WITHOUT_LIMIT, ClusterOptions, Manifest, Toleration
from dibs.backends.kubernetes.pods import terminal_scripts
from dibs.backends.kubernetes.pods.results import RESULT_PATH
from dibs.backends.kubernetes.template import apply_template
from dibs.model.backend_messages import Launch, PodOptions
from dibs.model.resources import MEMORY, gpu_resource
from dibs.model.units import UNIT, format_quantity, parse_quantity

# No controller would make a Pod again, and its work so far would be lost. So whatever moves Pods
# to tidy up a cluster is asked to leave it alone.
_DO_NOT_MOVE = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
    "descheduler.alpha.kubernetes.io/prefer-no-eviction": "true",
}
# A container's own /dev/shm has 64 MiB, too little for PyTorch's data loaders.
_SHM = {"name": "dibs-shm", "mountPath": "/dev/shm"}
# What a Pod template may override.
_DEFAULTS: Manifest = {
    "metadata": {"annotations": _DO_NOT_MOVE},
    "spec": {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [{"name": names.CONTAINER, "volumeMounts": [_SHM]}],
        "volumes": [{"name": _SHM["name"], "emptyDir": {"medium": "Memory"}}],
    },
}
# These kinds end with the Pod, or cannot be written. A volume with no source is an emptyDir.
_EPHEMERAL = frozenset(
    {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image", "gitRepo"}
)


def manifests_for(
    launch: Launch,
    options: ClusterOptions,
    installation: str,
    offered: Mapping[str, str],
    restore: str | None = None,
) -> dict[str, Manifest]:
    """Returns a launch's manifests by kind, in the order to create them.

    `offered` has the node's own name for each resource.
    """
    ref, container = launch.ref, launch.container
    assert container is not None
    name = names.name_of(ref)
    labels = {
        names.INSTALLATION: installation,
        names.JOB: ref.job_id,
        names.ATTEMPT: str(ref.number),
        names.RANK: str(ref.rank),
    }
    if restore:
        labels[names.RESTORE] = restore
    metadata, found = {"name": name, "labels": labels}, {}
    if secrets := _secret_data(launch):
        found["secrets"] = {"metadata": metadata, "immutable": True, "data": secrets}
    spec = _pod_spec(launch, container, options, offered)
    if container.leader:
        labels[names.GANG] = spec["subdomain"] = names.name_of(container.leader)
        spec["hostname"] = name
    if container.leader == ref:
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
        selector = {key: labels[key] for key in (names.INSTALLATION, names.GANG)}
        found["services"] = {"metadata": metadata, "spec": headless | {"selector": selector}}
    annotations = {names.GPUS: ",".join(str(device.index) for device in launch.devices)}
    if launch.options.interactive:
        annotations |= _connect_input(spec["containers"][0], launch, options)
    pod = {"metadata": metadata | {"annotations": annotations}, "spec": spec}
    return found | {"pods": apply_template(_DEFAULTS, options.pod_template, pod)}


def _pod_spec(
    launch: Launch, container: PodOptions, options: ClusterOptions, offered: Mapping[str, str]
) -> Manifest:
    volumes = _volumes(launch, options)
    job: Manifest = {
        "name": names.CONTAINER,
        "image": container.image,
        "command": [_literal(word) for word in launch.command],
        "env": _variables(launch, container),
        "terminationMessagePath": RESULT_PATH,
        "terminationMessagePolicy": "File",
        "resources": _resources(launch, container, offered),
        "volumeMounts": [{"name": name, **mount} for name, (_, mount) in volumes.items()],
    }
    # The Node is chosen by its name, which its hostname label need not equal.
    on_node = {"key": "metadata.name", "operator": "In", "values": [launch.ref.node]}
    required = {"nodeSelectorTerms": [{"matchFields": [on_node]}]}
    spec: Manifest = {
        "restartPolicy": "Never",
        "containers": [job],
        "volumes": [{"name": name, **source} for name, (source, _) in volumes.items()],
        "affinity": {"nodeAffinity": {REQUIRED: required}},
        "tolerations": [_toleration(each) for each in options.tolerations],
        # Otherwise the command is process 1, which ignores any signal that it has no handler for.
        "shareProcessNamespace": True,
        # Every deletion takes this grace, and 0 would make it a forced one.
        "terminationGracePeriodSeconds": max(1, math.ceil(launch.options.grace)),
    }
    # A template's lower limit is an admin's cap, which no job may raise.
    if launch.enforce_memory and (launch.memory or 0) <= _memory_cap(options):
        job["resources"]["limits"][MEMORY] = job["resources"]["requests"][MEMORY]
    if launch.cwd:
        job["workingDir"] = launch.cwd
    if launch.options.time_limit:
        spec["activeDeadlineSeconds"] = math.ceil(launch.options.time_limit)
    if launch.options.stop_signal != "SIGTERM":
        job["lifecycle"], spec["os"] = {"stopSignal": launch.options.stop_signal}, {"name": "linux"}
    return spec


def _connect_input(job: Manifest, launch: Launch, options: ClusterOptions) -> dict[str, str]:
    """Gives the container a terminal or a pipe, and returns the annotations that say so."""
    size = launch.options.terminal
    # Only with stdinOnce does a pipe ever end.
    job |= {"stdin": True, "stdinOnce": not size, "tty": bool(size)}
    if size:
        job["command"] = ["sh", "-c", _literal(terminal_scripts.START), "dibs", *job["command"]]
        if "preStop" not in _template_of_job(options).get("lifecycle", {}):
            stop_signal = launch.options.stop_signal.removeprefix("SIG")
            hook = {"exec": {"command": ["sh", "-c", terminal_scripts.STOP, "dibs", stop_signal]}}
            job.setdefault("lifecycle", {})["preStop"] = hook
    stated = {names.INPUT: "{},{}".format(*size) if size else names.PIPE}
    if launch.idle_timeout:
        stated[names.IDLE_TIMEOUT] = str(launch.idle_timeout)
    return stated


def _template_of_job(options: ClusterOptions) -> Manifest:
    containers = options.pod_template.spec.get("containers", ())
    return next((each for each in containers if each["name"] == names.CONTAINER), {})


def _secret_data(launch: Launch) -> dict[str, str]:
    """Returns the variables and files under numbered keys, since not every name is a legal key."""
    parts = {"env": launch.env.values(), "file": launch.files.values()}
    return {
        f"{kind}.{nth}": base64.b64encode(text.encode()).decode()
        for kind, texts in parts.items()
        for nth, text in enumerate(texts)
    }


def _variables(launch: Launch, container: PodOptions) -> list[Manifest]:
    secret = names.name_of(launch.ref)
    hidden = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": f"env.{nth}"}}}
        for nth, name in enumerate(launch.env)
    ]
    plain = container.open_env | {"DIBS_RESULT": RESULT_PATH}
    return [*hidden, *({"name": k, "value": _literal(v)} for k, v in plain.items())]


def _resources(launch: Launch, container: PodOptions, offered: Mapping[str, str]) -> Manifest:
    requests = {offered.get(name, name): format_quantity(n) for name, n in container.resources}
    gpus = Counter(gpu_resource(device.vendor) for device in launch.devices)
    requests |= {name: str(count) for name, count in gpus.items()}
    limits = {name: amount for name, amount in requests.items() if name not in WITHOUT_LIMIT}
    return {"requests": requests, "limits": limits}


def _memory_cap(options: ClusterOptions) -> float:
    """Returns the Pod template's limit on the job's memory, in bytes."""
    limits = _template_of_job(options).get("resources", {}).get("limits", {})
    return parse_quantity(limits[MEMORY]) / UNIT if MEMORY in limits else math.inf


def _volumes(launch: Launch, options: ClusterOptions) -> dict[str, tuple[Manifest, Manifest]]:
    """Returns the source and the mount of each of dibs's own volumes, by name."""
    found: dict[str, tuple[Manifest, Manifest]] = {}
    for nth, volume in enumerate(options.volumes):
        mount = {"mountPath": volume.path, "readOnly": volume.read_only}
        found[f"dibs-claim-{nth}"] = {"persistentVolumeClaim": {"claimName": volume.claim}}, mount
    if paths := list(launch.files):
        items = [{"key": f"file.{nth}", "path": os.path.basename(p)} for nth, p in enumerate(paths)]
        secret: Manifest = {"secretName": names.name_of(launch.ref), "items": items}
        if launch.script:
            secret["defaultMode"] = 0o555
        found["dibs-config"] = {"secret": secret}, {"mountPath": os.path.dirname(paths[0])}
    return found


def _toleration(toleration: Toleration) -> Manifest:
    value = {"value": toleration.value} if toleration.value else {"operator": "Exists"}
    return {"key": toleration.key, "effect": toleration.effect or "", **value}


def _literal(text: str) -> str:
    """Escapes each $, since the kubelet would replace $(NAME), and read $$ as $."""
    return text.replace("$", "$$")


def lasting_paths(options: ClusterOptions) -> tuple[str, ...]:
    """Returns the writable mounts of `--volumes`, and those of the template's lasting volumes."""
    spec = options.pod_template.spec
    lasting = {
        volume["name"]
        for volume in spec.get("volumes", ())
        for kind, source in volume.items()
        if kind != "name" and kind not in _EPHEMERAL and not source.get("readOnly")
    }
    mounts = {
        mount["mountPath"]: mount["name"] in lasting and not mount.get("readOnly")
        for mount in _template_of_job(options).get("volumeMounts", ())
    }
    mounts |= {volume.path: not volume.read_only for volume in options.volumes}
    return tuple(path for path, lasts in mounts.items() if lasts)
