"""Turns the options that say what a job needs into a checked Request."""

import re
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from dibs.model.backend_messages import RUN_OPTION_NAMES
from dibs.model.errors import Invalid
from dibs.model.job import JobSpec
from dibs.model.options import NEEDS_KEEPER, OPTIONS, canonical_target, naming, split_gpus
from dibs.model.resources import CPU, MEMORY, Request, Target, split_gpu_resource
from dibs.model.submission import JobOptions
from dibs.model.text import check_labels, check_name, did_you_mean, quote
from dibs.model.units import UNIT, Amount, parse_gpus, parse_quantity, parse_size

_MOST_ENTRIES = 64
_DEFAULTS = JobSpec(command=(), cwd="")
# The run options that a Pod or a cloud job may have. Any other is refused there, not ignored.
_TAKEN_WITHOUT_KEEPER = frozenset({"time_limit", "grace", "stop_signal", "umask"})
_TAKEN_BY_PODS = frozenset({"interactive", "terminal"})
_CANNOT_SHARE = {
    Target.KUBERNETES: "a Pod cannot have a part of a GPU, since Kubernetes gives out whole "
    "cards; ask for --gpus 1, or with --resource for what the cluster's device plugin offers",
    Target.CLOUD: "a cloud job cannot have a part of a GPU; hardware_profile chooses its machine",
}

V = TypeVar("V")


def as_pairs(option: str, given: Mapping[str, V] | list[str] | None) -> dict[str, V | str]:
    """Returns an option's pairs, given as an object or as the command line's `NAME=VALUE` words."""
    if not isinstance(given, list):
        return dict(given or {})
    if any("=" not in entry for entry in given):
        raise Invalid(f"{option}: each entry must be NAME=VALUE")
    return {name: value for name, _, value in (entry.partition("=") for entry in given)}


def apply_request(request: Request, options: JobOptions) -> Request:
    """Returns the request as the options change it. Empty labels or resources lift all of them."""
    stated = as_pairs("resource", options.resource) | (options.resources or {})
    labels = as_pairs("label", options.label) | (options.worker_labels or {})
    if max(len(stated), len(labels)) > _MOST_ENTRIES:
        raise Invalid(f"a job may state at most {_MOST_ENTRIES} resources and as many labels")
    if not stated and (options.resource, options.resources) != (None, None):
        request = replace(request, resources=())
    request, counted = _apply_resources(request, options, stated)
    request = _apply_gpus(request, options, counted or options.gpus is not None)
    check_labels(labels)
    target = stated_target(options) or request.target
    if labels and target in (Target.LOCAL, Target.CLOUD):
        raise Invalid(
            f"a label chooses among workers or a cluster's nodes, and the target is {target}"
        )
    if (options.label, options.worker_labels) != (None, None):
        request = replace(request, labels=tuple(sorted(labels.items())))
    if options.node is not None:
        request = replace(request, nodes=OPTIONS["node"].read(options.node))
    if options.exclude_node is not None:
        excluded = OPTIONS["exclude_node"].read(options.exclude_node)
        request = replace(request, excluded_nodes=excluded)
    if request.nodes and set(request.nodes) <= set(request.excluded_nodes):
        raise Invalid("exclude_node rules out every node that node names")
    return replace(request, target=target)


def _apply_resources(
    request: Request, options: JobOptions, stated: Mapping[str, int | float | str]
) -> tuple[Request, bool]:
    """Returns the request with the stated resources, and whether GPUs are among them."""
    if str(options.memory).isdecimal() and 0 < parse_size(options.memory or 0) < 2**20:
        raise Invalid(f"memory: {quote(options.memory)} is in bytes; add a unit, as in 16Gi")
    flags = {CPU: options.cpus, MEMORY: options.memory}
    given = [*stated.items(), *((name, v) for name, v in flags.items() if v is not None)]
    amounts, seen = dict(request.resources), set()
    for written, value in given:
        name = check_name("a resource's name", written).strip().lower()
        gpu = split_gpu_resource(name)
        kind = "GPUs" if gpu else name
        if kind in seen or (gpu and options.gpus is not None):
            raise Invalid(f"the request for {quote(kind)} is stated twice")
        seen.add(kind)
        with naming("cpus" if name == CPU else quote(name).strip("'")):
            if gpu:
                vendor, model = gpu
                request = _with_amount(request, parse_gpus(value), model)
                request = replace(request, gpu_vendor=vendor if request.gpus else None)
            elif name == MEMORY:
                amounts[name] = parse_size(value) * UNIT
            else:
                amounts[name] = parse_quantity(value)
    resources = tuple(sorted(pair for pair in amounts.items() if pair[1]))
    return replace(request, resources=resources), "GPUs" in seen


