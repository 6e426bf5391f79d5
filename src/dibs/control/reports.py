"""Questions about the past: usage, the audit trail, and requests for approval."""

import math
from datetime import UTC, datetime
from itertools import chain

from dibs.control.loop import ControlLoop
from dibs.control.queries import Queries, check_page
from dibs.control.usage import Grouping, Total, add_up, usage_so_far
from dibs.model.accounting import AuditEntry
from dibs.model.approvals import Approval, ApprovalStatus
from dibs.model.errors import Invalid
from dibs.model.people import Level, User
from dibs.model.text import check_name, quote
from dibs.model.units import parse_duration


class Reports:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def usage(
        self, caller: User, by: Grouping, since: str | None, until: str | None
    ) -> list[Total]:
        """Below lead, only the caller's own."""
        state, start, end = self._loop.state, self._moment(since), self._moment(until, math.inf)
        if end <= start:
            raise Invalid("until must be later than since; for one day, give the next as until")
        only = None if caller.level.reaches(Level.LEAD) else caller.name
        running = (state.jobs[job_id] for job_id in state.scheduler.running)
        live = usage_so_far((j for j in running if only in (None, j.user)), state.clock.wall())
        return await self._queries.read(
            lambda reader: add_up(chain(live, reader.usage(start, only)), by, start, end)
        )

    async def audit(
        self, actor: str | None, action: str | None, since: str | None, limit: int, offset: int
    ) -> list[AuditEntry]:
        check_page(limit, offset)
        actor, action = (text and check_name("a filter", text) for text in (actor, action))
        start = self._moment(since)
        if actor:
            self._loop.state.directory.named(actor)
        return await self._queries.read(
            lambda r: r.audit(actor or None, action, start, limit, offset)
        )

    async def approvals(
        self, status: str | None, user_id: int | None, limit: int, offset: int
    ) -> tuple[list[Approval], int]:
        """Newest first, with the number that are pending."""
        check_page(limit, offset)
        if status and status not in list(ApprovalStatus):
            raise Invalid(f"there is no status {quote(status)}; use {', '.join(ApprovalStatus)}")
        wanted = ApprovalStatus(status) if status else None
        found = await self._queries.read(lambda r: r.approvals(wanted, user_id, limit, offset))
        pending = self._loop.state.approvals.values()
        return found, sum(user_id in (None, approval.user_id) for approval in pending)

    def _moment(self, text: str | None, default: float = 0.0) -> float:
        """A date or a time, in UTC unless it has an offset; or a duration, for so long ago."""
        if not text:
            return default
        try:
            moment = datetime.fromisoformat(text.strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            if text[-1].isalpha() and text[0].isdigit() and "-" not in text:
                weeks = text.removesuffix("w") if text[:-1].isdecimal() else text
                ago = parse_duration(text) if weeks == text else parse_duration(f"{weeks}d") * 7
                return self._loop.state.clock.wall() - ago
        raise Invalid(
            f"{quote(text)} is not a date; write it like 2026-01-31, or 30d for that long ago"
        )
