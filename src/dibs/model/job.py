"""A job, its attempts and its story. Times are seconds since the epoch unless said otherwise."""

import os
import shlex

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model.backend_messages import AttemptEnded, AttemptRef, GpuPart, Holding, RunOptions
from dibs.model.cloud import ASSUMED_SECONDS, LOCAL, REPLICATE, CloudProfile, CloudProgress
from dibs.model.errors import WrongState
from dibs.model.job_results import Result
from dibs.model.node import Place
from dibs.model.queue import DEFAULT_QUEUE
from dibs.model.resources import Request, ResourceUse
from dibs.model.snapshots import Snapshot
from dibs.model.start_times import Moment, Window
from dibs.model.states import ENDED, TRANSITIONS, Outcome, Status
from dibs.model.units import MAX_DURATION_SECONDS, UNIT, Amount, as_number

# The actor of the events that no user caused.
SYSTEM = "dibs"
# A group's id is this and the id of its first job.
GROUP_PREFIX = "g"
_TITLE_LENGTH = 60


class ConfigRef(Struct, frozen=True, omit_defaults=True):
    """The training config that a job came from."""

    name: str
    uses_launcher: bool = True


class Dependency(Struct, frozen=True):
    on: str  # the id of a job or a group
    any_end: bool = False
    failure: bool = False  # it is met only if that has failed, or was cancelled

    @property
    def option(self) -> str:
        """The name of the option that states it."""
        return "after_failed" if self.failure else "after_any" if self.any_end else "after"


