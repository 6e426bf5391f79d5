"""Turns the draft of a sweep or an array into one draft for each of its jobs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from msgspec import json
from msgspec.structs import replace

from dibs.configs import CONFIG_FILE, ENV_FILE
from dibs.control.drafting import (
    annotations,
    interactive,
    launch_checks,
    output_folders,
    simpletuner,
)
from dibs.control.drafting.cloud import for_cloud
from dibs.control.drafting.spec import Context, JobDraft, digest_of, with_files_kept
from dibs.model import placeholders
from dibs.model.errors import Invalid, Rejected, TooLarge
from dibs.model.job import JobRecord, JobSpec, Payload, SweepPoint
from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.submission import JobOptions, Submission
from dibs.model.text import check_name, did_you_mean, listing, quote
from dibs.model.units import format_size

_INDEX = "index"
_LIKE_INDEX = frozenset({"i", "id", "idx", "INDEX", "Index", "array", "DIBS_INDEX"})
_INDEX_RANGE = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15})(?::([1-9][0-9]{0,14}))?)?")
_MOST_BYTES = 256 * 2**20
# Above what a submission may take, so that a sweep at that limit can still be edited and retried.
_MOST_REDRAFTED_BYTES = _MOST_BYTES * 3 // 2
_LONGEST_VALUE = 4096
_MOST_AXES = 64


def expand(template: JobDraft, submission: Submission, context: Context) -> list[JobDraft]:
    axes, spec = _axes(submission), template.spec
    size = math.prod(map(len, axes.values()))
    if size > MAX_BATCH_JOBS:
        raise TooLarge(f"a sweep may hold {MAX_BATCH_JOBS:,} jobs, not {size:,}")
    if spec.wants_port:
        placeholders.refuse_port_name(axes)
    if template.no_wait:
        raise Invalid("no_wait is for single jobs")
    if spec.interactive:
        raise Invalid(interactive.NOT_IN_SWEEPS)
    most = _most_at_once(submission)
    payload = json.decode(template.payload, type=Payload)
    config = payload.config_files.get(CONFIG_FILE, "")
    texts = [*_own_words(spec), *payload.env.values(), *payload.config_env.values()]
    # A config that is only variables has them filled in as each job starts.
    named_in_config = placeholders.names_in([config, *payload.config_env.values()])
    in_config = bool(config) and not axes.keys().isdisjoint(named_in_config)
    if in_config:
        texts.append(config)
    _check_use(submission, placeholders.names_in(texts))
    _check_size(axes, size, texts, len(template.payload) * in_config + _other_bytes(spec))

    warnings = (*template.warnings, *_placeholder_warnings(axes, texts, payload))
    warnings += tuple(output_folders.warnings(spec, axes))
    template = replace(template, warnings=(*warnings, *_check_output_dir(spec, payload, axes)))
    drafts, title, trials = [], spec.title, launch_checks.SweepTrials(spec, payload)
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        point = SweepPoint(tuple(values.items()), title, most)
        draft = replace(template, spec=_filled(spec, point, values, submission.shell is not False))
        own = payload
        if in_config:
            own = _filled_config(payload, values)
            encoded = json.encode(own)
            draft = replace(draft, payload=encoded, payload_digest=digest_of(encoded))
        try:
            trials.check(draft.spec, own, values)
            if spec.cloud:
                account, is_private = context.account, context.cloud_is_private
                for_cloud(draft.spec, own, submission, context.settings, account, is_private)
        except (Invalid, Rejected) as error:
            shown = listing([f"{name}={quote(value)}" for name, value in values.items()])
            raise type(error)(f"sweep: with {shown}, {error}") from None
        drafts.append(draft)
    return with_files_kept(drafts)


class Redrafts:
    """The drafts of an edit or a retry. Equal payloads are kept once, and their size is limited."""

    def __init__(self) -> None:
        self.drafts: list[JobDraft] = []
        self._payloads: dict[str, bytes] = {}
        self._bytes = 0

    def add(self, draft: JobDraft) -> None:
        if draft.payload_digest not in self._payloads:
            self._payloads[draft.payload_digest] = draft.payload
            self._bytes += len(draft.payload)
        self._bytes += _other_bytes(draft.spec)
        if self._bytes > _MOST_REDRAFTED_BYTES:
            raise TooLarge(
                f"with these options, the jobs would take over {format_size(_MOST_REDRAFTED_BYTES)}"
                ", since each keeps its own copy of its annotations, and of its variables if its "
                "config has swept values"
            )
        self.drafts.append(replace(draft, payload=self._payloads[draft.payload_digest]))


def check_max_parallel(most: int | None) -> int | None:
    if most is not None and not 1 <= most <= MAX_BATCH_JOBS:
        raise Invalid(f"max_parallel must be from 1 to {MAX_BATCH_JOBS:,}, not {quote(most)}")
    return most


def refuse_max_parallel(job: JobRecord, options: JobOptions) -> None:
    if options.max_parallel is not None:
        raise Invalid(f"max_parallel is for a sweep or an array, and {job.id} is one job")


def _own_words(spec: JobSpec) -> tuple[str, ...]:
    return () if spec.config and spec.config.uses_launcher else spec.command


def _filled(spec: JobSpec, point: SweepPoint, values: Mapping[str, str], shell: bool) -> JobSpec:
    if shell and not spec.config:
        command = (*spec.command[:-1], placeholders.fill_shell(spec.command[-1], values))
    else:
        command = tuple([placeholders.fill(word, values) for word in _own_words(spec)])
    if command and not command[0]:
        raise Invalid("sweep: an empty value leaves a job without a program")
    name = spec.name
    if name and "{" in name:
        name = check_name("a name with its values filled in", placeholders.fill(name, values))
    return replace(spec, command=command or spec.command, name=name, point=point)


def _filled_config(payload: Payload, values: Mapping[str, str]) -> Payload:
    config = placeholders.fill_json(payload.config_files[CONFIG_FILE], values)
    return replace(
        payload,
        config_files=payload.config_files | {CONFIG_FILE: config},
        config_env={k: placeholders.fill(text, values) for k, text in payload.config_env.items()},
    )


def _axes(submission: Submission) -> dict[str, Sequence[str]]:
    axes: dict[str, Sequence[str]] = {}
    if len(submission.sweep or ()) > _MOST_AXES:
        raise TooLarge(f"a sweep may have {_MOST_AXES} names")
    for name, stated in (submission.sweep or {}).items():
        if not re.fullmatch(placeholders.NAME, check_name("a name in sweep", name)):
            raise Invalid(f"sweep: {quote(name)} is not a name like lr or batch_size")
        axes[name] = values = [str(value) for value in stated]
        if not values:
            raise Invalid(f"sweep: {name} has no values")
        if any("\0" in value or len(value) > _LONGEST_VALUE for value in values):
            raise Invalid(
                f"sweep: a value of {name} has a NUL, or over {_LONGEST_VALUE} characters"
            )
    if submission.array is not None:
        if _INDEX in axes:
            raise Invalid(f"sweep: the name {_INDEX} is taken by the array")
        axes[_INDEX] = _indices(submission.array.partition("%")[0])
    if not axes:
        raise Invalid("max_parallel needs a sweep or an array, and a sweep needs a name and values")
    return axes


def _most_at_once(submission: Submission) -> int | None:
    """Returns `max_parallel`, which Slurm's users write after the indices, as in 0-99%4."""
    _, percent, most = (submission.array or "").partition("%")
    if not percent:
        return check_max_parallel(submission.max_parallel)
    if not re.fullmatch("[0-9]{1,15}", most) or submission.max_parallel is not None:
        raise Invalid("array: % takes a number, as in 0-99%4, and stands in place of max_parallel")
    return check_max_parallel(int(most))


