"""What is different about a job that runs in a container, when it is drafted and launched."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from dibs.control.drafting import simpletuner
from dibs.control.drafting.cloud_data import uploads_weights
from dibs.control.drafting.resources import refuse_unhonoured, stated_target
from dibs.model.backend_messages import CHOOSES_GPUS, AttemptRef, Launch, PodOptions
from dibs.model.errors import Invalid, Rejected, TooLarge
from dibs.model.job import JobSpec, Payload
from dibs.model.node import Device
from dibs.model.resources import Target
from dibs.model.settings import Settings, read_image
from dibs.model.submission import JobOptions
from dibs.model.text import listing, quote, wire_to_bytes

NO_CLUSTER = "this server is not connected to a Kubernetes cluster; --kubeconfig connects it"
SNAPSHOT_FOLDER = "/dibs"

_SHARE_OF_A_CARD = re.compile(r"nvidia\.com/.+\.shared")
_MOST_SECRET_BYTES = 1_000_000  # a Secret holds 1 MiB


def goes_to_cluster(options: JobOptions) -> bool:
    return options.image is not None or stated_target(options) is Target.KUBERNETES


def for_cluster(
    spec: JobSpec, payload: Payload, options: JobOptions, settings: Settings, connected: bool
) -> tuple[JobSpec, list[str]]:
    """Returns the spec as it runs in an image, and warnings."""
    if options.target is not None and spec.request.target not in (Target.AUTO, Target.KUBERNETES):
        raise Invalid(f"a job with an image runs on Kubernetes, not on target {options.target}")
    if not connected:
        raise Rejected(NO_CLUSTER)
    stated = None if options.image is None else read_image(options.image)
    if (image := stated or spec.image or settings.default_image) is None:
        raise Rejected(
            "a job on Kubernetes needs an image; give --image, or have an admin set default_image"
        )
    refuse_unhonoured(Target.KUBERNETES, spec, options)
    # The submitter's directory is rarely in an image, and the runtime would make an empty one.
    cwd = spec.cwd if options.cwd is not None or spec.image else ""
    request = replace(spec.request, target=Target.KUBERNETES, devices=())
    spec = replace(spec, image=image, cwd=cwd, request=request)
    check_carriable(spec, payload)
    return spec, list(_warnings(spec, payload))


def as_the_container_sees(devices: tuple[Device, ...]) -> tuple[Device, ...]:
    return tuple(replace(device, alias=str(nth)) for nth, device in enumerate(devices))


def in_container(
    launch: Launch, spec: JobSpec, payload: Payload, leader: AttemptRef | None
) -> Launch:
    """Returns the launch for a Pod: the submitter's variables are secret, and dibs's are open."""
    assert spec.image is not None
    stated = payload.config_env | payload.env  # secret by name, since placeholders change a value
    env = {k: v for k, v in launch.env.items() if k != "PWD" and not CHOOSES_GPUS.fullmatch(k)}
    secret = {k: v for k, v in env.items() if k in stated or payload.inherited_env.get(k) == v}
    open_env = {name: value for name, value in env.items() if name not in secret}
    has_share = any(_SHARE_OF_A_CARD.fullmatch(name) for name, _ in spec.request.resources)
    if not (launch.devices or has_share):
        open_env["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA's images say "all"
    container = PodOptions(spec.image, spec.request.resources, open_env, leader)
    files = {launch.script.path: launch.script.text} if launch.script else launch.files
    return replace(launch, env=secret, container=container, files=files)


def check_carriable(spec: JobSpec, payload: Payload) -> None:
    """Refuses a job whose text or size no Pod could be given."""
    variables = payload.config_env | payload.env
    texts = {
        "the command": "".join(spec.command),
        "cwd": spec.cwd,
        "the script": payload.script or "",
    }
    texts |= {f"the variable {quote(name)}": name + value for name, value in variables.items()}
    for what, text in texts.items():
        try:
            wire_to_bytes(text).decode()
        except UnicodeError:
            raise Invalid(f"{what} is not UTF-8, which is all that Kubernetes carries") from None
    size = sum(len(text.encode()) for text in (*variables.values(), *payload.config_files.values()))
    if (size := size + spec.script_bytes) > _MOST_SECRET_BYTES:
        raise TooLarge(
            f"its variables and files take {size:,} bytes, and a Pod can be given "
            f"{_MOST_SECRET_BYTES:,}; put large files in the image or on a volume"
        )


def _warnings(spec: JobSpec, payload: Payload) -> Iterator[str]:
    for name in filter(CHOOSES_GPUS.fullmatch, payload.config_env | payload.env):
        yield f"{name} is left out, since Kubernetes gives a Pod its GPUs"
    if spec.stop_signal != "SIGTERM":
        yield (
            f"the job gets {spec.stop_signal} only if the cluster has ContainerStopSignals on, "
            "and otherwise its image's STOPSIGNAL"
        )


def check_storage(spec: JobSpec, payload: Payload, lasting: Sequence[str]) -> list[str]:
    """Warns of output that would be lost, and refuses a training whose weights surely would."""
    folder, trains = spec.cwd, False
    if spec.config:
        stated = simpletuner.output_dir(payload) or ""
        folder = stated if stated.startswith("{") else os.path.join(spec.cwd, stated)
        uploads = uploads_weights(simpletuner.config_of(payload).values)
        trains = simpletuner.trains_snapshot(spec.command) and not uploads
    # Only the image knows where a relative path starts.
    is_known = folder.startswith("/")
    if is_known and any(map(PurePath(os.path.normpath(folder)).is_relative_to, lasting)):
        return []
    if lasting:
        cause = f"only what a Pod writes under {listing(lasting)} outlasts it"
    else:
        cause = "its Pod has no volume that it can write to and that outlasts it"
    if trains and (is_known or not lasting):
        remedy = "put output_dir there" if lasting else "have an admin set the server's --volumes"
        raise Rejected(
            f"its weights would be lost, since {cause}; {remedy}, or give the config push_to_hub "
            "or a publishing_config"
        )
    if not lasting:
        return [f"{cause}, so what it writes is lost when it ends, and only its log is kept"]
    where = f"in {quote(folder)}" if is_known else "elsewhere"
    return [f"{cause}, so what it writes {where} is lost when it ends"]
