"""How a server reaches its cluster, and what it gives every Pod."""

import re
from typing import Any

from msgspec import Struct

from dibs.model.errors import Invalid
from dibs.model.resources import CPU, MEMORY
from dibs.model.text import quote

Manifest = dict[str, Any]

# These resources are requested but not limited, as on any machine. All others need a limit.
WITHOUT_LIMIT = (CPU, MEMORY, "ephemeral-storage")

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_LABEL_WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_TOLERATION = (
    rf"((?:[a-z0-9][-a-z0-9.]*/)?{_LABEL_WORD})(?:=({_LABEL_WORD}))?"
    r"(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
)


class Toleration(Struct, frozen=True):
    """A taint to put up with. None matches any key, any value or any effect."""

    key: str | None
    value: str | None = None
    effect: str | None = None


class Volume(Struct, frozen=True):
    claim: str
    path: str
    read_only: bool = False


class PodTemplate(Struct, frozen=True):
    """What a site adds to every Pod."""

    source: str = ""  # the file; empty if there is none
    metadata: Manifest = {}
    spec: Manifest = {}


class ClusterOptions(Struct, frozen=True, kw_only=True):
    kubeconfig: str | None  # None takes the service account of the server's own Pod
    namespace: str | None  # None takes the context's
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[Volume, ...] = ()
    pod_template: PodTemplate = PodTemplate()
    pod_timeout: float
    sync_queues: bool = False


def check_namespace(name: str) -> str:
    if not re.fullmatch(_DNS_LABEL, name):
        raise Invalid(f"{quote(name)} may hold only lower-case letters, digits and -, up to 63")
    return name


def read_toleration(text: str) -> Toleration:
    if not (match := re.fullmatch(_TOLERATION, text, re.ASCII)):
        raise Invalid(
            f"{quote(text)} is not KEY[=VALUE][:EFFECT], as in nvidia.com/gpu:NoSchedule; "
            "the effects are NoSchedule, PreferNoSchedule and NoExecute"
        )
    return Toleration(match[1], match[2], match[3])


def read_volume(text: str) -> Volume:
    if not (match := re.fullmatch(r"([a-z0-9][-a-z0-9.]{0,252}):(/[^:]+)(:ro)?", text)):
        raise Invalid(f"{quote(text)} is not CLAIM:/PATH or CLAIM:/PATH:ro")
    return Volume(match[1], match[2], bool(match[3]))
