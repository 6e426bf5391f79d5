"""Looks up a job or a group before it is known what the caller will do with it."""

from typing import Any, Literal

from dibs.client.connection import Connection
from dibs.model.errors import Invalid

Purpose = Literal["to_destroy", "to_change"]
Refusals = dict[Purpose, str]

_STRICTEST_FIRST: tuple[Purpose, ...] = ("to_destroy", "to_change")


def look_up(connection: Connection, route: str, query: dict[str, str]) -> tuple[Any, Refusals]:
    """Returns what a reference means, and the purposes for which the server finds it ambiguous.

    That is asked now, so a job that takes the same name later makes no handle useless.
    """
    refusals: Refusals = {}
    for purpose in _STRICTEST_FIRST:
        try:
            return connection.get(route, **query, **{purpose: True}), refusals
        except Invalid as error:
            refusals[purpose] = str(error)
    return connection.get(route, **query), refusals
