"""`sacct`: what has become of jobs, for as long as dibs keeps them."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from dibs.model.errors import Invalid
from dibs.model.text import listing, printable, quote
from dibs.slurm import annotations, console
from dibs.slurm.queries import fetching
from dibs.slurm.queries.arguments import ONE_CLUSTER, Arguments, Syntax
from dibs.slurm.queries.fetching import FetchedJobs, JobId
from dibs.slurm.queries.filters import common_filters
from dibs.slurm.queries.jobs import SlurmJob, folded, read_state
from dibs.slurm.queries.sacct_fields import FIELDS, AccountingField, AccountingRow, accounted_state
from dibs.slurm.times import read_moment

_SYNTAX = Syntax(
    "Usage: sacct [OPTIONS]",
    f"""-A --account --accounts=, -L --allclusters, -X --allocations, -a --allusers, -b --brief,
    --delimiter=,
    -D --duplicates, -E --endtime=, -o --format --fields=, -h --help, -e --helpformat, -j --jobs=,
    -l --long, --name=, --noconvert, -N --nodelist=, -n --noheader, -p --parsable, -P --parsable2,
    -r --partition=, -q --qos=, -S --starttime=, -s --state=, -u --user --uid=, --units=,
    {ONE_CLUSTER}""",
    {
        "--json, --yaml": "`dibs list --format json` gives jobs as JSON",
        "-B --batch-script, --env-vars": "dibs shows nobody a job's script or environment",
        "-c --completion, -f --file=": "dibs has one record of jobs",
        "-T --truncate, --use-local-uid, -v --verbose, --whole-hetjob[=]": "leave it out",
        """-x --associations=, -C --constraints=, -F --flags=, -g --gid --group=, -I --ncpus=,
        -i --nnodes=, -R --reason=, -k --timelimit-min=, -K --timelimit-max=, -W --wckeys=""": (
            "dibs does not select jobs by that"
        ),
    },
    {"SACCT_FORMAT": "format"},
)
# The server's clock may be this far ahead, so "now" reaches so far.
_SKEW_SECONDS = 60
_USUAL = "jobid,jobname,partition,account,alloccpus,state,exitcode"
_SETS = {
    "brief": "jobid,state,exitcode",
    "long": """jobid,jobidraw,jobname,partition,maxvmsize,maxvmsizenode,maxvmsizetask,avevmsize,
    maxrss,maxrssnode,maxrsstask,averss,maxpages,maxpagesnode,maxpagestask,avepages,mincpu,
    mincpunode,mincputask,avecpu,ntasks,alloccpus,elapsed,state,exitcode,avecpufreq,reqcpufreqmin,
    reqcpufreqmax,reqcpufreqgov,reqmem,consumedenergy,maxdiskread,maxdiskreadnode,maxdiskreadtask,
    avediskread,maxdiskwrite,maxdiskwritenode,maxdiskwritetask,avediskwrite,reqtres,alloctres,
    tresusageinave,tresusageinmax,tresusageinmaxnode,tresusageinmaxtask,tresusageinmin,
    tresusageinminnode,tresusageinmintask,tresusageintot,tresusageoutmax,tresusageoutmaxnode,
    tresusageoutmaxtask,tresusageoutave,tresusageouttot""",
}


def main(words: list[str]) -> int:
    arguments = Arguments(_SYNTAX, words)
    if arguments.words:
        raise Invalid(f"Unknown arguments: {' '.join(arguments.words)}")
    if arguments.has("helpformat"):
        names = sorted((field.name for field in FIELDS if field.value), key=str.lower)
        for start in range(0, len(names), 4):
            print("".join(name.ljust(20) for name in names[start : start + 4]))
        return 0
    try:
        ids = fetching.read_ids(arguments.every("jobs"))
    except fetching.BadJobId as error:
        raise Invalid(f"Bad job/step specified: {error}") from None
    fields = _fields(arguments)
    _print(arguments, fields, _rows(arguments, ids))
    return 0


def _fields(arguments: Arguments) -> list[AccountingField]:
    sets = [names for option, names in _SETS.items() if arguments.has(option)]
    stated = arguments.every("format") if "format" in dict(arguments.given) or not sets else []
    fields: list[AccountingField] = []
    for word in filter(None, map(str.strip, (",".join([*stated, *sets]) or _USUAL).split(","))):
        name, _, width = word.lower().partition("%")
        if name == "all":
            fields += sorted(FIELDS, key=lambda field: field.name.lower())
            continue
        named = [field for field in FIELDS if field.name.lower() == name]
        starting = [field for field in FIELDS if field.name.lower().startswith(name)]
        if not (name and starting and re.fullmatch("(-?[0-9]{1,5})?", width)):
            raise Invalid(f'Invalid field requested: "{word}"')
        field = (named or starting)[0]
        fields.append(field._replace(width=int(width or 0) or field.width))
    if blank := [field.name for field in fields if field.value is None]:
        console.say(f"dibs does not record {listing(blank)}, so that is left blank")
    return fields


def _window(arguments: Arguments) -> tuple[float, float]:
    """Returns the times between which a job must have been eligible, or in one of the states."""
    now = datetime.now().replace(microsecond=0)  # noqa: DTZ005
    midnight = now.replace(hour=0, minute=0, second=0)

    def stated(option: str) -> float | None:
        if (text := arguments.last(option)) is None:
            return None
        try:
            return read_moment(text, ahead=False).timestamp()
        except ValueError as error:
            raise Invalid(f"Invalid time specification {quote(text)}: {error}") from None

    start, end = stated("starttime"), stated("endtime")
    is_instant = arguments.has("state") and not arguments.has("jobs")
    if start is None:
        start = 0 if arguments.has("jobs") else (now if is_instant else midnight).timestamp()
    if end is None:
        end = start if is_instant else now.timestamp() + _SKEW_SECONDS
    if end < start:
        raise Invalid("the start time is after the end time")
    return start, end


def _rows(arguments: Arguments, ids: Sequence[JobId]) -> Iterator[AccountingRow]:
    start, end = _window(arguments)
    filters, unit = _filters(arguments, start, end), _unit(arguments)
    users = arguments.items("user")
    is_everyones = arguments.has("allusers") or ids or os.getuid() == 0
    found = fetching.fetch(
        console.connect(),
        ids,
        users,
        mine=not (users or is_everyones),
        names=arguments.items("name"),
        ended_since=start,
        details=True,
    )
    if found.unknown_users:
        raise Invalid(f"Invalid user id: {found.unknown_users[0]}")
    jobs = found.jobs
    if arguments.has("duplicates"):
        jobs = [run for job in jobs for run in _runs(job)]
    jobs = folded(job for job in jobs if all(is_wanted(job) for is_wanted in filters))
    steps = _steps_asked(found, ids)
    # Slurm gives an array's own id to its last job, and Snakemake looks for it there.
    last = {} if ids else {job.array_number: job.brief["number"] for job in found.jobs}

    def rows_of(job: SlurmJob) -> Iterator[AccountingRow]:
        is_last = last.get(job.array_number) == job.brief["number"]
        raw_id = job.array_number if job.array_number and is_last else job.number
        asked = steps.get(job.brief["number"], {None})
        if None in asked:
            yield AccountingRow(job, raw_id, None, unit)
        step = "batch" if job.is_batch else "0"
        is_kept = job.started and job.note(annotations.SUBMITTED_BY) != "salloc"
        if is_kept and asked & {None, step} and not arguments.has("allocations"):
            yield AccountingRow(job, raw_id, step, unit)

    return (row for job in jobs for row in rows_of(job))


def _steps_asked(found: FetchedJobs, ids: Sequence[JobId]) -> dict[int, set[str | None]]:
    """Returns the steps that the ids name, by their job's number. None is the whole job."""
    asked: dict[int, set[str | None]] = {}
    for each, jobs in found.by_id(ids).items():
        for job in jobs:
            asked.setdefault(job.brief["number"], set()).add(each.step)
    return asked


