"""A job's `output` and `error` files: their patterns' checks, and the paths that those name."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from dibs.model.backend_messages import AttemptRef, RunOptions
from dibs.model.errors import Invalid
from dibs.model.file_patterns import OWN_NAMES, fill_pattern, names_in_pattern
from dibs.model.job import JobRecord, JobSpec
from dibs.model.scripts import SCRIPT_PLACEHOLDER
from dibs.model.submission import JobOptions
from dibs.model.text import did_you_mean, listing, quote

# A pattern with one of these names a file of its own for each job.
_UNIQUE = frozenset({"number", "id"})


def check(spec: JobSpec, options: JobOptions, swept: Collection[str]) -> None:
    """Refuses patterns that cannot be filled in, and options that could have no effect."""
    known = [*OWN_NAMES, *swept]
    for option, pattern in (("output", spec.output), ("error", spec.error)):
        for name in names_in_pattern(pattern or ""):
            if name == "index" and name not in known:
                raise Invalid(f"{option}: {{index}} is for an array; one job has a {{number}}")
            if name not in known:
                hint = did_you_mean(name, known) or f"; there are {listing(known, most=16)}"
                raise Invalid(f"{option}: there is no placeholder {quote(name)}{hint}")
    if options.append_output and not (spec.output or spec.error):
        raise Invalid("append_output goes with output or error")
    if spec.error and spec.terminal:
        raise Invalid("error: a terminal does not keep standard error apart; output takes both")


def shared_among(specs: Sequence[JobSpec]) -> str | None:
    """Returns a warning if some of a sweep's jobs would write the same file."""
    paths: Counter[str] = Counter()
    for spec in (spec for spec in specs if spec.output or spec.error):
        values = {"name": _name_of(spec)} | _swept(spec)
        unique = _UNIQUE.difference(values)
        patterns = filter(None, (spec.output, spec.error))
        own = {fill_pattern(p, values) for p in patterns if unique.isdisjoint(names_in_pattern(p))}
        paths.update({os.path.normpath(path) for path in own} - {os.devnull})
    if not (shared := [path for path, jobs in paths.items() if jobs > 1]):
        return None
    return (
        f"{paths[shared[0]]:,} jobs share the file {quote(shared[0])}, so each adds to it and "
        "their lines may mix; {number} in its name gives each a file of its own"
    )


def for_replica(options: RunOptions, job: JobRecord, ref: AttemptRef) -> RunOptions:
    """Returns the options with the paths of one replica's files in place of the patterns."""
    swept = _swept(job.spec)
    values = _values_of(job, {"rank": str(ref.rank), "attempt": str(ref.number), "node": ref.node})

    def path(pattern: str | None) -> str | None:
        # Replicas that shared a file would empty it under each other, and garble it over NFS.
        if pattern and (not ref.rank or "rank" in set(names_in_pattern(pattern)).difference(swept)):
            return fill_pattern(pattern, values)
        return None

    output, error = path(options.output), path(options.error)
    if output and error and os.path.normpath(output) == os.path.normpath(error):
        error = None  # one pipe keeps the order of their lines
    append = options.append_output or ref.number > 1 or job.retry_of is not None
    return replace(options, output=output, error=error, append_output=append)


def path_of(job: JobRecord, pattern: str) -> str:
    """Returns the file of a job's rank 0, in its last attempt or else as far as it is known."""
    known = {"rank": "0"}
    if job.attempts:
        known |= {"attempt": str(job.attempts[-1].number), "node": job.attempts[-1].nodes[0]}
    return os.path.join(job.spec.cwd, fill_pattern(pattern, _values_of(job, known)))


def _values_of(job: JobRecord, of_replica: Mapping[str, str]) -> dict[str, str]:
    """Returns what the placeholders stand for. A sweep's own names come first."""
    return {
        "number": str(job.number),
        "id": job.id,
        "group_number": str(job.group_number or job.number),
        "group": job.group_id or job.id,
        "name": _name_of(job.spec),
        "user": job.user,
        **of_replica,
        **_swept(job.spec),
    }


def _name_of(spec: JobSpec) -> str:
    if spec.name or spec.config:
        return spec.title
    return "script" if spec.command[0] == SCRIPT_PLACEHOLDER else os.path.basename(spec.command[0])


def _swept(spec: JobSpec) -> dict[str, str]:
    return dict(spec.point.values) if spec.point else {}
