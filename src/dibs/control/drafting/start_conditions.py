"""Reads the options that say when a job may start."""

from collections.abc import Mapping

from msgspec.structs import replace

from dibs.model.errors import TooLarge
from dibs.model.job import Dependency, JobSpec
from dibs.model.options import DEPENDENCY_OPTIONS, naming
from dibs.model.start_times import read_moment, read_window
from dibs.model.submission import JobOptions

_MOST_DEPENDENCIES = 1000
_LIFTS = ("", "none")


def references_in(options: JobOptions) -> list[str]:
    named = [each for name in DEPENDENCY_OPTIONS for each in getattr(options, name) or ()]
    if len(named) > _MOST_DEPENDENCIES:
        raise TooLarge(f"a job may follow {_MOST_DEPENDENCIES:,} others; a group counts as one")
    return named


def states_dependencies(options: JobOptions) -> bool:
    """Whether the options say what the job follows, in place of all that it followed before."""
    return any(getattr(options, name) is not None for name in DEPENDENCY_OPTIONS)


def dependencies_in(
    after: list[str] | None,
    after_any: list[str] | None,
    after_failed: list[str] | None,
    ids: Mapping[str, str],
) -> tuple[Dependency, ...]:
    found = [Dependency(ids[reference]) for reference in after or ()]
    found += [Dependency(ids[reference], any_end=True) for reference in after_any or ()]
    found += [Dependency(ids[reference], failure=True) for reference in after_failed or ()]
    return tuple(dict.fromkeys(found))


def apply_times(spec: JobSpec, options: JobOptions, now: float) -> JobSpec:
    """Returns the spec with the stated times in place of its own. An empty value lifts one."""
    if (at := options.at) is not None:
        with naming("at"):
            moment = (
                None if at.strip().lower() in _LIFTS else read_moment(at, options.timezone, now)
            )
        spec = replace(spec, not_before=moment)
    if (window := options.window) is not None:
        lifts = window.strip().lower() in _LIFTS
        with naming("window"):
            hours = None if lifts else read_window(window, options.timezone)
        spec = replace(spec, window=hours)
    return spec
