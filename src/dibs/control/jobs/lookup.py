"""Finds the job or the group that a user means by an id, a name, the start of an id or a number.

Deleted jobs take part in the search, so that a clean-up never hands a reference to another job.
Digits may be a name as well as another job's number. A reader then gets the named job, and whoever
is about `to_change` one is refused. A name that the caller has used several times means their
newest job, except to whoever is about `to_destroy` one.
"""

import re
from collections.abc import Callable
from itertools import product

from msgspec.structs import replace

from dibs.control.drafting.start_conditions import references_in
from dibs.control.jobs.actions import no_such_job
from dibs.control.permissions import may_read, may_read_of, not_readable, readable, visibility_scope
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, NotFound
from dibs.model.group import GroupRef
from dibs.model.job import GROUP_PREFIX, JobFilter, JobRecord
from dibs.model.job_numbers import EXACT, read_number
from dibs.model.people import User
from dibs.model.submission import JobOptions
from dibs.model.summary import JobSummary, summary_of
from dibs.model.text import MAX_NAME_LENGTH, listing, quote
from dibs.store import history
from dibs.store.reader import Reader

# Stands for what the caller submitted last, unless they have a job of this very name.
LAST = "last"
_MOST_CANDIDATES = 50

# Ids of jobs and groups, kept or deleted; each with that job, or with one of that group.
_Matches = dict[str, JobSummary]
_Search = Callable[[Reader, str, JobFilter], _Matches]


def resolve(
    state: StateView,
    caller: User,
    reference: str,
    to_change: bool = False,
    to_destroy: bool = False,
) -> JobRecord | GroupRef:
    """Returns the job or the group that a reference means, if the caller may read it."""
    found = _find(state, caller, reference, to_change or to_destroy, to_destroy)
    if isinstance(found, JobRecord):
        return readable(caller, found)
    if not may_read(caller, found.member):
        raise not_readable(found.id)
    return found


def resolve_job(
    state: StateView,
    caller: User,
    reference: str,
    to_change: bool = False,
    to_destroy: bool = False,
) -> JobRecord:
    found = resolve(state, caller, reference, to_change, to_destroy)
    if isinstance(found, GroupRef):
        raise Invalid(
            f"{quote(reference)} is a group, and this takes one job; `dibs list {found.id}` "
            "shows its jobs"
        )
    return found


def resolve_group(
    state: StateView,
    caller: User,
    reference: str,
    to_change: bool = False,
    to_destroy: bool = False,
) -> GroupRef:
    found = resolve(state, caller, reference, to_change, to_destroy)
    if isinstance(found, JobRecord):
        its_own = f"; its group is {found.group_id}" if found.group_id else ""
        raise Invalid(f"{quote(reference)} is one job, not a sweep or an array{its_own}")
    return found


def id_to_follow(state: StateView, caller: User, reference: str) -> str:
    """Returns the id that `--after` means: that of any visible job or group, kept or deleted."""
    if matches := _search_history(state, caller, reference):
        return _only(reference, matches)
    if re.search("[,: ]", reference):
        raise NotFound(
            f"there is no job {quote(reference)} to follow; for several, repeat the option, as "
            "in --after A --after B"
        )
    raise NotFound(f"there is no job {quote(reference)} to follow")


def id_to_await(state: StateView, caller: User, reference: str) -> str:
    """Returns the id that `--after` would mean, if the caller may look into that job or group."""
    if not (matches := _search_history(state, caller, reference)):
        return resolve(state, caller, reference).id  # raises the same refusal as other commands
    if not may_read_of(caller, matches[found := _only(reference, matches)].user_id):
        raise not_readable(found)
    return found


def owner_of_reference(state: StateView, caller: User, reference: str) -> int | None:
    """Returns the id of the user whose job or group, kept or deleted, a reference may mean."""
    return next((job.user_id for job in _search_history(state, caller, reference).values()), None)


def warn_of_references(state: StateView, caller: User, options: JobOptions) -> list[str]:
    """Returns warnings of the names in a submission that may not mean what they seem to."""
    warnings = []
    if options.name == LAST:
        warnings.append(
            f"while you have a job called {LAST}, that word no longer means your newest"
        )
    for name in filter(_may_be_reference, dict.fromkeys(references_in(options))):
        if name not in state.jobs:
            with state.store.read() as reader:
                newest, *others = [*_last_named(reader, name, JobFilter(user_id=caller.id))] or [""]
            if others:
                warnings.append(
                    f"it follows only {newest}, your newest called {quote(name)}, and not "
                    f"{listing(others)}; give each id to follow them all"
                )
    return warnings


def _search_history(state: StateView, caller: User, reference: str) -> _Matches:
    """Returns what a reference may mean, alike for kept and for deleted jobs."""
    if not _may_be_reference(reference):
        return {}
    with state.store.read() as reader:
        if by_id := _with_id(reader, reference, _visible(state, caller)):
            return {reference: by_id}
        named = _or_own_newest(_last_named)
        return _search(state, reader, caller, reference, named, to_change=False)


def _find(
    state: StateView, caller: User, reference: str, to_change: bool, to_destroy: bool
) -> JobRecord | GroupRef:
    """Returns the job or the group that a reference means, unless that has been deleted."""
    if job := state.jobs.get(reference):
        return job
    if not _may_be_reference(reference):
        raise no_such_job(reference)
    with state.store.read() as reader:
        if by_id := _kept(reader, reference):
            return by_id
        named = _kept_named if to_destroy else _or_own_newest(_kept_named)
        if not (matches := _search(state, reader, caller, reference, named, to_change)):
            raise no_such_job(reference)
        its_id = _only(reference, matches)
        if found := state.jobs.get(its_id) or _kept(reader, its_id):
            return found
    raise NotFound(f"there is no job {quote(reference)}: {its_id} was deleted")


