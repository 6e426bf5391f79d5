"""Drains, maintenance windows and cards that are booked ahead, as replies show them."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from dibs.api.call import Call
from dibs.api.views.jobs import moment, moment_if
from dibs.control.nodes import node_status
from dibs.model.maintenance import Drain, SetAside
from dibs.model.units import UNIT


class DrainView(Struct, kw_only=True):
    """A drain. One with `starts_at` is a maintenance window, in which nothing runs."""

    id: int
    node: str | None  # null for every node
    gpu: int | None
    starts_at: datetime | None
    ends_at: datetime | None  # null until it is resumed
    in_force: bool
    by: str
    reason: str | None


class BookedView(Struct, kw_only=True):
    """GPUs that are set aside for a booking. `job_id` is null if the caller may not see it."""

    job_id: str | None
    gpus: list[int]
    fraction: float  # of each
    starts_at: datetime
    ends_at: datetime


def drain_views(call: Call, drains: Iterable[Drain]) -> list[DrainView]:
    views = []
    for drain in drains:
        node, in_force = call.ask(node_status.standing_of, drain)
        views.append(
            DrainView(
                id=drain.id,
                node=node,
                gpu=drain.card.index if drain.card else None,
                starts_at=moment_if(drain.starts),
                ends_at=moment_if(drain.ends),
                in_force=in_force,
                by=drain.by,
                reason=drain.reason,
            )
        )
    return views


def booked_view(call: Call, booked: SetAside) -> BookedView:
    return BookedView(
        job_id=None if call.redactor.hides(booked.job_id) else booked.job_id,
        gpus=[card.index for card in booked.cards],
        fraction=booked.amount / UNIT,
        starts_at=moment(booked.starts),
        ends_at=moment(booked.ends),
    )