class SweepPoint(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job's values in its sweep or array, with its group's title and `max_parallel`."""

    values: tuple[tuple[str, str], ...]
    title: str
    max_parallel: int | None = None

    @property
    def array_index(self) -> int | None:
        """The job's index, if its group is an array and sweeps nothing else."""
        if len(self.values) != 1 or self.values[0][0] != "index":
            return None
        text = self.values[0][1]
        return int(text) if text.isascii() and text.isdigit() and len(text) <= 15 else None


class Checkout(Struct, frozen=True):
    """The git work tree that a job was submitted from."""

    root: str
    commit: str
    seen_at: float


class JobSpec(RunOptions, frozen=True, kw_only=True, gc=False):
    """What a job was asked to run and how, less the secrets, which its `Payload` holds."""

    command: tuple[str, ...]
    cwd: str
    request: Request = Request()
    name: str | None = None
    queue: str = DEFAULT_QUEUE
    config: ConfigRef | None = None
    limit_is_default: bool = False  # its queue or the settings gave it
    unlimited: bool = False  # it asked for no time limit, so no default applies
    # Set once a budget has given its attempt a time limit: the figure that its story last told,
    # or else 0.
    budget_limit: float | None = None
    retries: int = 0
    preemptible: bool = True
    cloud: CloudProfile | None = None
    share_bound: Amount | None = None  # the most of a card that its `gpu_share` can come to
    replicas: int = 1
    wants_port: bool = False
    fence: bool = False
    unfenced: bool = False  # it asked for no fence, whatever its worker's default
    pass_env: tuple[str, ...] = ()
    cwd_optional: bool = False
    after: tuple[Dependency, ...] = ()
    one_at_a_time: bool = False  # it waits for its owner's earlier jobs of the same name
    not_before: Moment | None = None
    window: Window | None = None
    point: SweepPoint | None = None
    notify: tuple[str, ...] = ()  # only the schemes of the URLs in its payload
    checkout: Checkout | None = None
    snapshot_of: str | None = None  # the directory of which `cwd` is a copy
    snapshot: Snapshot | None = None  # None too if its client has made the copy itself
    shell: bool = False  # its command is one line for bash, or for sh where there is no bash
    booking: bool = False  # it only holds its GPUs, until its time limit
    image: str | None = None  # with one, an empty `cwd` means the image's own
    editors: tuple[int, ...] = ()  # users other than its owner who changed what it runs
    env_names: tuple[str, ...] = ()  # the first few of the stated variables in its payload
    script_bytes: int = 0  # the size of the script in its payload
    annotations: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Its name or its config's, and else the start of its command."""
        if self.name or self.config:
            return self.name or (self.config.name if self.config else "")
        words = (word[:_TITLE_LENGTH] for word in self.command[1:_TITLE_LENGTH])
        line = shlex.join([os.path.basename(self.command[0]), *words])
        return line if len(line) <= _TITLE_LENGTH else line[: _TITLE_LENGTH - 3] + "..."

    @property
    def run_options(self) -> RunOptions:
        return RunOptions(**{name: getattr(self, name) for name in RunOptions.__struct_fields__})

    @property
    def runs_once(self) -> bool:
        """Whether it is never queued again: nobody would be there for its next attempt."""
        return self.interactive and not self.retries

    @property
    def has_budget_limit(self) -> bool:
        """Whether its time limit is what a blocking budget has room for, and so may move."""
        return self.limit_is_default and self.budget_limit is not None

    @property
    def own_time_limit(self) -> float | None:
        """Its time limit, unless that comes from a budget."""
        return None if self.has_budget_limit else self.time_limit

    @property
    def keeper_limit(self) -> float | None:
        """The time limit to send a running attempt. A keeper cannot drop one, only lengthen it."""
        was_lifted = self.unlimited or self.budget_limit is not None
        return self.time_limit or (MAX_DURATION_SECONDS if was_lifted else None)

    @property
    def gpus(self) -> float:
        """The most GPUs that it can get, on all its nodes."""
        each = self.share_bound or self.request.amount_of(None)
        return as_number(self.request.gpus * each * self.replicas)

    @property
    def scheduled_request(self) -> Request:
        """Its request as the scheduler sees it, which says whether it is a training config."""
        return replace(self.request, from_config=True) if self.config else self.request

    @property
    def provider(self) -> str:
        return REPLICATE if self.cloud else LOCAL

    @property
    def estimated_cost(self) -> float:
        """Its cost in dollars if every attempt that it may make takes all of its time."""
        if self.cloud is None:
            return 0.0
        return self.cloud.cost((self.time_limit or ASSUMED_SECONDS) * (1 + self.retries))


# Stands in for a stored spec that cannot be decoded, so that its job can be listed and failed.
UNREADABLE = JobSpec(command=("(unreadable)",), cwd="/", point=SweepPoint((), "(unreadable)"))


class Payload(Struct, frozen=True, omit_defaults=True):
    """What a job needs only to launch. It holds secrets, so no reply ever carries it."""

    inherited_env: dict[str, str] = {}
    config_env: dict[str, str] = {}
    env: dict[str, str] = {}
    config_files: dict[str, str] = {}
    notify: tuple[str, ...] = ()
    rlimits: dict[str, int] = {}
    nice: int = 0
    import_hook: str | None = None  # a folder in its snapshot, for the end of PYTHONPATH
    script: str | None = None

    @property
    def environment(self) -> dict[str, str]:
        """All its variables: those stated, over its config's, over those inherited."""
        return self.inherited_env | self.config_env | self.env


class PlannedStop(Struct, frozen=True):
    """When an attempt is to be stopped for a maintenance window or a booking."""

    what: str
    after: float | None  # seconds from its start; None once that has been called off
    is_warned: bool = False  # its owner has had a message, and not only the line in its story


class Replica(Struct, kw_only=True, omit_defaults=True):
    """One replica of an attempt."""

    handle: str  # the back end's name for it, never used twice
    node: str
    place: Place = Place.LOCAL
    gpus: tuple[int, ...] = ()
    gpu_uuids: tuple[str, ...] = ()
    gpu_amount: Amount = UNIT  # of each of those cards
    account: str | None = None  # that a root node runs it as
    lease: float | None = None  # its length at the launch, if it is fenced
    grace: float | None = None  # on rank 0: if a blackout left less than the job's own
    port: int | None = None  # that rank 0 listens on, if the job has several GPUs or replicas
    token_digest: str = ""  # of its own token, if its job has a runner
    job_port: int | None = None  # the one that it was given, if the job asked for a port
    end: AttemptEnded | None = None  # kept while the rest of its gang runs
    first_to_fail: bool = False
    has_log: bool = False  # when it ended, the server had a file of its output
    logs_removed: str | None = None  # on the last attempt's rank 0: why the job's logs have gone
    used: ResourceUse | None = None  # once it has ended
    result: Result | None = None
    result_error: str | None = None  # what was wrong with its result, of which a part may be kept
    error_line: str | None = None  # on rank 0: of the replica whose failure ended the attempt
    out_of_memory: bool = False  # dibs stopped it, or the kernel killed a process, for that
    silent: bool = False  # its node has stopped answering, and it may still run there
    vacated: bool = False  # it has ended, and does not keep its GPUs for a silent replica's sake
    error: str | None = None  # on rank 0: what dibs raised while it handled the attempt
    stop_for: PlannedStop | None = None  # on rank 0
    notice_until: float | None = None  # on rank 0: when its eviction stops it, by the steady clock
    asked_to_rerun: bool = False  # on rank 0: the job itself has asked to be requeued
    cut_off: bool = False  # it was given up because its worker was silent
    counted_until: float | None = None  # how much of it the usage had before it was adopted back
    idle_gpu_seconds: float = 0.0  # while it runs, this may be some minutes behind
    idle_counted: float = 0.0  # how many of those the usage had before it was adopted back
    warnings: dict[str, str] = {}  # on rank 0: what the attempt's owner was told, by subject


class Attempt(Struct, kw_only=True):
    """One run of a job. `handle` is rank 0's; `nodes`, `gpus` and `gpu_uuids` cover every rank."""

    number: int
    handle: str
    nodes: tuple[str, ...]
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    started_at: float
    started_steady: float  # the same moment, on the steady clock
    # Set when dibs asks it to stop: that decides the outcome, whatever the exit code.
    stopping: Outcome | None = None
    evicted_for: str | None = None  # a job's id
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    outcome: Outcome | None = None
    detail: str | None = None
    remote: CloudProgress | None = None
    parts: list[Replica] = []

    @property
    def gpu_fraction(self) -> float | None:
        """How much of each of its cards it has: the mean, if a gang's cards differ in size."""
        amounts = [each.gpu_amount for each in self.parts if each.gpu_uuids]
        return as_number(sum(amounts) // len(amounts)) if amounts else None


class Event(Struct, frozen=True):
    at: float
    kind: str
    actor: str
    cause: str


class JobRecord(Struct, kw_only=True, gc=False):
    number: int  # the order of submission
    id: str
    user_id: int
    user: str
    spec: JobSpec
    payload_digest: str
    queued_at: float
    priority: int
    max_attempts: int
    priority_override: int | None = None
    status: Status = Status.PENDING
    held: bool = False
    # The starvation boost counts `waited` seconds, plus those on the steady clock since
    # `waiting_since`. That is None while the job runs, is held, or lacks a prerequisite.
    waited: float = 0.0
    waiting_since: float | None = None
    started_at: float | None = None  # of the first attempt
    completed_at: float | None = None
    error: str | None = None
    retry_of: str | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None
    team: str | None = None
    approval_id: int | None = None
    group_id: str | None = None
    group_number: int | None = None
    array_index: int | None = None  # only with a `group_number`
    awaits: tuple[Dependency, ...] = ()  # those of `spec.after` that are not yet met
    # The name under which `awaits` is stored, if the job shares it with others of its group.
    awaits_list: str | None = None
    moved_to: int | None = None  # the number whose place in line it has, if not its own
    attempts: list[Attempt] = []

    @property
    def order(self) -> int:
        return self.moved_to or self.number

    @property
    def effective_priority(self) -> int:
        return self.priority if self.priority_override is None else self.priority_override

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def has_environment(self) -> bool:
        """Whether its payload is still whole. A completed job's may keep only its URLs."""
        return bool(self.payload_digest) and self.status is not Status.COMPLETED

    @property
    def logs_removed(self) -> str | None:
        """The limit for which its logs were removed, in words, if they were."""
        return self.attempts[-1].parts[0].logs_removed if self.attempts else None

    @property
    def error_line(self) -> str | None:
        """Why it failed: in its output's words or, if those do not tell, in dibs's own."""
        if self.status is not Status.FAILED:
            return None
        last = self.attempts[-1] if self.attempts else None
        said = last.parts[0].error_line if last and last.detail == self.error else None
        return said or self.error or self.status.value

    @property
    def result_writer(self) -> Replica | None:
        """The first replica of its last attempt that wrote a result, once the job has ended."""
        replicas = self.attempts[-1].parts if self.ended and self.attempts else []
        return next((r for r in replicas if r.result is not None or r.result_error), None)

    @property
    def running_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.status is Status.RUNNING else None

    @property
    def gpus(self) -> float:
        """The GPUs that it holds while it runs, and otherwise the most that it can get."""
        attempt = self.running_attempt
        return self.gpus_in(attempt) if attempt else self.spec.gpus

    def gpus_in(self, attempt: Attempt) -> float:
        """Returns the GPUs that an attempt was granted on all its nodes, or had in the cloud."""
        if attempt.remote:
            return self.spec.gpus
        return as_number(sum(len(each.gpu_uuids) * each.gpu_amount for each in attempt.parts))

    @property
    def keeper_limit(self) -> float | None:
        """The time limit to send its running attempt: its own, or an earlier stop for a closure."""
        own, planned = self.spec.keeper_limit, self.attempts[-1].parts[0].stop_for
        if planned is None:
            return own
        return min(own or MAX_DURATION_SECONDS, planned.after or MAX_DURATION_SECONDS)

    @property
    def grace(self) -> float:
        """The grace of its running attempt, or else its own."""
        attempt = self.running_attempt
        return (attempt and attempt.parts[0].grace) or self.spec.grace

    @property
    def cost(self) -> float:
        """What its ended attempts were billed."""
        billed = sum(a.remote.billed_seconds or 0.0 for a in self.attempts if a.remote)
        return self.spec.cloud.cost(billed) if self.spec.cloud else 0.0

    def move_to(self, status: Status) -> None:
        if status not in TRANSITIONS[self.status]:
            raise WrongState(f"job {self.id} is {self.status}, and cannot become {status}")
        self.status = status


class JobFilter(Struct, frozen=True, kw_only=True):
    """Which jobs a listing or a purge means. A field that is None matches every job."""

    statuses: frozenset[Status] | None = None
    user_id: int | None = None
    user: str | None = None
    queue: str | None = None
    ended_before: float | None = None
    active_since: float | None = None  # only jobs that had not ended by then
    number_below: int | None = None
    number_above: int | None = None
    started: bool = False  # only jobs that have had an attempt
    provider: str | None = None
    group_id: str | None = None
    latest: bool = False  # leave out the jobs that a retry has replaced
    outside_groups: frozenset[str] = frozenset()
    # Only jobs of this user, or of this team.
    within: tuple[int, str | None] | None = None


def ref_to(job: JobRecord, attempt: Attempt, rank: int = 0) -> AttemptRef:
    part = attempt.parts[rank]
    return AttemptRef(job.id, attempt.number, part.handle, rank, part.place, part.node)


def holding_of(job: JobRecord, replica: Replica) -> Holding:
    request = job.spec.request
    part = GpuPart(replica.gpu_amount, request.gpu_share) if request.shares_gpu else None
    return Holding(replica.gpu_uuids, part, job.spec.booking, replica.idle_gpu_seconds)


def live_refs(job: JobRecord, attempt: Attempt) -> list[AttemptRef]:
    """Returns a reference to each of the attempt's replicas that has yet to end."""
    return [ref_to(job, attempt, rank) for rank, part in enumerate(attempt.parts) if not part.end]
