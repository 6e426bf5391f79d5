"""What a job asks for."""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.text import listing, plural
from dibs.model.units import UNIT, Amount, format_size

CPU = "cpu"
MEMORY = "memory"
NVIDIA = "nvidia.com"
AMD = "amd.com"
GPU_VENDORS = (NVIDIA, AMD)
# Volcano's names for parts of NVIDIA cards: a count of them, their MiB, and percent of a card.
VGPU_NUMBER, VGPU_MEMORY = "volcano.sh/vgpu-number", "volcano.sh/vgpu-memory"
VGPU_PERCENTAGES = ("volcano.sh/vgpu-cores", "volcano.sh/vgpu-memory-percentage")
VGPU_RESOURCES = (VGPU_NUMBER, VGPU_MEMORY, *VGPU_PERCENTAGES)


def is_device_class(resource: str) -> bool:
    """Whether a resource is one of Volcano's names for Dynamic Resource Allocation devices."""
    return "deviceclass" in resource


def gpu_resource(vendor: str, model: str = "gpu") -> str:
    return f"{vendor}/{model}"


@lru_cache(maxsize=1024)
def split_gpu_resource(name: str) -> tuple[str, str | None] | None:
    """Returns the vendor and model of `nvidia.com/a100`; None if the name counts no GPUs."""
    vendor, _, model = name.partition("/")
    # GPU-sharing device plugins publish amounts under such names, and those are not cards.
    is_share = model.startswith(("gpumem", "gpucores")) or model.endswith(".shared")
    if vendor not in GPU_VENDORS or not model or is_share:
        return None
    return vendor, None if model == "gpu" else model


class Target(StrEnum):
    AUTO = "auto"
    LOCAL = "local"
    WORKER = "worker"
    KUBERNETES = "kubernetes"
    CLOUD = "cloud"


class Grant(NamedTuple):
    """How much of one card a job is promised."""

    uuid: str
    amount: Amount


class ResourceUse(Struct, frozen=True):
    """What all the processes of a replica have used so far."""

    peak_memory: int  # bytes
    cpu_seconds: float


class Request(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """What one replica asks for. Jobs with equal requests fit, or fail to fit, together."""

    gpus: int = 0  # cards, of which it gets all or a part
    gpu_vendor: str | None = None
    gpu_model: str | None = None
    gpu_memory: int | None = None  # bytes on each GPU
    # With one of these two it asks for a part of a card, and `gpus` is 1.
    gpu_fraction: Amount | None = None  # less than UNIT
    gpu_share: int | None = None  # bytes
    devices: tuple[int, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()  # all but GPUs, in thousandths, sorted by name
    target: Target = Target.AUTO
    labels: tuple[tuple[str, str], ...] = ()  # globs that a worker's labels must match
    nodes: tuple[str, ...] = ()  # if any, the only ones that it may run on
    excluded_nodes: tuple[str, ...] = ()
    portable: bool = False  # it brings its files, so it can run where the submitter's are not
    preferred_node: str | None = None  # where a booking was made
    spread: bool = False  # its replicas each get a node of their own, if there are enough
    avoid: tuple[str, ...] = ()  # workers on which jobs like it could not start; never stored
    # Nodes and GPUs' UUIDs whose maintenance or booking it would run into; never stored.
    off_limits: frozenset[str] = frozenset()
    only: frozenset[str] = frozenset()  # if any, the nodes that have its files; never stored
    most_per_node: int | None = None  # replicas, so that a gang reaches all of those; never stored
    authors: frozenset[str] = frozenset()  # users whom its node must trust; never stored
    run_options: frozenset[str] = frozenset()  # those that its node must know; never stored
    from_config: bool = False  # its job is a training config; never stored
    merged: int = 1  # how many replicas `times` has made into this one request; never stored

    @property
    def is_plain(self) -> bool:
        """Whether it asks for neither GPUs nor CPUs, so that only a count holds such jobs back."""
        return not self.gpus and CPU not in dict(self.resources)

    @property
    def memory(self) -> int | None:
        """The bytes of memory that it asks for, if any."""
        return next((amount // UNIT for name, amount in self.resources if name == MEMORY), None)

    @property
    def shares_gpu(self) -> bool:
        """Whether it asks for a part of a card, so that other such jobs may have the rest."""
        return bool(self.gpu_fraction or self.gpu_share)

    @property
    def least_part(self) -> Amount:
        """The least that it could take of any card, however large."""
        return Amount(1) if self.gpu_share else self.gpu_fraction or UNIT

    @property
    def crowds_node(self) -> bool:
        """Whether it stands for more replicas than one node may take."""
        return self.most_per_node is not None and self.merged > self.most_per_node

    def amount_of(self, card_memory: int | None) -> Amount:
        """Returns how much it takes of a card with that much memory."""
        if self.gpu_share and card_memory:
            return Amount(min(UNIT, -(-self.gpu_share * UNIT // card_memory)))
        return self.gpu_fraction or UNIT

    def times(self, replicas: int) -> "Request":
        """Returns one request for that many replicas on one node. No two share a card."""
        if replicas == 1:
            return self
        resources = tuple((name, amount * replicas) for name, amount in self.resources)
        return replace(self, gpus=self.gpus * replicas, resources=resources, merged=replicas)

    def describe_gpus(self) -> str:
        model = f"{self.gpu_model} " if self.gpu_model else ""
        if self.devices:
            wanted = f"{model}GPU [{listing(self.devices, most=16)}]"
        else:
            wanted = plural(self.gpus, f"{model}GPU")
        if self.shares_gpu:
            size = self.gpu_share and format_size(self.gpu_share)
            part = size or describe_amount("", self.gpu_fraction or 0)
            wanted = f"{part} of {wanted if self.devices or self.gpus > 1 else f'one {model}GPU'}"
        if self.gpu_vendor and not self.gpu_model:
            wanted += f" from {self.gpu_vendor}"
        return f"{wanted} with {format_size(self.gpu_memory)}" if self.gpu_memory else wanted


def describe_amount(resource: str, amount: int) -> str:
    """Returns an amount, given in thousandths, as a person reads it."""
    if resource == MEMORY:
        return format_size(amount // UNIT)
    whole, thousandths = divmod(amount, UNIT)
    return f"{whole}.{thousandths:03d}".rstrip("0").rstrip(".")
