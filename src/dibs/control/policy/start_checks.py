"""The last checks before a job starts, of what the scheduler does not know, such as budgets.

A job that fails them is deferred, with all that share its `start_check_key`, until one would pass.
"""

from dibs.control.people import account_marks, users
from dibs.control.policy import budgets
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import start_check_key
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.people import LostLink, User
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status

NO_PROVIDER = (
    "this server has no cloud provider; put REPLICATE_API_TOKEN in its environment, or in "
    "DIBS_HOME/cloud.env, and restart it"
)


def account_blocker(state: StateView, job: JobRecord) -> Reason | None:
    """Returns a reason if the owner has no Unix account. Pods and cloud jobs need none."""
    directory = state.directory
    owner = directory.user(job.user_id)
    if job.spec.image or job.spec.cloud:
        return None
    if not directory.needs_account(owner):
        return None
    if lost := owner.lost_link or _link_about_to_go(owner):
        cause, remedy = users.explain_lost_link(owner, lost)
        return Reason(ReasonCode.NO_ACCOUNT, cause, remedy=remedy)
    if directory.account_of(owner, state.settings):
        return None
    return Reason(
        ReasonCode.NO_ACCOUNT,
        f"this server runs as root, and {owner.name} has no Unix account to run jobs as",
        remedy=f"an admin can link one (dibs user set {owner.name} --unix-user ACCOUNT), or set "
        "default_unix_user",
    )


def _link_about_to_go(user: User) -> LostLink | None:
    """Returns the link that the user will lose when the server next looks at /etc/passwd."""
    name, mark = user.unix_user, user.account_mark
    if name and mark and (change := account_marks.listed_change(name, mark)):
        return LostLink(name, change)
    return None


def start_blocker(state: State, job: JobRecord) -> Reason | None:
    """Returns why the job may not start now, if it may not."""
    return lasting_blocker(state, job) or _full_disk(state) or budgets.start_blocker(state, job)


def _full_disk(state: StateView) -> Reason | None:
    if state.backends.files.has_room_for_a_log():
        return None
    remedy = "remove files there, or old jobs: dibs purge --older-than 30d"
    return Reason(ReasonCode.DISK_FULL, "the server's disk has no room for its log", remedy=remedy)


def lasting_blocker(state: StateView, job: JobRecord) -> Reason | None:
    """Returns why the job may not start, if that is a reason that no other job's end would lift."""
    if state.directory.user(job.user_id).disabled:
        remedy = f"an admin can run: dibs user enable {job.user}"
        return Reason(ReasonCode.OWNER_DISABLED, "its owner is disabled", remedy=remedy)
    if job.spec.cloud and state.backends.cloud is None:
        return Reason(ReasonCode.NO_PROVIDER, NO_PROVIDER)
    return account_blocker(state, job)


def defer(state: State, job: JobRecord) -> bool:
    """Defers the job if it may not start, so that the scheduler skips it. Returns True if so."""
    key = start_check_key(job)
    if key not in state.deferred:
        if (reason := start_blocker(state, job)) is None:
            return False
        state.deferred[key] = job, reason
        state.reschedule_all(state.spending.pending_with(key))
    state.reschedule(job)  # the scheduler may take it for running, which cannot wait for a slice
    return True


def review(state: State) -> None:
    """Checks one job of each deferred kind again, and frees the kinds that now pass."""
    for key, (sample, _) in list(state.deferred.items()):
        with blaming(sample.id, "start"):
            reason = sample.status is Status.PENDING and start_blocker(state, sample)
        if reason:
            state.deferred[key] = sample, reason
        else:
            del state.deferred[key]
            state.reschedule_all(state.spending.pending_with(key))
