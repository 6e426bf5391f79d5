"""A submission as it arrives. `control/drafting` checks the values."""

from typing import TYPE_CHECKING, Any

from msgspec import UNSET, UnsetType, defstruct

from dibs.model.options import OPTIONS, Option

_DESCRIPTION = """The options of `dibs submit`.

Null means the default or, in a retry or an edit, as before; there it lifts a `time_limit`.
"""


def _wire_field(option: Option) -> tuple[str, Any, Any]:
    """Returns the name, the type and the default of an option's field."""
    if option.kind.unstated == "absent":
        return option.name, option.kind.wire | UnsetType | None, UNSET
    if option.kind.unstated == "false":
        return option.name, option.kind.wire, False
    return option.name, option.kind.wire | None, None


if TYPE_CHECKING:
    from dibs.option_types import JobOptions as JobOptions
else:
    JobOptions = defstruct(
        "JobOptions",
        map(_wire_field, OPTIONS.values()),
        module=__name__,
        namespace={"__doc__": _DESCRIPTION},
        kw_only=True,
        forbid_unknown_fields=True,
        omit_defaults=True,
    )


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
