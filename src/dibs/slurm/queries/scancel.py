"""`scancel`: cancels jobs, or sends them a signal."""

import sys
from collections.abc import Callable, Sequence

from dibs.client.connection import Connection
from dibs.model.errors import DibsError, Forbidden, Invalid
from dibs.model.job_numbers import Numbered
from dibs.model.text import printable
from dibs.slurm import console, values
from dibs.slurm.queries import fetching
from dibs.slurm.queries.arguments import ONE_CLUSTER, Arguments, Syntax
from dibs.slurm.queries.fetching import FetchedJobs, JobId
from dibs.slurm.queries.filters import common_filters
from dibs.slurm.queries.jobs import SlurmJob, read_state

_SYNTAX = Syntax(
    "Usage: scancel [OPTIONS] [JOB[_INDEX][.STEP]]...",
    f"""-A --account=, -b --batch, --ctld, -f --full, --help, -H --hurry, -i --interactive, --me,
    -n --name --jobname=, -w --nodelist=, -p --partition=, -q --qos=, -Q --quiet, -s --signal=,
    -t --state=, -u --user=, -v --verbose, {ONE_CLUSTER}""",
    {"-R --reservation=, --sibling=, --wckey=": "dibs does not select jobs by that"},
    {
        "SCANCEL_ACCOUNT": "account",
        "SCANCEL_NAME": "name",
        "SCANCEL_PARTITION": "partition",
        "SCANCEL_QOS": "qos",
        "SCANCEL_STATE": "state",
        "SCANCEL_USER": "user",
    },
)
_FILTERS = ("account", "me", "name", "nodelist", "partition", "qos", "state", "user")
_AT_A_TIME = 10_000


def main(words: list[str]) -> int:
    arguments = Arguments(_SYNTAX, words)
    try:
        ids = fetching.read_ids(arguments.words)
    except fetching.BadJobId as error:
        raise Invalid(f"Invalid job id {error}") from None
    # An unset variable, as in `scancel -n "$NAME"`, must not widen the choice to every job.
    for name, value in arguments.given:
        if name in _FILTERS and name != "me" and not value.strip(", "):
            raise Invalid(f"--{name} is empty")
    if not ids and (arguments.words or not arguments.has(*_FILTERS)):
        raise Invalid("No job identification provided")
    try:
        signal = (
            values.signal_name(arguments.last("signal") or "") if arguments.has("signal") else None
        )
    except ValueError:
        print(f"Unknown job signal: {printable(arguments.last('signal') or '')}", file=sys.stderr)
        return 1
    return _Cancelling(console.connect(), arguments, signal).run(ids)