def _search(
    state: StateView, reader: Reader, caller: User, reference: str, named: _Search, to_change: bool
) -> _Matches:
    """Returns what a reference means as a name, as the start of an id, or as a number."""
    visible, own = _visible(state, caller), JobFilter(user_id=caller.id)
    if reference == LAST and not reader.named(LAST, own, 1):
        return _submitted_last(reader, own)
    by_number = _numbered(reader, reference, visible)
    if reference.startswith(EXACT) and read_number(reference):
        return by_number
    # People give their jobs the same names, so one's own come first.
    for whose, search in product((own, visible), (named, _starting)):
        if not (matches := search(reader, reference, whose)):
            continue
        if by_number.keys() <= matches.keys() or not _any_readable(caller, by_number):
            return matches
        if not _any_readable(caller, matches):
            break
        if search is named and not to_change:
            return matches
        meaning = "the name of" if search is named else "the start of"
        raise Invalid(
            f"{quote(reference)} is {meaning} {listing(list(matches))}, and the number of "
            f"{next(iter(by_number))}; give an id, or {EXACT}{reference}"
        )
    return by_number


def _any_readable(caller: User, matches: _Matches) -> bool:
    return any(may_read_of(caller, job.user_id) for job in matches.values())


def _may_be_reference(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and "\0" not in text


def _visible(state: StateView, caller: User) -> JobFilter:
    return JobFilter(within=visibility_scope(caller, state.settings))


def _numbered(reader: Reader, reference: str, whose: JobFilter) -> _Matches:
    """Returns the job or the group with this number. An index means its job's latest retry."""
    if not (wanted := read_number(reference)):
        return {}
    if wanted.array_index is None and (job := history.numbered(reader, wanted.number, whose)):
        return {job.id: job}
    if not (member := history.in_numbered_group(reader, *wanted, whose)):
        return {}
    return {str(member.group_id) if wanted.array_index is None else member.id: member}


def _with_id(reader: Reader, its_id: str, whose: JobFilter) -> JobSummary | None:
    if its_id.startswith(GROUP_PREFIX):
        return history.group_member(reader, its_id, whose)
    return history.job(reader, its_id, whose)


def _kept(reader: Reader, its_id: str) -> JobRecord | GroupRef | None:
    if not its_id.startswith(GROUP_PREFIX):
        return reader.job(its_id)
    members = reader.jobs(JobFilter(group_id=its_id), 1)
    return GroupRef(its_id, members[0]) if members else None


def _submitted_last(reader: Reader, own: JobFilter) -> _Matches:
    """Returns the caller's newest job or, if it came in with others of its group, that group."""
    if not (newest := history.newest(reader, own, 2)):
        raise NotFound(f"{quote(LAST)} means your newest job, and you have submitted none")
    job, before = newest[0], newest[-1]
    came_together = before is not job and before.queued_at == job.queued_at
    if job.group_id and (not job.retry_of or (came_together and before.group_id == job.group_id)):
        return {job.group_id: job}
    return {job.id: job}


def _or_own_newest(search: _Search) -> _Search:
    """Returns a search by name that, among the caller's own jobs, finds only the newest."""

    def named(reader: Reader, name: str, whose: JobFilter) -> _Matches:
        if whose.user_id is None:
            return search(reader, name, whose)
        newest = history.newest_named(reader, name, whose)
        return {newest.named_id: newest} if newest else {}

    return named


def _last_named(reader: Reader, name: str, whose: JobFilter) -> _Matches:
    """Returns the newest job or group with this name, and any that had not ended before it came."""
    if (newest := history.newest_named(reader, name, whose)) is None:
        return {}
    rivals = history.rivals_for_name(reader, name, newest, whose, _MOST_CANDIDATES)
    return {job.named_id: job for job in (newest, *rivals)}


def _kept_named(reader: Reader, name: str, whose: JobFilter) -> _Matches:
    """Returns the kept jobs and groups with this name, and the newest even if it was deleted.

    The jobs of a group share its name, and a retry takes over the name of its job.
    """
    if (newest := history.newest_named(reader, name, whose)) is None:
        return {}
    matches, groups = {newest.named_id: newest}, set[str]()
    while len(groups) < 2:
        known = frozenset(groups)
        wanted = replace(whose, outside_groups=known)
        for job in map(summary_of, reader.named(name, wanted, _MOST_CANDIDATES)):
            if job.has_group_name:
                groups.add(job.named_id)
            elif history.is_retried_as(reader, job.id, name):
                continue
            matches.setdefault(job.named_id, job)
        if groups == known:
            break
    return matches


def _starting(reader: Reader, prefix: str, whose: JobFilter) -> _Matches:
    if not re.fullmatch(f"{GROUP_PREFIX}?[0-9a-f]+", prefix):
        return {}
    column = "group_id" if prefix.startswith(GROUP_PREFIX) else "id"
    ids = history.ids_starting(reader, column, prefix, whose, _MOST_CANDIDATES)
    return {its_id: job for its_id in ids if (job := _with_id(reader, its_id, whose))}


def _only(reference: str, matches: _Matches) -> str:
    """Returns the one id that matched, or refuses the reference as ambiguous."""
    newest_first = sorted(matches, key=lambda its_id: -matches[its_id].number)
    if len(newest_first) == 1:
        return newest_first[0]
    some = listing([f"{its_id} ({_describe(its_id, matches[its_id])})" for its_id in newest_first])
    raise Invalid(f"{quote(reference)} is ambiguous; give an id. Newest first: {some}")


def _describe(its_id: str, job: JobSummary) -> str:
    if its_id != job.id:
        return "group"
    return f"{job.status}, deleted" if job.deleted else job.status
