"""The last check before a job starts: what the scheduler knows nothing of.

A job that fails it is put off, with all that are like it, until one of them would pass.
"""

from dibs.control.policy import budgets
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State, start_check_key
from dibs.model.job import JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status

NO_PROVIDER = (
    "this server has no cloud provider; put REPLICATE_API_TOKEN in its environment, or in "
    "DIBS_HOME/cloud.env, and restart it"
)


def lack_of_account(state: State, job: JobRecord) -> Reason | None:
    """A Pod or a cloud job runs nothing here, and so needs none."""
    directory = state.directory
    owner = directory.user(job.user_id)
    if job.spec.image or job.spec.cloud:
        return None
    if not directory.needs_account(owner) or directory.account_of(owner, state.settings):
        return None
    return Reason(
        ReasonCode.NO_ACCOUNT,
        f"this server runs as root, and {owner.name} has no Unix account to run jobs as",
        remedy=f"an admin can link one (dibs user set {owner.name} --unix-user ACCOUNT), or set "
        "default_unix_user",
    )


def start_blocker(state: State, job: JobRecord) -> Reason | None:
    return lasting_blocker(state, job) or _full_disk(state) or budgets.bar_to_starting(state, job)


def _full_disk(state: State) -> Reason | None:
    if state.backends.local.files.has_room_for_a_log():
        return None
    message = "the server's disk has no room for its log"
    return Reason(
        ReasonCode.DISK_FULL,
        message,
        remedy="remove files there, or old jobs: dibs purge --older-than 30d",
    )


def lasting_blocker(state: State, job: JobRecord) -> Reason | None:
    """One that no other job's end would lift."""
    if state.directory.user(job.user_id).disabled:
        remedy = f"an admin can run: dibs user enable {job.user}"
        return Reason(ReasonCode.OWNER_DISABLED, "its owner is disabled", remedy=remedy)
    if job.spec.cloud and state.backends.cloud is None:
        return Reason(ReasonCode.NO_PROVIDER, NO_PROVIDER)
    return lack_of_account(state, job)


def defer(state: State, job: JobRecord) -> bool:
    """Whether it may not start. If so, the scheduler no longer offers it."""
    likeness = start_check_key(job)
    if likeness not in state.deferred:
        if (reason := start_blocker(state, job)) is None:
            return False
        state.deferred[likeness] = job, reason
        _reschedule(state, likeness)
    return True


def review(state: State) -> None:
    for likeness, (sample, _) in list(state.deferred.items()):
        with blaming(sample.id, "start"):
            reason = sample.status is Status.PENDING and start_blocker(state, sample)
        if reason:
            state.deferred[likeness] = sample, reason
        else:
            del state.deferred[likeness]
            _reschedule(state, likeness)


def _reschedule(state: State, likeness: object) -> None:
    for job in list(state.jobs.values()):
        if job.status is Status.PENDING and start_check_key(job) == likeness:
            state.reschedule(job)
