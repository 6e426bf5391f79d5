"""What a Pod template may not say, because dibs relies on it or could not honour it."""

from collections.abc import Iterator, Mapping

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.node_selection import OPERATORS, REQUIRED
from dibs.backends.kubernetes.options import WITHOUT_LIMIT
from dibs.manifests.documents import Field
from dibs.model.backend_messages import CHOOSES_GPUS
from dibs.model.text import quote
from dibs.model.units import parse_quantity

_BY_OTHER_PODS = "dibs chooses a job's node, and does not look at the Pods on it"
_UNCOUNTED = (
    "dibs would give that room to other jobs; jobs ask with --gpus, --cpus, --memory and "
    "--resource, and a template may state only limits on cpu, memory and ephemeral-storage"
)
_SEES_ALL_GPUS = "the job could then use GPUs that it was not given"
_ENDS_ONCE = "dibs itself runs a job again"
_ONE_PORT = "two jobs on one node would need the same port"

# Each path, with why it is refused. A `*` stands for every item of a list.
_POD_FIELDS = {
    "metadata.namespace": "the server's --namespace chooses it",
    "metadata.finalizers": "dibs deletes a Pod when its job has ended",
    "metadata.ownerReferences": "dibs deletes a Pod when its job has ended",
    "spec.nodeName": "dibs chooses a job's node; narrow its choice with nodeSelector",
    "spec.activeDeadlineSeconds": "a job's --time-limit sets it",
    "spec.terminationGracePeriodSeconds": "a job's --grace sets it",
    "spec.hostname": "a gang's replicas find each other by it",
    "spec.hostnameOverride": "a gang's replicas find each other by their hostnames",
    "spec.subdomain": "a gang's replicas find each other by it",
    "spec.schedulingGates": "a job would hold its GPUs while its Pod waited",
    "spec.resources": _UNCOUNTED,
    "spec.overhead": _UNCOUNTED,
    "spec.resourceClaims": "dibs does not count the devices that claims take",
    f"spec.affinity.podAffinity.{REQUIRED}": _BY_OTHER_PODS,
    f"spec.affinity.podAntiAffinity.{REQUIRED}": _BY_OTHER_PODS,
    "spec.containers.*.ports.*.hostPort": _ONE_PORT,
    "spec.initContainers.*.ports.*.hostPort": _ONE_PORT,
}
_JOB_FIELDS = {
    "image": "a job's --image, or the setting default_image, chooses it",
    "command": "each job has its own",
    "args": "each job has its own command",
    "restartPolicy": _ENDS_ONCE,
    "restartPolicyRules": _ENDS_ONCE,
    "lifecycle.stopSignal": "a job's --stop-signal sets it",
}
# These fields are refused only where they differ from what dibs needs.
_POD_WORDS = {
    "spec.restartPolicy": ("Never", _ENDS_ONCE),
    "spec.os.name": ("linux", "jobs are stopped by signals"),
    "spec.topologySpreadConstraints.*.whenUnsatisfiable": ("ScheduleAnyway", _BY_OTHER_PODS),
}
_POD_SWITCHES = {
    "spec.shareProcessNamespace": (True, "as process 1, a command would ignore its stop signal"),
    "spec.hostPID": (False, "a job could then signal other jobs"),
}
_JOB_SWITCHES = {"tty": (False, "a terminal would rewrite the job's output")}


