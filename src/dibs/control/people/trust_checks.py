"""Who may act in someone else's name: an admin, but not on a node that does not trust them."""

from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.permissions import require_role
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Forbidden
from dibs.model.job import JobRecord, JobSpec
from dibs.model.node import Node, Place
from dibs.model.options import OPTIONS
from dibs.model.people import EVERYONE, OWNER_ID, Level, User
from dibs.model.text import printable

# These choose the program, the directory and the variables of everyone's configs.
_SETTINGS_THAT_RUN = ("launcher", "config_cwd", "config_env_file")
# Reads the fields of a spec that can make the same command run other code.
_code_choices = attrgetter(
    "image", *(each.field for each in OPTIONS.values() if each.store == "spec" and each.alters_code)
)


def with_editor(
    caller: User, owner_id: int, old: JobSpec, digest: str, draft: JobDraft
) -> JobDraft:
    """Returns the draft of an edit or a retry, naming the caller if they changed what it runs.

    A variable or a directory is enough to make the same command run other code.
    """
    new = draft.spec
    same = digest == draft.payload_digest and _code_choices(old) == _code_choices(new)
    if same or caller.id in (owner_id, *new.editors):
        return draft
    return replace(draft, spec=replace(new, editors=(*new.editors, caller.id)))


def user_meant(state: StateView, caller: User, name: str | None, things: str) -> User:
    """Returns the user `name`, or else the caller. Only an admin may handle another's `things`."""
    if name is None or name == caller.name:
        return caller
    require_role(caller, Level.ADMIN, f"handling someone else's {things}")
    return state.directory.named(name)


def check_settings(state: StateView, caller: User, values: Mapping[str, object]) -> None:
    """Refuses new values of settings, or None for a reset, that the caller may not give."""
    owner = state.directory.owner
    for name, value in values.items():
        if name == "trusted_users":
            if caller.id != OWNER_ID:
                raise Forbidden(
                    f"trusted_users says whose jobs run as {owner.name}, so only {owner.name} can "
                    "change it"
                )
            # A misspelt name would trust whoever is later added under it.
            for user in sorted(set(str(value or EVERYONE).split(",")) - {EVERYONE}):
                state.directory.named(user)
        elif name == "trusted_workers":
            refuse_acting_as(state, caller, owner, f"change {name}, which may run jobs anywhere")
        elif name in _SETTINGS_THAT_RUN:
            refuse_acting_as(state, caller, owner, f"change {name}, which other people's jobs run")


def refuse_acting_as(state: StateView, caller: User, user: User, action: str) -> None:
    """Refuses an action that gives the caller a user's rights, where a node trusts only the user.

    The user may be one who is about to be added, or linked to another Unix account.
    """
    if caller.id == OWNER_ID:
        return
    for node in state.scheduler.nodes.values():
        if node.trusted is not None and _trusts(node, user):
            _require_trust(state, caller, node, action)


def refuse_entering(state: StateView, caller: User, job: JobRecord, ref: AttemptRef) -> None:
    """Refuses an admin a way into another's replica, if they would gain a distrustful account.

    That may be the account of the replica's node, or that of any node which trusts the job's owner.
    """
    if caller.id in (OWNER_ID, job.user_id):
        return
    action = f"reach into job {job.id}"
    if node := _node_of(state, ref):
        _require_trust(state, caller, node, action)
    refuse_acting_as(state, caller, state.directory.user(job.user_id), action)


def refuse_new_command(state: StateView, caller: User, job: JobRecord, ref: AttemptRef) -> None:
    """Refuses an owner a command beside their replica, if its account is no longer open to them."""
    if caller.id == OWNER_ID or caller.id != job.user_id:
        return
    action = f"run a command beside job {job.id}"
    if node := _node_of(state, ref):
        _require_trust(state, caller, node, action)
    account = job.attempts[ref.number - 1].parts[ref.rank].account
    if account and account != state.directory.account_on_root_worker(caller, state.settings):
        raise Forbidden(
            f"job {job.id} runs as {account}, which is no longer the account of {caller.name}, so "
            "they cannot run a command beside it"
        )


def _node_of(state: StateView, ref: AttemptRef) -> Node | None:
    return state.fleet.local if ref.place is Place.LOCAL else state.scheduler.nodes.get(ref.node)


def _require_trust(state: StateView, caller: User, node: Node, action: str) -> None:
    if node.trusted is not None and caller.name not in node.trusted:
        account = printable(node.account or "its agent's account")
        raise Forbidden(
            f"{node.name} runs jobs as {account}, who does not trust {caller.name}, so "
            f"{caller.name} cannot {action}; the server's own account, "
            f"{state.directory.owner.name}, can"
        )


def _trusts(node: Node, user: User) -> bool:
    is_linked = user.unix_user is not None and user.unix_user == node.account
    return user.id == OWNER_ID or is_linked or user.name in (node.trusted or ())
