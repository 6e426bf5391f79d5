"""Lays a job's Pod over the site's template, as a strategic merge patch would.

Mappings merge, and lists merge by their items' names. Where both state a value, the job's stands.
"""

from typing import Any

from dibs.backends.kubernetes.node_selection import REQUIRED, required_terms
from dibs.backends.kubernetes.options import WITHOUT_LIMIT, Manifest, PodTemplate

_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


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
    """Returns `over` merged into `under`, and changes neither."""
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