def check_template(pod: Field) -> None:
    """Raises Invalid, with the line, if a well-typed template breaks one of these rules."""
    _check_fields(pod, _POD_FIELDS, _POD_SWITCHES)
    for path, (needed, why) in _POD_WORDS.items():
        for field in _at(pod, path):
            if field.text() != needed:
                raise field.error(f"{field.key} must be {needed}: {why}")
    _check_names(pod)
    _check_containers(pod)
    for field in _at(pod, f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms.*"):
        for operator in (
            *_at(field, "matchExpressions.*.operator"),
            *_at(field, "matchFields.*.operator"),
        ):
            if operator.text() not in OPERATORS:
                raise operator.error(f"operator must be one of {', '.join(OPERATORS)}")


def _check_fields(
    parent: Field, refused: Mapping[str, str], switches: Mapping[str, tuple[bool, str]]
) -> None:
    for path, why in refused.items():
        for field in _at(parent, path):
            if field.value:  # kubectl prints `resources: {}`
                raise field.error(f"a template cannot set {field.key}: {why}")
    for path, (needed, why) in switches.items():
        for field in _at(parent, path):
            if field.switch() != needed:
                raise field.error(f"{field.key} must be {str(needed).lower()}: {why}")


def _check_names(pod: Field) -> None:
    for entries in (*_at(pod, "metadata.labels"), *_at(pod, "metadata.annotations")):
        for key, field in entries.mapping().items():
            if key.startswith("dibs/"):
                raise field.error(f"{quote(key)} is dibs's own, as is all that begins with dibs/")
    for name in _at(pod, "spec.volumes.*.name"):
        if name.text().startswith("dibs-"):
            raise name.error("volumes whose names begin with dibs- are dibs's own")


def _check_containers(pod: Field) -> None:
    containers = {c.mapping()["name"].text(): c for c in _at(pod, "spec.containers.*")}
    if containers and names.CONTAINER not in containers:
        name, first = next(iter(containers.items()))
        raise first.error(
            f"the job's container is called {names.CONTAINER}, not {quote(name)}; if this one is "
            f"a sidecar, list `- name: {names.CONTAINER}` beside it"
        )
    seen = set[str]()
    on_host = any(field.switch() for field in _at(pod, "spec.hostNetwork"))
    for container in (*_at(pod, "spec.containers.*"), *_at(pod, "spec.initContainers.*")):
        fields = container.mapping()
        if (name := fields["name"].text()) in seen or (name == names.CONTAINER and not containers):
            raise container.error(f"two containers would be called {quote(name)}")
        seen.add(name)
        if on_host:
            _check_fields(container, {"ports": _ONE_PORT}, {})
        _check_resources(container)
        _check_gpu_access(container)
        if name == names.CONTAINER:
            _check_job(container)
        elif "image" not in fields:
            raise container.error(f"the container {quote(name)} needs its image")


def _check_job(job: Field) -> None:
    _check_fields(job, _JOB_FIELDS, _JOB_SWITCHES)
    for path in _at(job, "volumeMounts.*.mountPath"):
        if f"{path.text()}/".startswith("/dibs/"):
            raise path.error("a template cannot mount under /dibs: a job's config goes there")


def _check_gpu_access(container: Field) -> None:
    """Refuses access to all GPUs. This holds for a sidecar too, whose processes the job shares."""
    _check_fields(container, {}, {"securityContext.privileged": (False, _SEES_ALL_GPUS)})
    for name in _at(container, "env.*.name"):
        if CHOOSES_GPUS.fullmatch(name.text()):
            raise name.error(f"a template cannot set {name.text()}: {_SEES_ALL_GPUS}")


def _check_resources(container: Field) -> None:
    for amounts in (*_at(container, "resources.requests"), *_at(container, "resources.limits")):
        for resource, field in amounts.mapping().items():
            text = field.text()
            with field.blamed():
                amount = parse_quantity(text)
            # Kubernetes requests as much of any other resource as its limit says.
            if resource not in WITHOUT_LIMIT or (amount and amounts.key == "requests"):
                raise field.error(f"a template cannot ask for {quote(resource)}: {_UNCOUNTED}")


def _at(field: Field, path: str) -> Iterator[Field]:
    """Yields the fields at a dotted path, in which `*` stands for every item of a list."""
    step, _, rest = path.partition(".")
    if step == "*":
        found = field.items()
    else:
        found = [entry for key, entry in field.mapping().items() if key == step]
    for each in found:
        yield from _at(each, rest) if rest else [each]