def _apply_gpus(request: Request, options: JobOptions, is_counted: bool) -> Request:
    """Applies the options about GPUs. `is_counted` says whether they state how many."""
    if options.gpus is not None:
        with naming("gpus"):
            model, amount = split_gpus(options.gpus)
        request = replace(_with_amount(request, amount, model), gpu_vendor=None)
    if options.gpu_share is not None:
        with naming("gpu_share"):
            request = _with_share(request, options.gpu_share, is_counted)
    if options.devices is not None:
        devices = _devices(options.devices)
        if request.shares_gpu and len(devices) > 1:
            raise Invalid(
                f"devices names {len(devices)} GPUs, but the job asks for a part of one; name "
                f"one, or ask for --gpus {len(devices)}"
            )
        if options.gpus is not None and request.gpus != len(devices):
            raise Invalid(f"gpus asks for {request.gpus}, but devices names {len(devices)}")
        request = replace(request, gpus=len(devices), devices=devices)
    if options.any_gpu:
        request = replace(request, devices=())
    if options.gpu_memory is not None:
        with naming("gpu_memory"):
            size = parse_size(options.gpu_memory)
            if 0 < size < 2**20:
                raise Invalid(f"{quote(options.gpu_memory)} is in bytes; add a unit, as in 80GB")
            if size and not request.gpus:
                raise Invalid("the job asks for no GPUs; add --gpus 1, or use --gpu-share")
        request = replace(request, gpu_memory=size or None)
    return request


def _with_amount(request: Request, amount: Amount, model: str | None) -> Request:
    """Returns the request with a new amount of GPUs. It keeps its indices only if it has enough."""
    count = -(-amount // UNIT)
    request = replace(
        request,
        gpus=count,
        gpu_model=model,
        gpu_fraction=amount if 0 < amount < UNIT else None,
        gpu_share=None,
        devices=request.devices[:count] if count <= len(request.devices) else (),
    )
    return request if count else replace(request, gpu_model=None, gpu_memory=None)


def _with_share(request: Request, stated: int | str, is_counted: bool) -> Request:
    """Returns the request for that much of one card, in place of the GPUs that it had."""
    if not (size := parse_size(stated)):
        raise Invalid("it must be more than 0; --gpus 1 asks for a whole card")
    if size < 2**20:
        raise Invalid(
            f"{quote(stated)} is in bytes; add a unit, as in 5GB, or ask for a fraction of a card "
            "with --gpus"
        )
    if is_counted and request.gpu_fraction:
        raise Invalid("the job already asks for a fraction of a GPU; state only one of the two")
    if is_counted and request.gpus != 1:
        raise Invalid(f"it is a part of one GPU, but the job asks for {request.gpus}")
    return replace(_with_amount(request, UNIT, request.gpu_model), gpu_share=size)


def _devices(given: list[int] | str) -> tuple[int, ...]:
    words = given.split(",") if isinstance(given, str) else [str(index) for index in given]
    if not words or not all(re.fullmatch(r"\s*[0-9]{1,6}\s*", word) for word in words):
        raise Invalid(f"devices: {quote(given)} is not a list of GPU indices like 0,1")
    devices = tuple(map(int, words))
    if len(set(devices)) < len(devices):
        raise Invalid(f"devices: {quote(given)} names a GPU twice")
    return devices


def stated_target(options: JobOptions) -> Target | None:
    if (name := options.target) is None:
        return None
    try:
        return Target(canonical_target(name))
    except ValueError:
        hint = did_you_mean(name, Target) or f"; choose from {', '.join(Target)}"
        raise Invalid(f"there is no target {quote(name)}{hint}") from None


def refuse_unhonoured(target: Target, spec: JobSpec, options: JobOptions) -> None:
    """Refuses a job that has an option which the target does not honour."""
    # The cloud sets aside what a config or an earlier job asked for, and a cluster does not.
    states_gpus = any((options.gpus, options.gpu_share, options.resource, options.resources))
    if spec.request.shares_gpu and (states_gpus or target is Target.KUBERNETES):
        raise Invalid(_CANNOT_SHARE[target])
    for name, option in OPTIONS.items():
        needs_keeper = option.field in RUN_OPTION_NAMES - _TAKEN_WITHOUT_KEEPER
        if target is Target.KUBERNETES and option.field in _TAKEN_BY_PODS:
            needs_keeper = False
        by_default = NEEDS_KEEPER.get(target) if needs_keeper else None
        if refusal := option.not_on.get(target, by_default):
            if option.store == "spec":  # a retry or an edit may have kept it, unstated
                is_set = getattr(spec, option.field) != getattr(_DEFAULTS, option.field)
            else:
                is_set = bool(getattr(options, name))
            if is_set:
                raise Invalid(refusal.format(name))
