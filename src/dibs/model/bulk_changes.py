"""A change to more jobs than one turn has time for, as it is stored until it is complete."""

from msgspec import Struct

from dibs.model.approvals import ApprovalNeed
from dibs.model.job import Dependency, JobSpec

# The kinds of record under which changes and their slices are stored.
CHANGE_RECORD, SLICE_RECORD = "bulk_change", "bulk_slice"


def hold_key(change_id: object) -> str:
    """Returns the key of the restore hold that stands for all the jobs of a change."""
    return f"change {change_id}"


class _Action(Struct, frozen=True, tag=True):
    """What a bulk change does to each of its jobs. Its class's name is stored."""


class CancelEach(_Action, frozen=True):
    actor: str
    cause: str


class HoldEach(_Action, frozen=True):
    actor: str
    held: bool


class PrioritiseEach(_Action, frozen=True):
    actor: str
    priority: int | None


class AnswerEach(_Action, frozen=True):
    """Approves or rejects the open requests up to `newest_id`."""

    reviewer_id: int
    yes: bool
    notes: str | None
    newest_id: int


class FreeEach(_Action, frozen=True):
    """Queues jobs whose last dependency has been met."""

    cause: str


class RescheduleEach(_Action, frozen=True):
    """Tells the scheduler anew how each job stands, as when its hour has come."""


class RenameEach(_Action, frozen=True):
    actor: str
    title: str


class LimitEach(_Action, frozen=True):
    actor: str
    max_parallel: int


class AnnotateEach(_Action, frozen=True):
    actor: str


class MoveEach(_Action, frozen=True):
    actor: str
    before: str  # the job or the group that is passed
    first_mover: str
    as_of: float  # when the waits in its slices were taken, on the steady clock


class EditEach(_Action, frozen=True):
    actor: str
    cause: str
    priority: int | None
    is_screened: bool
    states_dependencies: bool


class AdmitEach(_Action, frozen=True):
    """Adds a submission's jobs, under consecutive numbers."""

    actor: str
    user_id: int
    user: str
    team: str | None
    priority: int
    max_attempts: int
    queued_at: float
    first_number: int
    group_id: str | None
    group_number: int | None
    # These two go to the first job.
    idempotency_key: str | None = None
    request_digest: str | None = None


BulkAction = (
    CancelEach
    | HoldEach
    | PrioritiseEach
    | AnswerEach
    | FreeEach
    | RescheduleEach
    | RenameEach
    | LimitEach
    | AnnotateEach
    | MoveEach
    | EditEach
    | AdmitEach
)


class ScreenedJob(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a new or an edited job is to be. `after` and `unmet` are places in `SharedParts`."""

    spec: JobSpec  # without its `after`
    payload_digest: str
    after: int = 0
    unmet: int | None = None
    need: ApprovalNeed | None = None
    priority_override: int | None = None
    hold: bool = False
    retry_of: str | None = None


class NewPlace(Struct, frozen=True, array_like=True, gc=False):
    order: int
    waited: float
    is_mover: bool


class Slice(Struct, frozen=True, omit_defaults=True):
    """The jobs that one turn changes. New jobs have no ids yet, and only `screened`."""

    job_ids: list[str] = []
    screened: list[ScreenedJob] = []
    places: list[NewPlace] = []
    annotations: list[dict[str, str]] = []
    payloads: dict[str, str] = {}  # by digest, except those in `SharedParts`
    offset: int = 0  # how many jobs the slices before it have


class SharedParts(Struct, omit_defaults=True):
    """The large parts that a change's jobs have in common, which are stored once."""

    dependencies: list[tuple[Dependency, ...]] = []
    payloads: dict[str, str] = {}


class BulkChange(Struct, frozen=True, omit_defaults=True):
    """Once this is committed, all of the change's slices will be applied."""

    action: BulkAction
    size: int
    group_id: str | None = None
    shared: SharedParts | None = None
    queues: frozenset[str] = frozenset()  # that its jobs are put in
    reserved: dict[int, float] = {}  # what its jobs will add to each budget, by the budget's id
    cancel: CancelEach | None = None  # for a submission's jobs that are added from now on
