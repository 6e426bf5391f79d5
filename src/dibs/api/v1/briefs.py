"""Many jobs at once, each in brief."""

from litestar.params import FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.briefs import BriefMaker, JobBrief
from dibs.control.services import selections
from dibs.control.services.pacing import map_paced
from dibs.model.errors import Invalid, TooLarge
from dibs.model.job_numbers import Numbered, read_number
from dibs.model.selection import JobSelection
from dibs.model.text import quote

_PAGE_ROWS = 5000
_MOST_VALUES = 1000

routes = Routes("jobs")


class Briefs(Struct):
    """A page of jobs, by number. Unless `next_after` is null, it is the next page's `after`."""

    jobs: list[JobBrief]
    next_after: int | None
    unknown_users: list[str]


@routes.get("/api/v1/briefs", "Many jobs in brief: the unfinished, and those ended since a time")
async def list_briefs(
    request: Call,
    number: FromQuery[list[str] | None] = None,
    user: FromQuery[list[str] | None] = None,
    name: FromQuery[list[str] | None] = None,
    mine: FromQuery[bool] = False,
    ended_since: FromQuery[float | None] = None,
    details: FromQuery[bool] = False,
    after: FromQuery[int] = 0,
    whole: FromQuery[bool] = False,
) -> Briefs:
    if sum(len(values or ()) for values in (number, user, name)) > _MOST_VALUES:
        raise TooLarge(f"give at most {_MOST_VALUES:,} numbers, users and names at a time")
    user_ids, unknown = request.ask(selections.ids_of_users, user or ())
    selection = JobSelection(
        numbers=frozenset(map(_numbered, number or ())),
        user_ids=user_ids | {request.user.id} if mine else user_ids,
        names=frozenset(name or ()),
        ended_since=ended_since,
        after=min(max(after, 0), 2**62),
    )
    if whole:
        await request.do(selections.require_all_added, selection)
    await request.queries.nudge_forecast()
    jobs, within = await request.ask(
        selections.unfinished_in, request.queries, selection, _PAGE_ROWS
    )
    jobs = await selections.with_ended(request.queries, jobs, selection, within, _PAGE_ROWS)
    briefs = await map_paced(BriefMaker(request, details).brief, jobs)
    return Briefs(briefs, jobs[-1].number if len(jobs) == _PAGE_ROWS else None, unknown)


def _numbered(text: str) -> Numbered:
    if not (found := read_number(text)):
        raise Invalid(f"number: {quote(text)} is not like 123 or 123_4")
    return found
