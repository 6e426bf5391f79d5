"""What a user means by an id, a name, or the start of an id."""

import re

from msgspec.structs import replace

from dibs.control.actions import no_such_job
from dibs.control.permissions import Sight, field_of_view, may_read, readable, sight
from dibs.control.state import State
from dibs.model.errors import Forbidden, Invalid, NotFound
from dibs.model.group import GroupRef
from dibs.model.job import GROUP_PREFIX, Job, JobFilter
from dibs.model.people import User
from dibs.model.text import MAX_NAME_LENGTH, listing, quote
from dibs.store.reader import Reader

_MOST_CANDIDATES = 50


def resolve(state: State, caller: User, reference: str) -> Job | GroupRef:
    """What the caller may look into."""
    found = _find(state, caller, reference)
    if isinstance(found, Job):
        return readable(caller, found)
    if not may_read(caller, found.member):
        raise Forbidden(f"{found.id} is someone else's; only leads and admins can look into it")
    return found


def resolve_job(state: State, caller: User, reference: str) -> Job:
    found = resolve(state, caller, reference)
    if isinstance(found, GroupRef):
        raise Invalid(
            f"{quote(reference)} is a group, and this takes one job; `dibs list {found.id}` "
            "shows its jobs"
        )
    return found


def resolve_group(state: State, caller: User, reference: str) -> GroupRef:
    found = resolve(state, caller, reference)
    if isinstance(found, Job):
        its_own = f"; its group is {found.group_id}" if found.group_id else ""
        raise Invalid(f"{quote(reference)} is one job, not a sweep or an array{its_own}")
    return found


def id_to_follow(state: State, caller: User, reference: str) -> str:
    """One may wait for any job that one's lists show."""
    try:
        found = _find(state, caller, reference)
        member = found if isinstance(found, Job) else found.member
        if sight(caller, member, state.settings) is not Sight.NOTHING:
            return found.id
    except NotFound:
        pass
    if re.search("[,: ]", reference):
        raise NotFound(
            f"there is no job {quote(reference)} to follow; for several, repeat the option, as "
            "in --after A --after B"
        )
    raise NotFound(
        f"there is no job {quote(reference)} to follow; if it was cleaned up, dibs no longer "
        "knows how it ended, so leave it out"
    )


def _find(state: State, caller: User, reference: str) -> Job | GroupRef:
    if job := state.jobs.get(reference):
        return job
    if not 0 < len(reference) <= MAX_NAME_LENGTH or "\0" in reference:
        raise no_such_job(reference)
    # People give their jobs the same names, so one's own come first.
    own = JobFilter(user_id=caller.id)
    others = JobFilter(within=field_of_view(caller, state.settings))
    with state.store.read() as reader:
        if by_id := reader.job(reference) or _group(reader, reference):
            return by_id
        for whose in (own, others):
            for search in (_named, _starting):
                if candidates := search(reader, reference, whose):
                    return _only(state, reference, candidates)
    raise no_such_job(reference)


def _named(reader: Reader, name: str, whose: JobFilter) -> list[Job | GroupRef]:
    """The jobs of a group share its name, and a retry takes over the name of its job."""
    jobs: dict[str, Job] = {}
    groups: dict[str, GroupRef] = {}
    while len(groups) < 2:
        known = frozenset(groups)
        for job_id in reader.ids_named(
            name, replace(whose, outside_groups=known), _MOST_CANDIDATES
        ):
            job = reader.job(job_id)
            assert job is not None
            if job.group_id and job.spec.point and job.spec.point.title == name:
                groups.setdefault(job.group_id, GroupRef(job.group_id, job))
            else:
                jobs[job.id] = job
        if groups.keys() == known:
            break
    retried = {job.retry_of for job in jobs.values()}
    return [*groups.values(), *(job for job in jobs.values() if job.id not in retried)]


def _starting(reader: Reader, prefix: str, whose: JobFilter) -> list[Job | GroupRef]:
    found: list[Job | GroupRef | None] = []
    if re.fullmatch("[0-9a-f]+", prefix):
        found += map(reader.job, reader.ids_starting(prefix, whose, _MOST_CANDIDATES))
    elif re.fullmatch(f"{GROUP_PREFIX}[0-9a-f]+", prefix):
        found += [
            _group(reader, g) for g in reader.groups_starting(prefix, whose, _MOST_CANDIDATES)
        ]
    return [candidate for candidate in found if candidate]


def _group(reader: Reader, group_id: str) -> GroupRef | None:
    members = group_id.startswith(GROUP_PREFIX) and reader.jobs(JobFilter(group_id=group_id), 1)
    return GroupRef(group_id, members[0]) if members else None


def _only(state: State, reference: str, candidates: list[Job | GroupRef]) -> Job | GroupRef:
    if len(candidates) == 1:
        return state.jobs.get(candidates[0].id) or candidates[0]
    candidates.sort(key=lambda c: -(c if isinstance(c, Job) else c.member).number)
    some = listing([f"{c.id} ({c.status if isinstance(c, Job) else 'group'})" for c in candidates])
    raise Invalid(f"{quote(reference)} is ambiguous; give an id. Newest first: {some}")
