"""A queue's `spec`, read and written."""

from typing import Any

from msgspec.structs import replace

from dibs.manifests.documents import Field
from dibs.model.queue import ROOT, Affinity, Amounts, Queue
from dibs.model.resources import AMD, NVIDIA, VGPU_MEMORY, gpu_resource, is_device_class
from dibs.model.text import check_name, quote
from dibs.model.units import UNIT, format_quantity, parse_quantity

_INT32 = 2**31 - 1
_ACTED_ON = ("weight", "priority", "reclaimable", "parent", "guarantee", "deserved", "capability")
_KEPT = ("extendClusters", "type", "dequeueStrategy")
SPEC_FIELDS = (*_ACTED_ON, "affinity", *_KEPT)
# What the API server fills in. dibs too tries the next job when one does not fit.
_DEFAULTS = {"dequeueStrategy": "traverse"}
# Volcano's names for whole cards that Dynamic Resource Allocation hands out.
DEVICE_CLASSES = {f"deviceclass/gpu.{vendor}": gpu_resource(vendor) for vendor in (NVIDIA, AMD)}

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_AFFINITY_FIELDS = {
    "nodeGroupAffinity": {_REQUIRED: "required", _PREFERRED: "preferred"},
    "nodeGroupAntiAffinity": {_REQUIRED: "forbidden", _PREFERRED: "avoided"},
}


def read_spec(queue: Queue, spec: Field, warnings: list[str]) -> Queue:
    fields, spellings = spec.mapping(SPEC_FIELDS), dict[str, str]()
    parent = fields["parent"].text().strip() if "parent" in fields else ""
    if queue.name == ROOT and parent not in ("", ROOT):
        raise fields["parent"].error("root has no parent")
    stated: dict[str, Any] = {"parent": None if queue.name == ROOT else parent or ROOT}
    for key, field in fields.items():
        if key in ("weight", "priority"):
            stated[key] = field.whole(1 if key == "weight" else -_INT32, _INT32)
        elif key == "reclaimable":
            stated[key] = field.switch()
        elif key in ("deserved", "capability"):
            stated[key] = read_amounts(field, spellings)
        elif key == "guarantee":
            stated[key] = read_amounts(_guaranteed(field, warnings), spellings)
        elif key == "affinity":
            stated[key] = _read_affinity(field)
    other = {key: fields[key].plain() for key in _KEPT if key in fields}
    warnings += [
        f"spec.{key} is kept, and dibs does not act on it"
        for key, value in other.items()
        if value and value != _DEFAULTS.get(key)
    ]
    queue = replace(queue, **stated, other_fields=other, spellings=spellings)
    warnings += _vgpu_memory_in_bytes(queue)
    return _count_device_classes(queue, warnings)


def _vgpu_memory_in_bytes(queue: Queue) -> list[str]:
    """Returns a warning for each amount of `vgpu-memory` that only makes sense as bytes."""
    amounts = {quota.get(VGPU_MEMORY, 0) for quota in queue.quotas.values()}
    return [
        f"{VGPU_MEMORY} counts MiB, so {format_quantity(amount)} limits nothing; write "
        f"{amount // UNIT // 2**20}"
        for amount in sorted(amounts)
        if amount >= 10**9 * UNIT
    ]


def _count_device_classes(queue: Queue, warnings: list[str]) -> Queue:
    """Turns a quota on a vendor's device class into one on its GPUs, and warns of the others."""
    named = {name for quota in queue.quotas.values() for name in quota}
    counted = {dra: gpu for dra, gpu in DEVICE_CLASSES.items() if dra in named and gpu not in named}
    for name in sorted(named - counted.keys()):
        if name in DEVICE_CLASSES:
            warnings.append(f"{name} limits nothing, since its GPUs go by {DEVICE_CLASSES[name]}")
        elif is_device_class(name):
            warnings.append(f"{name} limits nothing, since jobs make no claims on device classes")
    quotas: dict[str, Any] = {
        field: {counted.get(name, name): amount for name, amount in quota.items()}
        for field, quota in queue.quotas.items()
    }
    spellings = queue.spellings | {gpu: dra for dra, gpu in counted.items()}
    return replace(queue, **quotas, spellings=spellings)


def write_spec(queue: Queue) -> dict[str, Any]:
    def amounts(stated: Amounts) -> dict[str, str]:
        return {queue.spellings.get(n, n): format_quantity(a) for n, a in sorted(stated.items())}

    optional = {
        "guarantee": {"resource": amounts(queue.guarantee)} if queue.guarantee else None,
        "deserved": amounts(queue.deserved),
        "capability": amounts(queue.capability),
    }
    return {
        **({"parent": queue.parent} if queue.parent else {}),
        "weight": queue.weight,
        "priority": queue.priority,
        "reclaimable": queue.reclaimable,
        **{key: value for key, value in optional.items() if value},
        **({"affinity": _write_affinity(queue.affinity)} if queue.affinity else {}),
        **queue.other_fields,
    }


def read_amounts(field: Field, spellings: dict[str, str] | None = None) -> Amounts:
    amounts: Amounts = {}
    for written, entry in field.mapping().items():
        if written == "resource" and isinstance(entry.value, dict):
            raise entry.error(
                f"only guarantee has a resource level; put the amounts under {field.key}"
            )
        if written in SPEC_FIELDS:
            raise entry.error(f"{written} is under {field.key}; it belongs directly under spec")
        text, name = entry.text(), written.strip().lower()
        with entry.blamed(f"{field.key}: "):
            amount = parse_quantity(text)
            check_name("a resource's name", name)
        if name in amounts:
            raise entry.error(f"{field.key} states {quote(name)} twice; names compare without case")
        amounts[name] = amount
        if spellings is not None and written.strip() != name:
            spellings[name] = written.strip()
    return amounts


def _guaranteed(field: Field, warnings: list[str]) -> Field:
    entries = field.mapping()
    if "resource" in entries or any(isinstance(entry.value, dict) for entry in entries.values()):
        amounts = field.mapping(["resource"])["resource"]
        amounts.key = "guarantee"
        return amounts
    if entries:
        warnings.append("guarantee lacks its resource level; it is read as guarantee.resource")
    return field


def _write_affinity(affinity: Affinity) -> dict[str, Any]:
    groups = {
        kind: {key: list(names) for key, ours in keys.items() if (names := getattr(affinity, ours))}
        for kind, keys in _AFFINITY_FIELDS.items()
    }
    return {kind: keys for kind, keys in groups.items() if keys}


def _read_affinity(field: Field) -> Affinity:
    groups = {
        _AFFINITY_FIELDS[kind][key]: tuple(item.text() for item in names.items())
        for kind, rules in field.mapping(_AFFINITY_FIELDS).items()
        for key, names in rules.mapping(_AFFINITY_FIELDS[kind]).items()
    }
    return Affinity(**groups)
