"""What becomes of the files that jobs with a snapshot wrote: surveyed, fetched or discarded."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from dibs.control.nodes import lost_workers
from dibs.control.permissions import changeable
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import WrongState
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.people import User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.size_limits import ENVIRONMENT_KEPT_DAYS
from dibs.model.snapshots import HeldTree, TreeSurvey
from dibs.model.states import Status
from dibs.model.text import listing, plural
from dibs.model.units import describe_size

# A tree that has been fetched stays for this long, in which a retry still finds it.
FETCHED_KEPT_SECONDS = DAY_SECONDS


def unfetched_of(state: StateView, job: JobRecord) -> list[HeldTree]:
    """Returns the trees whose results would be out of reach if the job were deleted."""
    return [tree for tree in state.trees.of(job) if tree.is_unfetched and tree.job_id == job.id]


def refuse_if_unfetched(state: StateView, job: JobRecord) -> None:
    if trees := unfetched_of(state, job):
        what = f"what job {job.id} wrote on {listing([tree.node for tree in trees])}"
        fetch, give_up = f"`dibs fetch {job.id}`", f"`dibs discard {job.id}`"
        if any(tree.survey and tree.survey.unfetchable for tree in trees):
            raise WrongState(
                f"some of {what} cannot be fetched, so only {give_up} frees it; {fetch} names "
                "that, and brings the rest"
            )
        raise WrongState(f"{what} has not been fetched; run {fetch} or {give_up} first")


def mark_fetched(state: State, caller: User, folder: str, used_at: float) -> None:
    """Notes that a tree's owner has all that was written there up to the attempt of `used_at`."""
    tree = state.trees.held.get(folder)
    if tree and tree.used_at == used_at and tree.order.user_id == caller.id:
        state.trees.put(tree, fetched_at=state.clock.wall())


def discard(state: State, caller: User, jobs: Sequence[JobRecord]) -> list[HeldTree]:
    """Gives up what the jobs wrote on nodes, and returns the trees that will be removed."""
    trees = {t.order.folder: t for job in jobs for t in state.trees.of(changeable(caller, job))}
    if running := [tree.job_id for tree in trees.values() if state.trees.is_running(tree)]:
        raise WrongState(f"job {running[0]} runs in those files; cancel it first")
    for tree in trees.values():
        state.trees.put(tree, discarded=True)
        state.audit(caller, "job.discard", f"job {tree.job_id}", f"on {tree.node}")
        if job := state.find(tree.job_id):
            state.record(job, "discarded", caller.name, f"its files on {tree.node} were given up")
    _reschedule(state, {tree.line for tree in trees.values()})
    return [tree for tree in trees.values() if not tree.is_shared]


def note_place(state: State, folder: str, place: TreeSurvey) -> None:
    """Stores where a running job's tree is, which must be known even if its node is then lost."""
    if tree := state.trees.held.get(folder):
        state.trees.put(tree, path=place.path, survey=place if place.is_shared else tree.survey)
        _reschedule(state, [tree.line])


def note_survey(state: State, surveyed: HeldTree, survey: TreeSurvey) -> None:
    """Stores what a node found in a tree, unless an attempt has begun there since."""
    tree = state.trees.held.get(surveyed.order.folder)
    if tree and tree.used_at == surveyed.used_at and not state.trees.is_running(tree):
        state.trees.put(tree, survey=survey, path=survey.path)
        if survey.files and (job := state.find(tree.job_id)):
            written = f"{plural(survey.files, 'file')}, {describe_size(survey.written)}"
            state.record(job, "wrote", SYSTEM, f"it has left {written} on {tree.node}")
        _reschedule(state, [tree.line])


def is_spent(state: StateView, tree: HeldTree) -> bool:
    """Whether a tree may go: it is discarded, or no job needs it and nothing would be lost."""
    if tree.discarded:
        return True
    if tree.survey is None or tree.is_unfetched:
        return False
    now, worker = state.clock.wall(), state.workers.get(tree.worker_id or "")
    # The rest of a gang may have written, and a job that runs may be copying from the tree.
    users = state.trees.users_of(tree.line)
    if any(
        job.running_attempt or job.awaits or tree in state.trees.awaited_by(job) for job in users
    ):
        return False
    if tree.is_shared:  # only the server's note of it goes, once its job cannot be retried
        return now - tree.used_at > ENVIRONMENT_KEPT_DAYS * DAY_SECONDS
    if not tree.may_have_results:  # a gang that goes on needs a node for each of its ranks
        gang = (each for each in state.trees.in_line(tree.line) if each.used_at == tree.used_at)
        return not any(each.may_have_results for each in gang)
    if worker and not worker.persistent:
        return True
    return now - (tree.fetched_at or now) > FETCHED_KEPT_SECONDS


def condemn(state: State, folder: str) -> bool:
    """Marks a tree that is spent, so that no attempt starts in it while it is removed."""
    tree = state.trees.held.get(folder)
    if tree is None or not is_spent(state, tree):
        return False
    state.trees.put(tree, discarded=True)
    return True


def forget(state: State, folder: str) -> None:
    """Forgets a tree that has been removed, or whose worker has been."""
    if tree := state.trees.held.get(folder):
        state.trees.forget(tree)
        if tree.is_unfetched and (job := state.find(tree.job_id)):
            cause = f"{tree.node} was removed; what the job wrote there stays on that machine"
            state.record(job, "files_lost", SYSTEM, cause)
        _reschedule(state, [tree.line])


def review_worker(state: State, worker_id: str) -> None:
    """Lets an ephemeral worker go once it keeps no tree, or run the job that awaits its tree."""
    worker = state.workers.get(worker_id)
    if worker is None or state.scheduler.jobs_on(worker.name):
        return
    lines = {tree.line for tree in state.trees.kept_on(worker.id)}
    waiting = [job for line in lines for job in _waiting_for(state, line)]
    if any(worker.name in state.trees.nodes_for(job) for job in waiting):
        state.fleet.store(replace(worker, spent=False))
    elif not lines:
        lost_workers.retire_if_done(state, worker.name)


def why_waiting(state: StateView, job: JobRecord, reason: Reason | None) -> Reason | None:
    """Returns a waiting job's reason, with the node that its files keep it to."""
    trees = [tree for tree in state.trees.awaited_by(job) if not tree.is_shared]
    if not trees or reason is None or job.held:
        return reason
    names = sorted({state.trees.node_of(tree) or tree.node for tree in trees})
    author = trees[0].job_id
    whose = "its earlier attempt" if author == job.id else f"job {author}"
    where = f"what {whose} wrote is on {listing(names)}"
    remedy = f"`dibs discard {author}` gives that up, and lets it start anywhere"
    if any(state.trees.route_to(tree) is None for tree in trees):
        return Reason(ReasonCode.FILES_ELSEWHERE, f"{where}, which is away", remedy=remedy)
    if reason.code in (ReasonCode.NO_WORKER, ReasonCode.NO_NODE_FITS, ReasonCode.NODES_CLOSED):
        message = f"{where}, where it cannot start: {reason.message}"
        return Reason(ReasonCode.FILES_ELSEWHERE, message, remedy=remedy)
    message = f"{reason.message}; {where}, so it starts nowhere else"
    return Reason(reason.code, message, reason.numbers, reason.blockers, reason.remedy or remedy)


def _waiting_for(state: StateView, line: str) -> list[JobRecord]:
    return [job for job in state.trees.users_of(line) if job.status is Status.PENDING]


def _reschedule(state: State, lines: Iterable[str]) -> None:
    for line in lines:
        for job in _waiting_for(state, line):
            state.reschedule(job)
