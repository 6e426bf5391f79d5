"""Whose code may run under an account that is not root.

A server or a worker that is not root runs every job as its own account, so a job there can do all
that the account's owner can. Only that owner says whose jobs those may be.
"""

from collections.abc import Sequence

from dibs.control.state.view import DirectoryView
from dibs.model.job import JobRecord
from dibs.model.people import EVERYONE, OWNER_ID
from dibs.model.settings import Settings
from dibs.model.workers import Facts


def trusted_by_server(directory: DirectoryView, settings: Settings) -> frozenset[str] | None:
    """Returns the users whose code the server's machine runs beside its own; None for all."""
    if directory.runs_as_root:
        return None
    named = settings.trusted_users.split(",") if settings.trusted_users else []
    return _trusted(directory, directory.owner.unix_user, named)


def trusted_by_worker(directory: DirectoryView, facts: Facts) -> frozenset[str] | None:
    """Returns the users whose code a worker runs, beside the server's own account; None for all.

    Whoever added the worker is not among them: an admin often does that for someone else.
    """
    return None if facts.runs_as_root else _trusted(directory, facts.account, facts.trust)


def authors_of(directory: DirectoryView, job: JobRecord) -> frozenset[str]:
    """Returns the users who had a say in what a job runs.

    The server's own account is left out. It controls the server, which every node obeys.
    """
    ids = {job.user_id, *job.spec.editors} - {OWNER_ID}
    return frozenset(directory.user(user_id).name for user_id in ids)


def _trusted(
    directory: DirectoryView, account: str | None, named: Sequence[str]
) -> frozenset[str] | None:
    if EVERYONE in named:
        return None
    return frozenset([*named, *(user.name for user in directory.linked_to(account))])
