"""Where a job's code came from: its commit, and the directory that it runs a snapshot of."""

import os
import re
from collections.abc import Iterable

from msgspec.structs import replace

from dibs.accounts import Account
from dibs.control.drafting.snapshots import with_sent
from dibs.model.errors import Forbidden, Invalid
from dibs.model.job import Checkout, JobRecord, JobSpec, Payload
from dibs.model.options import check_path
from dibs.model.people import User
from dibs.model.placeholders import is_script, marked, with_path
from dibs.model.submission import JobOptions

_SEARCH_PATH = "PYTHONPATH"


def with_origin(spec: JobSpec, options: JobOptions, now: float) -> JobSpec:
    commit, root, original = options.git_commit, options.git_root, options.snapshot_of
    if commit is not None or root is not None:
        if not (root and commit and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit)):
            raise Invalid("git_commit must be a whole hash, and goes with git_root")
        spec = replace(spec, checkout=Checkout(check_path("git_root", root), commit, now))
    if original is not None:
        if options.cwd is None:
            raise Invalid("snapshot_of goes with cwd, which is the copy")
        spec = replace(spec, snapshot_of=check_path("snapshot_of", original))
    return with_sent(spec, options)


def refuse_anothers_snapshot(caller: User, job: JobRecord, options: JobOptions) -> None:
    if options.snapshot_of and caller.id != job.user_id:
        raise Forbidden(f"a snapshot is private, so only {job.user} can give {job.id} one")


def refuse_closed_copies(account: Account, copies: Iterable[str]) -> None:
    """Refuses a snapshot that the job's account cannot enter, and so would fail at its start."""
    for copy in copies:
        if os.path.isdir(check_path("cwd", copy)) and not account.can_enter(copy):
            raise Invalid(
                f"your jobs run as the account {account.name}, which cannot enter the snapshot; "
                "submit from that account, or without --snapshot"
            )


def check_snapshot_options(options: JobOptions) -> None:
    if (
        options.snapshot_words or options.snapshot_sent or options.import_hook
    ) and options.snapshot_of is None:
        raise Invalid("snapshot_words, snapshot_sent and import_hook go with snapshot_of")
    if not all(word and "\0" not in word for word in (options.snapshot_words or {}).values()):
        raise Invalid("snapshot_words: a word is empty, or contains a NUL character")


def with_snapshot_words(spec: JobSpec, options: JobOptions) -> JobSpec:
    """Returns the job with the words of its command that its client has pointed at a snapshot."""
    words = {} if spec.booking else options.snapshot_words or {}
    return replace(spec, command=tuple(words.get(word, word) for word in spec.command))


def out_of_snapshot(old: JobSpec, new: JobSpec, payload: Payload) -> tuple[JobSpec, Payload]:
    """Returns a job that has moved, with its paths into the old snapshot led to the new place."""
    left = _roots(old.cwd, old.snapshot_of)
    moves = [left, _roots(new.snapshot_of, new.cwd)]

    def follow(entry: str) -> str:
        for source, target in filter(None, moves):
            if f"{entry}/".startswith(f"{source}/"):
                entry = target + entry.removeprefix(source)
        return entry

    def in_text(text: str, for_shell: bool = False) -> str:
        if left is None:
            return text
        return with_path(marked(text, left[0], for_shell), follow(left[0]), for_shell)

    def followed(env: dict[str, str]) -> dict[str, str]:
        return {
            name: ":".join(map(follow, text.split(":"))) if name == _SEARCH_PATH else in_text(text)
            for name, text in env.items()
        }

    command = [in_text(word, is_script(new.command, nth)) for nth, word in enumerate(new.command)]
    return replace(new, command=tuple(command)), replace(
        payload,
        inherited_env=followed(payload.inherited_env),
        env=followed(payload.env),
        config_env=followed(payload.config_env),
        import_hook=None,
    )


def _roots(source: str | None, target: str | None) -> tuple[str, str] | None:
    """Returns the tops of a tree and its copy, given the same folder in each.

    A copy's top never has its original's name.
    """
    if not (source and target):
        return None
    while os.path.basename(source) == os.path.basename(target) != "":
        source, target = os.path.dirname(source), os.path.dirname(target)
    return source, target
