"""The rules for a job that reads from a terminal, or from input that a client sends it."""

from msgspec.structs import replace

from dibs.model.errors import Invalid
from dibs.model.job import JobSpec
from dibs.model.submission import JobOptions

NOT_IN_SWEEPS = "interactive is for single jobs, since one input cannot feed a sweep or an array"


def checked(spec: JobSpec, options: JobOptions) -> JobSpec:
    """Returns the spec, without a terminal unless it is interactive."""
    if not spec.interactive:
        if options.terminal is not None:
            raise Invalid("terminal goes with interactive")
        return replace(spec, terminal=None) if spec.terminal else spec
    if spec.point:
        raise Invalid(NOT_IN_SWEEPS)
    if spec.retries and not spec.terminal:
        raise Invalid(
            "retries: a job that reads piped input cannot run again, since dibs keeps none of "
            "that; have it read a file"
        )
    return spec


def how_to_enter(spec: JobSpec) -> str:
    """Returns the remark for an interactive job that has been made with nobody attached."""
    if spec.terminal:
        return "it is interactive; `dibs attach` gives you its terminal"
    return "it waits for its input, which `dibs attach JOB < FILE` gives it"
