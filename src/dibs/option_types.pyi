# Written by scripts/generate_options.py from dibs.model.options; do not edit.
# Both classes are built from that table at run time, where a type checker cannot see them.

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from signal import Signals
from typing import Literal, TypedDict

from msgspec import UNSET, Struct, UnsetType

from dibs.client.sdk.handle import Handle

class JobOptions(Struct, kw_only=True):
    gpus: int | float | str | None = None
    gpu_share: int | str | None = None
    gpu_memory: int | str | None = None
    devices: list[int] | str | None = None
    any_gpu: bool = False
    cpus: int | float | str | None = None
    memory: int | str | None = None
    resource: dict[str, int | float | str] | list[str] | None = None
    resources: dict[str, int | float | str] | None = None
    queue: str | None = None
    name: str | None = None
    priority: int | None = None
    env: dict[str, str] | list[str] | None = None
    cwd: str | None = None
    script: str | None = None
    output: str | None = None
    error: str | None = None
    append_output: bool | None = None
    interactive: bool | None = None
    port: bool | None = None
    no_wait: bool = False
    hold: bool = False
    dry_run: bool = False
    target: str | None = None
    image: str | None = None
    label: dict[str, str] | list[str] | None = None
    worker_labels: dict[str, str] | None = None
    node: list[str] | None = None
    exclude_node: list[str] | None = None
    nodes: int | None = None
    pass_env: list[str] | None = None
    fence: bool | None = None
    after: list[str] | None = None
    after_any: list[str] | None = None
    after_failed: list[str] | None = None
    one_at_a_time: bool | None = None
    at: str | None = None
    window: str | None = None
    timezone: str | None = None
    time_limit: int | float | str | UnsetType | None = UNSET
    warn_signal: int | str | None = None
    warn_before: int | float | str | None = None
    retries: int | None = None
    grace: int | float | str | None = None
    stop_signal: int | str | None = None
    no_preempt: bool | None = None
    notify: list[str] | str | None = None
    annotations: dict[str, str] | list[str] | None = None
    hardware_profile: str | None = None
    requires_approval: bool | None = None
    max_parallel: int | None = None
    inherited_env: dict[str, str] | None = None
    umask: int | None = None
    runner: list[str] | None = None
    terminal: list[int] | None = None
    rlimits: dict[str, int] | None = None
    nice: int | None = None
    git_root: str | None = None
    git_commit: str | None = None
    snapshot_of: str | None = None
    snapshot_words: dict[str, str] | None = None
    snapshot_sent: dict[str, str] | None = None
    import_hook: str | None = None

class SubmitOptions(TypedDict, total=False):
    """The options of `dibs submit`. None leaves one unstated."""

    gpus: float | str | None
    gpu_share: int | str | None
    gpu_memory: int | str | None
    devices: Sequence[int] | None
    cpus: int | float | str | None
    memory: int | str | None
    resources: Mapping[str, float | str] | None
    queue: str | None
    name: str | None
    priority: int | None
    env: Mapping[str, str | os.PathLike[str]] | None
    cwd: str | os.PathLike[str] | None
    script: str | bytes | os.PathLike[str] | None
    output: str | os.PathLike[str] | None
    error: str | os.PathLike[str] | None
    append_output: bool | None
    port: bool | None
    no_wait: bool | None
    hold: bool | None
    target: Literal["auto", "local", "worker", "kubernetes"] | None
    image: str | None
    worker_labels: Mapping[str, str] | None
    node: str | Sequence[str] | None
    exclude_node: str | Sequence[str] | None
    nodes: int | None
    pass_env: Sequence[str] | None
    fence: bool | None
    after: Handle | str | Sequence[Handle | str] | None
    after_any: Handle | str | Sequence[Handle | str] | None
    after_failed: Handle | str | Sequence[Handle | str] | None
    one_at_a_time: bool | None
    at: str | datetime | timedelta | None
    window: str | None
    timezone: str | None
    time_limit: float | str | timedelta | None
    warn_signal: str | Signals | None
    warn_before: float | str | timedelta | None
    retries: int | None
    grace: float | str | timedelta | None
    stop_signal: str | Signals | None
    no_preempt: bool | None
    notify: str | Sequence[str] | None
    annotations: Mapping[str, str] | None
    requires_approval: bool | None
