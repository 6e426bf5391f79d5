"""`squeue`: the jobs that wait or run."""

import sys
import time
from collections.abc import Sequence

from dibs.client.connection import Connection
from dibs.model.errors import Invalid, NotFound
from dibs.slurm import console
from dibs.slurm.queries import columns, fetching
from dibs.slurm.queries.arguments import ONE_CLUSTER, Arguments, Syntax
from dibs.slurm.queries.columns import FormatColumn
from dibs.slurm.queries.filters import common_filters
from dibs.slurm.queries.job_fields import FIELDS, PLAIN_LETTERS
from dibs.slurm.queries.jobs import STATES, UNFINISHED_STATES, SlurmJob, folded, read_state

_SYNTAX = Syntax(
    "Usage: squeue [OPTIONS]",
    f"""-A --account --accounts=, -a --all, -r --array, -o --format=, -O --Format=, --help, --hide,
    -i --iterate=, -j --jobs --job[=], -l --long, --me, -n --name=, -h --noheader,
    -w --nodelist --node --nodes=, -p --partition --partitions=, -P --priority, -q --qos=,
    -S --sort=, --start, -t --states --state=, -u --user --users=, --sibling, {ONE_CLUSTER}""",
    {
        "-s --steps[=]": "dibs keeps no list of a job's steps",
        "--json, --yaml": "`dibs list --format json` gives jobs as JSON",
        "-L --licenses=, -R --reservation=": "dibs does not keep that with a job",
        "--array-unique, --noconvert, -v --verbose": "leave it out",
    },
    {
        "SQUEUE_ACCOUNT": "account",
        "SQUEUE_ARRAY": "array",
        "SQUEUE_FORMAT": "format",
        "SQUEUE_FORMAT2": "Format",
        "SQUEUE_NAMES": "name",
        "SQUEUE_PARTITION": "partition",
        "SQUEUE_QOS": "qos",
        "SQUEUE_SORT": "sort",
        "SQUEUE_STATES": "states",
        "SQUEUE_USERS": "user",
    },
)
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_STARTS = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"


def main(words: list[str]) -> int:
    arguments = Arguments(_SYNTAX, words)
    # The list of -j is optional, so that after a blank it is a word of its own.
    if arguments.words[arguments.has("jobs") :]:
        raise Invalid(f"Unrecognized option: {arguments.words[-1]}")
    try:
        ids = fetching.read_ids([*arguments.every("jobs"), *arguments.words])
    except fetching.BadJobId as error:
        raise Invalid(f"Invalid job id: {error}") from None
    table, connection = _columns(arguments), console.connect()
    try:
        columns.print_tables(arguments, lambda: (table, _jobs(connection, arguments, ids, table)))
    except NotFound as error:
        print(f"slurm_load_jobs error: {error}", file=sys.stderr)
        return 1
    return 0


def _columns(arguments: Arguments) -> list[FormatColumn]:
    given = dict(arguments.given)
    if "format" not in given and (long := given.get("Format")):
        return columns.long_format(long, FIELDS, "job")
    usual = _STARTS if "start" in given else _LONG if "long" in given else None
    if short := given.get("format") or usual or arguments.last("format"):
        return columns.short_format(short, FIELDS, "job")
    if long := arguments.last("Format"):
        return columns.long_format(long, FIELDS, "job")
    return columns.short_format(_USUAL, FIELDS, "job")


def _jobs(
    connection: Connection,
    arguments: Arguments,
    ids: Sequence[fetching.JobId],
    table: Sequence[FormatColumn],
) -> list[SlurmJob]:
    """Returns the rows in order. Raises `NotFound` if the only job named is unknown."""
    states = _states(arguments)
    order = arguments.last("sort") or ("S" if arguments.has("start") else "P,t,-p")
    letters = {each.field.letter for each in table if each.field} | set(filter(str.isalpha, order))
    since = None if states <= UNFINISHED_STATES else time.time() - fetching.RECENT_SECONDS
    users, mine, names = arguments.items("user"), arguments.has("me"), arguments.items("name")
    details = arguments.has("account", "qos") or not letters <= PLAIN_LETTERS
    jobs, unknown = fetching.fetch(connection, ids, users, mine, names, since, details)
    for user in unknown:
        console.error(f"Invalid user: {user}")
    if len(ids) == 1 and not jobs and not _exists(connection, ids[0]):
        raise NotFound("Invalid job id specified")
    jobs = [job for job in jobs if job.state in states]
    for is_wanted in common_filters(arguments):
        jobs = list(filter(is_wanted, jobs))
    if not arguments.has("array"):
        jobs = folded(jobs)
    columns.sort_rows(jobs, order, FIELDS)
    return jobs


def _exists(connection: Connection, job: fetching.JobId) -> bool:
    since = time.time() - fetching.RECENT_SECONDS
    return bool(fetching.fetch(connection, [job._replace(indices=None)], ended_since=since).jobs)


def _states(arguments: Arguments) -> frozenset[str]:
    words = arguments.items("states")
    if not words:
        return frozenset({"PENDING"}) if arguments.has("start") else UNFINISHED_STATES
    if "all" in map(str.lower, words):
        return frozenset(STATES)
    if unknown := [word for word in words if not read_state(word)]:
        console.error(f"Invalid job state specified: {unknown[0]}")
        raise Invalid(f"Valid job states include: {','.join(STATES)}")
    return frozenset(filter(None, map(read_state, words)))