def _indices(text: str) -> list[str]:
    ranges = []
    for part in text.split(","):
        if not (found := _INDEX_RANGE.fullmatch(part.strip())):
            raise Invalid(f"array: {quote(text)} is not like 0-99, 1,5,10-12 or 0-99:10")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
        if not ranges[-1]:
            raise Invalid(f"array: {quote(part)} ends before it starts")
    if (size := sum(map(len, ranges))) > MAX_BATCH_JOBS:
        raise TooLarge(f"an array may hold {MAX_BATCH_JOBS:,} jobs, not {size:,}")
    return list(dict.fromkeys(str(index) for indices in ranges for index in indices))


def _check_use(submission: Submission, used: Sequence[str]) -> None:
    """Refuses a name that no placeholder uses, since its jobs would all be the same."""
    for name in submission.sweep or ():
        if name not in used:
            unknown = set(used).difference(submission.sweep or ())
            raise Invalid(
                f"sweep: {{{name}}} is nowhere in the command, an --env value or the config, so "
                f"its jobs would all be the same{did_you_mean(name, unknown)}"
            )


def _check_output_dir(
    spec: JobSpec, payload: Payload, axes: Mapping[str, Sequence[str]]
) -> list[str]:
    """Refuses trainings that would resume from each other's checkpoints. Returns warnings.

    A config's own command may share its folder on purpose, and each cloud job has its own disk.
    """
    if not spec.config or spec.cloud:
        return []
    folder = simpletuner.output_dir(payload)
    used = placeholders.names_in([folder or "", *_own_words(spec)])
    missing = [name for name, values in axes.items() if len(values) > 1 and name not in used]
    trains = simpletuner.trains_snapshot(spec.command)
    if not missing or not (folder or trains):
        return []
    shared = f"the output_dir {quote(folder)}" if folder else "the default output_dir"
    problem = (
        f"its jobs would share {shared}, and overwrite each other's checkpoints; put "
        f"{{{missing[0]}}} in the config's output_dir"
    )
    if trains:
        raise Invalid(f"sweep: {problem}")
    return [problem]


