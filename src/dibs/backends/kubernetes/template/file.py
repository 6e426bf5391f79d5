"""Reads a site's Pod template: a Pod, a PodTemplate, or just `metadata` and `spec`.

Kubernetes' own schema, as lightkube ships it, says which fields exist and what type each has.
"""

import re
from typing import Any, get_args, get_origin

from lightkube.models.core_v1 import PodTemplateSpec
from msgspec import Struct, structs

from dibs.backends.kubernetes.options import Manifest, PodTemplate
from dibs.backends.kubernetes.template.rules import check_template
from dibs.manifests.documents import Field, read_documents
from dibs.model.errors import Invalid
from dibs.model.text import quote

_WRAPPING = ("apiVersion", "kind", "metadata", "spec", "template", "status")


def read_pod_template(text: str, source: str) -> PodTemplate:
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
