"""A submission as it arrives. `dibs.control.drafting.spec` checks the values."""

from msgspec import UNSET, Struct, UnsetType


class JobOptions(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The options of `dibs submit`.

    Null means the default or, in a retry or an edit, as before; there it lifts a `time_limit`.
    """

    gpus: int | str | None = None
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
    inherited_env: dict[str, str] | None = None
    cwd: str | None = None
    umask: int | None = None
    rlimits: dict[str, int] | None = None
    nice: int | None = None
    target: str | None = None
    label: dict[str, str] | list[str] | None = None
    worker_labels: dict[str, str] | None = None
    time_limit: int | float | str | UnsetType | None = UNSET
    retries: int | None = None
    grace: int | float | str | None = None
    stop_signal: int | str | None = None
    no_preempt: bool | None = None
    no_wait: bool = False
    dry_run: bool = False
    requires_approval: bool | None = None
    hardware_profile: str | None = None
    image: str | None = None
    nodes: int | None = None
    fence: bool | None = None
    after: list[str] | None = None
    after_any: list[str] | None = None
    at: str | None = None
    window: str | None = None
    timezone: str | None = None
    pass_env: list[str] | None = None
    notify: list[str] | str | None = None
    max_parallel: int | None = None
    git_root: str | None = None
    git_commit: str | None = None
    snapshot_of: str | None = None
    snapshot_words: dict[str, str] | None = None
    import_hook: str | None = None


class Submission(JobOptions, kw_only=True):
    """One of `command`, `shell` and `config_name`, with options."""

    command: list[str] | None = None
    shell: bool | str = False
    config_name: str | None = None
    config_files: dict[str, str] | None = None
    sweep: dict[str, list[str | int | float]] | None = None
    array: str | None = None
    booking: bool = False
    preferred_node: str | None = None

    @property
    def makes_group(self) -> bool:
        return (self.sweep, self.array, self.max_parallel) != (None, None, None)


class Edit(JobOptions, kw_only=True):
    before: str | None = None
