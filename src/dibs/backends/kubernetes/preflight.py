"""Finds at start-up what would otherwise fail every job: a wrong namespace, template or role."""

import logging
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, json

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.options import ClusterOptions, Manifest
from dibs.backends.kubernetes.pods.pod_specs import manifests_for
from dibs.model.backend_messages import AttemptRef, Launch, PodOptions
from dibs.model.errors import Invalid
from dibs.model.text import listing, quote

log = logging.getLogger(__name__)

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_EVERYWHERE = {"nodes": ("list", "watch"), "pods": ("list", "watch")}
_IN_NAMESPACE = {
    "pods": ("create", "get", "delete"),
    "pods/log": ("get",),
    "secrets": ("create", "delete"),
    "services": ("create", "delete"),
}
# Without these, only input, `exec` and ports fail.
_OPTIONAL = ("pods/attach", "pods/exec", "pods/portforward")
QUEUES_PATH = "/apis/scheduling.volcano.sh/v1beta1/queues"
# Refusals that may be about the trial Pod's made-up image and requests, or that pass by themselves.
_NOT_SURELY_THE_TEMPLATE = re.compile(
    r'admission webhook|AdmissionPolicy|quota:|usage per|serviceaccount "default" not found'
)
_TRIAL = Launch(
    ref=AttemptRef("trial", 1, "", node="any"),
    command=("true",),
    cwd="",
    env={},
    devices=(),
    files={},
    container=PodOptions("registry.k8s.io/pause:3.10", (), {}, None),
)


class _Verdict(Struct):
    allowed: bool


class _Review(Struct):
    status: _Verdict


async def check_access(api: Api, sync_queues: bool) -> None:
    """Checks the set-up. Raises Invalid for a lasting fault, and KubeError for a passing one."""
    try:
        anywhere = await _lacking(api, _EVERYWHERE, "")
        here = await _lacking(api, _IN_NAMESPACE, api.namespace)
    except KubeError as error:
        if error.status in (401, 403):
            raise Invalid(f"{api.server} does not accept the credentials: {error}") from None
        raise
    if not anywhere and len(here) == sum(map(len, _IN_NAMESPACE.values())):
        raise Invalid(
            f"the server's Kubernetes account has no rights in the namespace {quote(api.namespace)}"
            "; check its spelling, and see deploy/rbac.yaml for the roles that it needs"
        )
    if lacking := anywhere + here:
        raise Invalid(
            f"the server's Kubernetes account may not {', '.join(lacking)}; "
            "deploy/rbac.yaml has the roles that it needs"
        )
    await _check_namespace(api)
    if sync_queues:
        await _check_queues(api)


async def check_optional_access(api: Api) -> str | None:
    """Returns a notice if the account lacks a right that only interactive work needs."""
    lacking = [
        resource
        for resource in _OPTIONAL
        if await _lacking(api, {resource: ("get", "create")}, api.namespace)
    ]
    if not lacking:
        return None
    return (
        f"the server's Kubernetes account may not get and create {listing(lacking)}, so `dibs run "
        "-i`, `exec` or `forward` may fail in Pods; applying deploy/rbac.yaml again allows it"
    )


async def dry_run_template(api: Api, options: ClusterOptions, installation: str) -> Manifest | None:
    """Tries the Pod template in a dry run, and raises Invalid if the API server refuses it.

    Returns its spec with the node selector and tolerations that a RuntimeClass or the like adds.
    """
    if not (template := options.pod_template).source:
        return None
    pod = manifests_for(_TRIAL, options, installation, {})["pods"]
    params = {"dryRun": "All", "fieldValidation": "Strict"}
    try:
        admitted = json.decode(await api.call("POST", api.path("pods"), pod, params))["spec"]
    except KubeError as error:
        if error.status not in (400, 403, 422) or _NOT_SURELY_THE_TEMPLATE.search(str(error)):
            log.warning("a trial Pod from %s was not accepted: %s", template.source, error)
            return None
        raise Invalid(f"Kubernetes refuses Pods from {template.source}: {error}") from None
    added = {key: admitted[key] for key in ("nodeSelector", "tolerations") if key in admitted}
    return template.spec | added


async def _lacking(api: Api, rights: Mapping[str, Sequence[str]], namespace: str) -> list[str]:
    return [
        f"{verb} {resource} in {namespace or 'the whole cluster'}"
        for resource, verbs in rights.items()
        for verb in verbs
        if not await _may(api, verb, resource, namespace)
    ]


async def _may(api: Api, verb: str, path: str, namespace: str) -> bool:
    resource, _, part = path.partition("/")
    asked = {"verb": verb, "resource": resource, "subresource": part, "namespace": namespace}
    reply = await api.call("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
    return json.decode(reply, type=_Review).status.allowed


async def _check_namespace(api: Api) -> None:
    """Checks that the namespace exists, by a dry run, which needs no right to read namespaces."""
    secret = {"metadata": {"generateName": "dibs-"}}
    try:
        await api.call("POST", api.path("secrets"), secret, {"dryRun": "All"})
    except KubeError as error:
        if error.status == 404:
            raise Invalid(f"the cluster has no namespace {quote(api.namespace)}") from None


async def _check_queues(api: Api) -> None:
    try:
        await api.call("GET", QUEUES_PATH, params={"limit": 1})
    except KubeError as error:
        if error.status == 404:
            raise Invalid("sync_queues: the cluster does not define Volcano's Queue") from None
        if error.status == 403:
            raise Invalid(f"sync_queues: {error}; deploy/sync-queues.yaml allows it") from None
        raise
