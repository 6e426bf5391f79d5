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


def apply_conditions(
    spec: JobSpec, options: JobOptions, ids: Mapping[str, str], now: float
) -> JobSpec:
    """Returns the spec with the stated conditions in place of its own. An empty value lifts one."""
    if states_dependencies(options):
        after = [Dependency(ids[reference]) for reference in options.after or ()]
        after += [Dependency(ids[reference], True) for reference in options.after_any or ()]
        after += [Dependency(ids[each], failure=True) for each in options.after_failed or ()]
        spec = replace(spec, after=tuple(dict.fromkeys(after)))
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
