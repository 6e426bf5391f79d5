"""Questions about the past: usage, the audit trail, requests for approval, and the workload."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from msgspec.structs import asdict, replace

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.queries import Queries, check_page
from dibs.control.state.usage import Grouping, Total, add_up, usage_so_far
from dibs.model.accounting import AuditEntry
from dibs.model.approvals import Approval, ApprovalStatus
from dibs.model.errors import Invalid
from dibs.model.job import JobFilter
from dibs.model.people import Level, User
from dibs.model.states import ENDED
from dibs.model.text import check_name, quote
from dibs.model.units import parse_duration
from dibs.sim.replay.workload import PastJob, Workload, past_jobs, site_of
from dibs.store.reader import Reader

_JOBS_AT_ONCE = 2000


class HistoryQueries:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def usage(
        self, caller: User, by: Grouping, since: str | None, until: str | None
    ) -> list[Total]:
        """Returns the usage by user, team or queue. A caller below lead gets only their own."""
        state = self._loop.state
        start, end = self.parse_time(since), self.parse_time(until, math.inf)
        if end <= start:
            raise Invalid("until must be later than since; for one day, give the next as until")
        only = None if caller.level.reaches(Level.LEAD) else caller.name
        live = usage_so_far(state.running_jobs(), state.clock.wall(), only)
        return await self._queries.read(
            lambda reader: add_up(chain(live, reader.usage(start, only)), by, start, end)
        )

    async def audit(
        self, actor: str | None, action: str | None, since: str | None, limit: int, offset: int
    ) -> list[AuditEntry]:
        check_page(limit, offset)
        actor, action = (text and check_name("a filter", text) for text in (actor, action))
        start = self.parse_time(since)
        if actor:
            self._loop.state.directory.named(actor)
        return await self._queries.read(
            lambda r: r.audit(actor or None, action, start, limit, offset)
        )

    async def approvals(
        self, status: str | None, user_id: int | None, limit: int, offset: int
    ) -> tuple[list[Approval], int]:
        """Returns a page of requests for approval, newest first, and how many are pending."""
        check_page(limit, offset)
        if status and status not in list(ApprovalStatus):
            raise Invalid(f"there is no status {quote(status)}; use {', '.join(ApprovalStatus)}")
        wanted = ApprovalStatus(status) if status else None
        found = await self._queries.read(lambda r: r.approvals(wanted, user_id, limit, offset))
        pending = self._loop.state.approvals.values()
        return found, sum(user_id in (None, approval.user_id) for approval in pending)

    async def workload(self, since: str | None) -> dict[str, Any]:
        """Returns the jobs that have ended since then, with today's nodes, queues and rules."""
        state, start = self._loop.state, self.parse_time(since)
        site = site_of(state.settings, state.scheduler.nodes.values(), state.queues)

        def read(reader: Reader) -> dict[str, Any]:
            jobs, wanted = list[PastJob](), JobFilter(statuses=ENDED, active_since=start)
            while page := reader.jobs(wanted, limit=_JOBS_AT_ONCE):
                jobs += past_jobs(page)
                wanted = replace(wanted, number_below=page[-1].number)
            return asdict(Workload(site, jobs[::-1]))

        return await self._queries.read(read)

    def parse_time(self, text: str | None, default: float = 0.0) -> float:
        """Reads a date or a time, in UTC unless it has an offset; or a duration, as so long ago."""
        if not text:
            return default
        try:
            moment = datetime.fromisoformat(text.strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            if text[-1].isalpha() and text[0].isdigit() and "-" not in text:
                weeks = text.removesuffix("w") if text[:-1].isdecimal() else text
                with suppress(Invalid):
                    ago = parse_duration(text) if weeks == text else parse_duration(f"{weeks}d") * 7
                    return self._loop.state.clock.wall() - ago
        raise Invalid(
            f"{quote(text)} is not a date; write it like 2026-01-31, or 30d for that long ago"
        )