def _runs(job: SlurmJob) -> list[SlurmJob]:
    """Returns a job's earlier runs, and then the job."""
    return [*(SlurmJob(job.brief, each) for each in job.attempts if each is not job.run), job]


def _unit(arguments: Arguments) -> str | None:
    if (text := arguments.last("units")) is None:
        return "M" if arguments.has("noconvert") else None
    if not re.fullmatch("[KMGTP]", text.upper()):
        raise Invalid(f"Invalid --units specification {quote(text)}: write K, M, G, T or P")
    return text.upper()


def _filters(arguments: Arguments, start: float, end: float) -> list[Callable[[SlurmJob], bool]]:
    if unknown := [word for word in arguments.items("state") if not read_state(word)]:
        raise Invalid(f"unrecognized job state value {quote(unknown[0])}")
    states = set(filter(None, map(read_state, arguments.items("state"))))

    # Over a stretch of time, a job also counts in the states that it has passed through.
    looks_back = start < end and not arguments.has("jobs")

    def overlaps(first: float | None, last: float | None) -> bool:
        return first is not None and first < end + 1 and (last or end) >= start

    def was_in_state(job: SlurmJob) -> bool:
        state = accounted_state(job)
        spans = {
            "PENDING": (job.eligible, job.started or job.ended),
            "RUNNING": (job.started, job.ended),
        }
        spans.setdefault(state, (job.ended, job.ended))
        counted = states.intersection(spans if looks_back else [state])
        return any(overlaps(*spans[each]) for each in counted)

    filters: list[tuple[object, Callable[[SlurmJob], bool]]] = [
        (states, was_in_state),
        (not (states or arguments.has("jobs")), lambda job: overlaps(job.eligible, job.ended)),
        (arguments.has("endtime"), lambda job: job.brief["queued_at"] < end + 1),
    ]
    return common_filters(arguments) + [is_wanted for stated, is_wanted in filters if stated]


def _print(
    arguments: Arguments, fields: Sequence[AccountingField], rows: Iterator[AccountingRow]
) -> None:
    is_parsable, between = (
        arguments.has("parsable", "parsable2"),
        arguments.last("delimiter") or "|",
    )

    def line(cells: list[str], cut: str = "+") -> str:
        if is_parsable:
            return between.join(cells) + ("\n" if arguments.has("parsable2") else f"{between}\n")
        fitted = (_fitted(text, f.width, cut) for text, f in zip(cells, fields, strict=True))
        return " ".join(fitted) + " \n"

    if not arguments.has("noheader"):
        sys.stdout.write(line([field.name for field in fields], cut=""))
        if not is_parsable:
            sys.stdout.write(line(["-" * abs(field.width) for field in fields]))
    for row in rows:
        sys.stdout.write(line([printable(str(f.value(row))) if f.value else "" for f in fields]))


def _fitted(text: str, width: int, cut: str) -> str:
    if len(text) > abs(width):
        return text[: abs(width) - len(cut)] + cut
    return text.rjust(width) if width > 0 else text.ljust(-width)