def _placeholder_warnings(
    axes: Mapping[str, Sequence[str]], texts: Sequence[str], payload: Payload
) -> Iterator[str]:
    """Yields warnings of placeholders that stay as written, which is allowed but rarely meant."""
    for written, name in dict(placeholders.formats_in(texts)).items():
        if name in axes:
            yield f"{quote(written)} stays as written; only a plain {{{name}}} is filled in"
    used = placeholders.names_in(texts)
    if _INDEX in axes and _INDEX not in used:
        for name in sorted(_LIKE_INDEX.intersection(used).difference(axes)):
            yield f"{{{name}}} stays as written; an array fills in {{{_INDEX}}}"
    for file, text in payload.config_files.items():
        if file not in (CONFIG_FILE, ENV_FILE):
            for name in sorted(axes.keys() & placeholders.names_in([text])):
                yield f"{{{name}}} stays as written in {quote(file)}, which is copied as it is"


def _other_bytes(spec: JobSpec) -> int:
    """Returns the size of the other long texts that each job of a sweep has a copy of."""
    texts = (spec.output or "", spec.error or "", *spec.request.nodes, *spec.request.excluded_nodes)
    return sum(map(len, texts)) + annotations.size_of(spec.annotations)


def _check_size(
    axes: Mapping[str, Sequence[str]], size: int, texts: Sequence[str], other_bytes: int
) -> None:
    longest = {name: len(name) + max(map(len, values)) for name, values in axes.items()}
    filled_in = sum(longest.get(name, 0) for name in (*axes, *placeholders.names_in(texts)))
    if (total := size * (sum(map(len, texts)) + filled_in + other_bytes)) > _MOST_BYTES:
        raise TooLarge(
            f"the jobs of a sweep may take {format_size(_MOST_BYTES)} in all, and these would "
            f"take up to {format_size(total)}"
        )
