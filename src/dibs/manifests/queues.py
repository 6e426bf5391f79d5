"""Reads a file of manifests into queues, and writes a queue as a manifest."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from msgspec.structs import replace

from dibs.manifests.documents import Field, read_documents
from dibs.manifests.spec import SPEC_FIELDS, read_spec, write_spec
from dibs.model.errors import Invalid
from dibs.model.people import check_handle
from dibs.model.queue import Queue
from dibs.model.size_limits import MAX_QUEUES
from dibs.model.text import check_name, did_you_mean, quote
from dibs.model.units import parse_duration, unit_warnings

API_VERSION = "scheduling.volcano.sh/v1beta1"

_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_FIELDS = (
    *("name", "labels", "annotations", "namespace", "creationTimestamp", "generation", "uid"),
    *("resourceVersion", "selfLink", "managedFields", "finalizers", "ownerReferences"),
    *("generateName", "deletionTimestamp", "deletionGracePeriodSeconds", "clusterName"),
)
_BELONGS = {
    **dict.fromkeys(SPEC_FIELDS, "under spec"),
    **dict.fromkeys(_METADATA_FIELDS[:3], "under metadata"),
    **dict.fromkeys(_TOP_FIELDS, "at the top, beside metadata"),
    "resource": "under guarantee",
}
_DURATIONS = {
    "dibs/default-time-limit": "default_time_limit",
    "dibs/max-time-limit": "max_time_limit",
    "dibs/idle-timeout": "idle_timeout",
}
_TEAMS = "dibs/teams"
_KUBECTLS_OWN = "kubectl.kubernetes.io/last-applied-configuration"
_VOLCANOS_OWN = "volcano.sh/closed-by-parent"  # part of the status, set by its controller
_NAME = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"


class Manifests(NamedTuple):
    queues: dict[str, Queue]
    fields: dict[str, Field]  # where each queue was written
    warnings: list[str]


def read_manifests(text: str, source: str) -> Manifests:
    found = Manifests({}, {}, [])
    for document in _queue_documents(read_documents(text, source), found.warnings):
        warnings: list[str] = []
        queue = _read_queue(document, warnings)
        if queue.name in found.queues:
            name, first = quote(queue.name), found.fields[queue.name].line
            raise document.error(f"queue {name} is defined twice (first on line {first})")
        if len(found.queues) == MAX_QUEUES:
            raise document.error(f"there are more queues than the limit of {MAX_QUEUES:,}")
        found.queues[queue.name], found.fields[queue.name] = queue, document
        found.warnings.extend(f"queue {queue.name}: {warning}" for warning in warnings)
    if not found.queues:
        raise Invalid("; ".join([f"{source} holds no Queue", *found.warnings[:3]]))
    return found


def manifest_of(queue: Queue) -> dict[str, Any]:
    metadata = {"name": queue.name, "labels": queue.labels, "annotations": queue.annotations}
    return {
        "apiVersion": API_VERSION,
        "kind": "Queue",
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": write_spec(queue),
    }


def as_yaml(document: object) -> str:
    # The class is made here, so that a server which writes no YAML never loads that package.
    class Dumper(yaml.SafeDumper):
        def represent_str(self, data: str) -> yaml.ScalarNode:
            """Quotes what Kubernetes, unlike PyYAML, would read as a number or a boolean."""
            risky = re.fullmatch(r"[-+.0-9][-+._0-9a-fA-Fxo]*|[yYnN]", data)
            return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if risky else None)

    Dumper.add_representer(str, Dumper.represent_str)
    return yaml.dump(document, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _queue_documents(
    documents: list[Field], warnings: list[str], listed: bool = False
) -> Iterator[Field]:
    for document in documents:
        if isinstance(document.value, list):
            yield from _queue_documents(document.value, warnings)
            continue
        document.key = "a manifest"
        fields = document.mapping()
        if "kind" not in fields and not listed:
            document.mapping([*_TOP_FIELDS, "items"])
            raise document.error("a manifest needs `kind: Queue`")
        kind = fields["kind"].text().strip() if "kind" in fields else "Queue"
        version = fields["apiVersion"].text().strip() if "apiVersion" in fields else API_VERSION
        ours = version.partition("/")[0] == API_VERSION.partition("/")[0]
        if kind in ("List", "QueueList"):
            items = fields["items"].items() if "items" in fields else []
            yield from _queue_documents(items, warnings, listed=kind == "QueueList")
        elif kind == "Queue" and version == API_VERSION:
            yield document
        elif kind == "Queue" and (ours or did_you_mean(version, [API_VERSION])):
            message = f"apiVersion must be {API_VERSION}, not {quote(version)}"
            raise fields["apiVersion"].error(message)
        elif ours and did_you_mean(kind.capitalize(), ["Queue"]):
            raise fields["kind"].error(f"there is no kind {quote(kind)}; did you mean 'Queue'?")
        else:
            where = f"{document.source}, line {document.line}"
            warnings.append(
                f"{where}: skipped a {quote(kind)} of {quote(version)}, which is no Volcano Queue"
            )


def _read_queue(document: Field, warnings: list[str]) -> Queue:
    _refuse_misplaced(document, _TOP_FIELDS)
    fields = document.mapping(_TOP_FIELDS)
    if "metadata" in fields:
        _refuse_misplaced(fields["metadata"], _METADATA_FIELDS)
    metadata = fields["metadata"].mapping(_METADATA_FIELDS) if "metadata" in fields else {}
    if "name" not in metadata:
        raise document.error("a Queue needs metadata.name")
    name = metadata["name"].text().strip()
    with metadata["name"].blamed():
        if not re.fullmatch(_NAME, check_name("it", name)):
            raise Invalid(f"{quote(name)} may hold only lower-case letters, digits, - and .")
    try:
        queue = Queue(name=name, labels=_read_labels(metadata.get("labels")))
        if annotations := metadata.get("annotations"):
            queue = _read_annotations(queue, annotations, warnings)
        spec = fields.get("spec") or Field(None, document.source, document.line)
        _refuse_misplaced(spec, SPEC_FIELDS)
        return read_spec(queue, spec, warnings)
    except Invalid as error:
        where = f"^({re.escape(document.source)}, line [0-9]+: )?"
        raise Invalid(re.sub(where, rf"\1queue {quote(name)}: ", str(error), count=1)) from None


def _refuse_misplaced(parent: Field, known: tuple[str, ...]) -> None:
    if not isinstance(parent.value, dict):
        return
    for key, field in parent.value.items():
        if key not in known and key in _BELONGS:
            raise field.error(f"{key} is misplaced in {parent.key}; it belongs {_BELONGS[key]}")


def _read_labels(field: Field | None) -> dict[str, str]:
    if field is None:
        return {}
    for key, label in field.mapping().items():
        value = label.text()
        with label.blamed("label "):
            check_name("its key", key)
            check_name("its value", value or "-")
    return field.texts()


def _read_annotations(queue: Queue, field: Field, warnings: list[str]) -> Queue:
    kept, limits, teams = {}, dict[str, Any](), list[str]()
    for key, annotation in field.mapping().items():
        if key == _KUBECTLS_OWN:
            continue
        kept[key] = annotation.text()
        if key in _DURATIONS:
            with annotation.blamed():
                limits[_DURATIONS[key]] = parse_duration(kept[key])
                if not limits[_DURATIONS[key]]:
                    raise Invalid("it must be longer than 0s")
            warnings += unit_warnings(key, kept[key])
        elif key == _TEAMS:
            with annotation.blamed():
                teams = [check_handle("a team's name", t.strip()) for t in kept[key].split(",")]
        elif key.startswith("dibs/"):
            raise annotation.error(
                f"there is no annotation {quote(key)}{did_you_mean(key, [*_DURATIONS, _TEAMS])}"
            )
        elif key != _VOLCANOS_OWN:
            warning = f"the annotation {key} is kept, and dibs does not act on it"
            if key.startswith("volcano.sh/hierarchy"):
                warning += "; build the tree with spec.parent"
            warnings.append(warning)
    if limits.get("default_time_limit", 0) > limits.get("max_time_limit", math.inf):
        raise field.error("dibs/default-time-limit is above dibs/max-time-limit")
    return replace(queue, annotations=kept, teams=tuple(teams), **limits)
