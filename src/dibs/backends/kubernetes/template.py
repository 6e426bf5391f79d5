"""A site's Pod template: reading it, checking it, and laying a job's Pod over it.

Kubernetes' own schema, as lightkube ships it, says which fields exist and what type each has.
A template may not change what dibs relies on, nor ask for what dibs could not honour.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from lightkube.models.core_v1 import PodTemplateSpec
from msgspec import Struct, structs

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.nodes import OPERATORS, REQUIRED, required_terms
from dibs.backends.kubernetes.options import WITHOUT_LIMIT, Manifest, PodTemplate
from dibs.manifests.documents import Field, read_documents
from dibs.model.backend_messages import CHOOSES_GPUS
from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.model.units import parse_quantity

_WRAPPING = ("apiVersion", "kind", "metadata", "spec", "template", "status")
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
_JOB_SWITCHES = {"tty": (False, "`dibs run -i` gives a terminal to the jobs that want one")}


_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


def read_pod_template(text: str, source: str) -> PodTemplate:
    """Reads a Pod, a PodTemplate, or just `metadata` and `spec`."""
    documents = read_documents(text, source)
    if len(documents) != 1:
        raise Invalid(f"{source} must hold one Pod template, and holds {len(documents)} documents")
    pod = _unwrapped(documents[0])
    manifest = _typed(pod, PodTemplateSpec)
    check_template(pod)
    stated = manifest.get("metadata", {})
    metadata = {key: stated[key] for key in ("labels", "annotations") if key in stated}
    return PodTemplate(source, metadata, manifest.get("spec", {}))


def _unwrapped(document: Field) -> Field:
    """The document's `metadata` and `spec`, or those of its `template`."""
    document.key = "a Pod template"
    spec_fields = _fields_of(_without_none(_fields_of(PodTemplateSpec)["spec"].type))
    for key, field in document.mapping().items():
        if key in spec_fields:
            raise field.error(f"{key} is misplaced; it belongs under spec")
    fields = document.mapping(_WRAPPING)
    if "kind" in fields and (kind := fields["kind"].text().strip()) not in ("Pod", "PodTemplate"):
        raise fields["kind"].error(f"kind must be Pod or PodTemplate, not {quote(kind)}")
    if "template" in fields and "spec" in fields:
        raise fields["spec"].error("spec is misplaced; it belongs under template")
    if "template" in fields:
        return fields["template"]
    document.value = {key: fields[key] for key in ("metadata", "spec") if key in fields}
    return document


def _typed(field: Field, kind: Any) -> Any:
    """Converts a field to the type that Kubernetes' schema gives it, or raises Invalid."""
    kind = _without_none(kind)
    if get_origin(kind) is list:
        return [_typed(item, get_args(kind)[0]) for item in field.items()]
    if kind is dict:
        return field.texts()
    if kind is bool:
        return field.switch()
    if kind is int:
        # Kubernetes reads YAML 1.1, in which a file's mode of 0440 is octal.
        if octal := re.fullmatch("0o?([0-7]{1,11})", field.text()):
            return int(octal[1], 8)
        return field.whole(-(2**63), 2**63 - 1)
    if isinstance(kind, type) and issubclass(kind, Struct):
        return _typed_object(field, kind)
    if int in get_args(kind):  # a port, by number or by name
        field.text()
        return field.plain()
    return field.text()


def _typed_object(field: Field, kind: type[Struct]) -> Manifest:
    known = _fields_of(kind)
    entries = field.mapping(known)
    for key, declared in known.items():
        if declared.required and key not in entries and key != "containers":  # dibs adds one
            raise field.error(f"{field.key} needs its {key}")
    return {key: _typed(entry, known[key].type) for key, entry in entries.items()}


def _fields_of(kind: type[Struct]) -> dict[str, structs.FieldInfo]:
    return {declared.encode_name: declared for declared in structs.fields(kind)}


def _without_none(kind: Any) -> Any:
    choices = get_args(kind)
    return choices[0] if len(choices) == 2 and choices[1] is type(None) else kind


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
        for operator in _at(field, "matchExpressions.*.operator", "matchFields.*.operator"):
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
    for entries in _at(pod, "metadata.labels", "metadata.annotations"):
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
    for container in _at(pod, "spec.containers.*", "spec.initContainers.*"):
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
    for amounts in _at(container, "resources.requests", "resources.limits"):
        for resource, field in amounts.mapping().items():
            text = field.text()
            with field.blamed():
                amount = parse_quantity(text)
            # Kubernetes requests as much of any other resource as its limit says.
            if resource not in WITHOUT_LIMIT or (amount and amounts.key == "requests"):
                raise field.error(f"a template cannot ask for {quote(resource)}: {_UNCOUNTED}")


def _at(field: Field, *paths: str) -> Iterator[Field]:
    """Yields the fields at each dotted path, in which `*` stands for every item of a list."""
    for path in paths:
        step, _, rest = path.partition(".")
        if step == "*":
            found = field.items()
        else:
            found = [entry for key, entry in field.mapping().items() if key == step]
        for each in found:
            yield from _at(each, rest) if rest else [each]


def apply_template(defaults: Manifest, template: PodTemplate, pod: Manifest) -> Manifest:
    """Returns the Pod to create: `pod` over the template, and the template over `defaults`."""
    site = _merge(defaults, {"metadata": template.metadata, "spec": template.spec})
    merged: Manifest = _merge(site, pod)
    spec = merged["spec"]
    if terms := required_terms(template.spec):
        # A Node has to match only one term, so each of the site's must name the chosen node.
        (chosen,) = required_terms(pod["spec"])
        spec["affinity"]["nodeAffinity"][REQUIRED] = {
            "nodeSelectorTerms": [_merge(term, chosen) for term in terms]
        }
    for key in spec.keys() & {"containers", "initContainers"}:
        spec[key] = [_requesting_only_what_is_stated(container) for container in spec[key]]
    return merged


def _merge(under: Any, over: Any, key: str = "") -> Any:
    """Returns `over` merged into `under`, as by a strategic merge patch, and changes neither."""
    if isinstance(under, dict):
        return under | {
            name: _merge(under[name], value, name) if name in under else value
            for name, value in over.items()
        }
    if not isinstance(under, list):
        return over
    if (by := _MERGE_KEYS.get(key)) is None:
        return under + over
    below, above = ({item[by]: item for item in items} for items in (under, over))
    if key == "env":  # $(NAME) can refer only to an earlier variable
        return over + [item for item in under if item[by] not in above]
    if key == "containers":
        above = {name: _merge(below.get(name, {}), item) for name, item in above.items()}
    # Any other item is replaced whole, since a volume can have only one source.
    return list((below | above).values())


def _requesting_only_what_is_stated(container: Manifest) -> Manifest:
    """Requests 0 where only a limit is stated, or Kubernetes would request that much, uncounted."""
    limits = container.get("resources", {}).get("limits", {})
    if nothing := {name: "0" for name in WITHOUT_LIMIT if name in limits}:
        return dict(_merge({"resources": {"requests": nothing}}, container))
    return container