class _Cancelling:
    def __init__(self, connection: Connection, arguments: Arguments, signal: str | None) -> None:
        self._connection, self._arguments, self._signal = connection, arguments, signal
        self._status = 0
        self._whole_arrays: set[int] = set()  # the numbers of those that are cancelled as one

    def run(self, ids: Sequence[JobId]) -> int:
        arguments, filters = self._arguments, _filters(self._arguments)
        found = self._fetch_at_once(ids) or self._fetch_when_added(ids)
        if found.unknown_users:
            raise Invalid(f"Invalid user name: {found.unknown_users[0]}")
        targets: dict[tuple[SlurmJob, str | None], None] = {}
        for each, jobs in (found.by_id(ids) if ids else {None: found.jobs}).items():
            if each and not jobs and not arguments.has(*_FILTERS):
                self._note_missing(each)
            wanted = (job for job in jobs if all(is_wanted(job) for is_wanted in filters))
            targets |= dict.fromkeys((job, each.step if each else None) for job in wanted)
        cancelled = []
        for job, step in targets:
            if step is None and self._signal in (None, "SIGKILL"):
                cancelled += [job] if self._is_confirmed(job, "Cancel") else []
            elif self._is_confirmed(job, "Signal"):
                self._send_signal(job, step, is_named=bool(ids))
        for start in range(0, len(cancelled), _AT_A_TIME):
            self._cancel(cancelled[start : start + _AT_A_TIME])
        return self._status

    def _fetch_at_once(self, ids: Sequence[JobId]) -> FetchedJobs | None:
        """Returns the jobs of plain ids to cancel, unless some of them may be yet to be added.

        It waits for no array, which a full disk may hold up; the server cancels the rest of one.
        """
        is_plain = self._signal in (None, "SIGKILL") and not any(each.step for each in ids)
        if not is_plain or self._arguments.has("interactive", *_FILTERS):
            return None
        found = fetching.fetch(self._connection, ids)
        if any(len(jobs) < len(each.indices or [None]) for each, jobs in found.by_id(ids).items()):
            return None
        self._whole_arrays = {each.number for each in ids if each.indices is None}
        return found

    def _fetch_when_added(self, ids: Sequence[JobId]) -> FetchedJobs:
        arguments, users = self._arguments, self._arguments.items("user")
        # An admin's filters reach other people's jobs only if they name those people.
        mine = arguments.has("me") or not (users or ids)
        names, details = arguments.every("name"), arguments.has("account", "qos")
        return fetching.fetch(
            self._connection, ids, users, mine, names, details=details, whole=True
        )

    def _note_missing(self, job: JobId) -> None:
        """Reports an id of no unfinished job. A cancel does not fail, as it may just have ended."""
        is_error = self._signal not in (None, "SIGKILL")
        if is_error or self._arguments.has("verbose"):
            self._report(job.text, "Invalid job id specified", is_error)

    def _report(self, label: str, cause: str, is_error: bool = True) -> None:
        console.error(f"Kill job error on job id {label}: {cause}")
        self._status |= is_error

    def _is_confirmed(self, job: SlurmJob, verb: str) -> bool:
        if not self._arguments.has("interactive"):
            return True
        name, queue = printable(job.brief["name"]), job.brief["queue"]
        print(
            f"{verb} job_id={job.label} name={name} partition={queue} [y/n]? ", end="", flush=True
        )
        return sys.stdin.readline().strip().lower().startswith("y")

    def _cancel(self, jobs: Sequence[SlurmJob]) -> None:
        """Cancels each owner's jobs at once, so that none starts as those ahead of it go."""
        by_owner: dict[str, list[SlurmJob]] = {}
        for job in jobs:
            by_owner.setdefault(job.brief["user"], []).append(job)
        for own in by_owner.values():
            if self._arguments.has("verbose"):
                console.say(*(f"Terminating job {job.label}" for job in own))
            try:
                body = {"jobs": list(dict.fromkeys(map(self._reference_to, own)))}
                self._connection.call("POST", "/api/v1/cancel", body)
            except Forbidden:
                for job in own:
                    self._report(job.label, "Access/permission denied")

    def _reference_to(self, job: SlurmJob) -> str:
        if (array := job.brief.get("group_number")) in self._whole_arrays:
            return Numbered(array).exact
        return str(job.brief["job_id"])

    def _send_signal(self, job: SlurmJob, step: str | None, is_named: bool) -> None:
        from dibs.slurm.inside.from_outside import signal_job

        if job.state == "PENDING":
            if is_named and not job.array_number:
                self._report(job.label, "Job is pending execution")
            return
        to_script = step == "batch" or (not step and self._arguments.has("batch", "full"))
        to_steps = step != "batch" and (self._arguments.has("full") or not to_script)
        name, numbered = self._signal or "SIGKILL", step if to_steps and step else ""
        if self._arguments.has("verbose"):
            console.say(f"Signal {name} to job {job.label}")
        try:
            signal_job(self._connection, job.brief["job_id"], name, to_script, to_steps, numbered)
        except DibsError as error:
            self._report(job.label, str(error))


def _filters(arguments: Arguments) -> list[Callable[[SlurmJob], bool]]:
    filters, words = common_filters(arguments), arguments.items("state")
    if unknown := [word for word in words if not read_state(word)]:
        raise Invalid(
            f"Invalid job state specified: {unknown[0]}; the valid ones are PENDING and RUNNING"
        )
    if states := set(map(read_state, words)):
        filters.append(lambda job: job.state in states)
    return filters
