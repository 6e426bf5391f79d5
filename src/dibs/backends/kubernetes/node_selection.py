"""Which Nodes a Pod's spec lets it run on. dibs chooses the node, so it must judge this itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from dibs.backends.kubernetes.objects import Metadata
from dibs.backends.kubernetes.options import Manifest, Toleration

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")


def tolerations_in(spec: Manifest) -> Iterator[Toleration]:
    for stated in spec.get("tolerations", ()):
        value = None if stated.get("operator") == "Exists" else stated.get("value", "")
        yield Toleration(stated.get("key") or None, value, stated.get("effect") or None)


def required_terms(spec: Manifest) -> list[Manifest]:
    """The terms of a spec's required node affinity, of which a Node must match one."""
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))


def why_left_out(node: Metadata, spec: Manifest) -> str | None:
    """Returns why the spec's node selector or node affinity excludes a Node, if it does."""
    for key, value in spec.get("nodeSelector", {}).items():
        if node.labels.get(key) != value:
            return f"the Pod template selects {key}={value}"
    terms = required_terms(spec)
    if terms and not any(_matches(term, node) for term in terms):
        return "the Pod template's node affinity leaves it out"
    return None


def _matches(term: Manifest, node: Metadata) -> bool:
    results = [_holds(rule, node.labels) for rule in term.get("matchExpressions", ())]
    results += [_holds(rule, {"metadata.name": node.name}) for rule in term.get("matchFields", ())]
    return bool(results) and all(results)  # an empty term matches no Node


def _holds(rule: Mapping[str, Any], facts: Mapping[str, str]) -> bool:
    found, operator, values = facts.get(rule["key"]), str(rule["operator"]), rule.get("values", ())
    if operator in ("In", "NotIn"):
        return (found in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (found is not None) == (operator == "Exists")
    try:
        (bound,) = map(int, values)
        number = int(found or "")
    except ValueError:
        return False
    return number > bound if operator == "Gt" else number < bound
