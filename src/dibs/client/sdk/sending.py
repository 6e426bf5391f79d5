"""Sends a submission or a retry."""

import logging
import re
from typing import Any

from dibs.client.connection import Connection, Query
from dibs.client.groups import path_of
from dibs.client.origin import anew, commit_of, in_snapshot, with_environment
from dibs.client.surroundings import check_cwd
from dibs.model.errors import Invalid, Malformed, TooLarge
from dibs.model.text import printable

log = logging.getLogger("dibs")


def send(
    connection: Connection,
    path: str,
    body: dict[str, Any],
    key: str | None,
    query: Query | None = None,
) -> Any:
    """Posts a submission, in one request so that nothing can fail once the job is in."""
    if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]{1,253}", key)):
        raise Invalid("idempotency_key must be 1 to 253 ASCII characters, without spaces")
    try:
        reply = connection.call("POST", path, body, query, idempotency_key=key)
    except (Malformed, TooLarge) as error:  # to a caller, who wrote no request, these are one kind
        raise Invalid(str(error)) from None
    for warning in reply["warnings"]:
        tell(warning)
    return reply


def send_new(connection: Connection, body: dict[str, Any], snapshot: bool, key: str | None) -> Any:
    check_cwd(connection, body)
    body = body | commit_of(body)
    if not snapshot:
        return send(connection, "/api/v1/jobs", body, key)
    _refuse_key(key)
    with in_snapshot(connection, body, tell) as (moved, _):
        return send(connection, "/api/v1/jobs", moved, key)


def send_retry(
    connection: Connection,
    found: dict[str, Any],
    body: dict[str, Any],
    snapshot: bool,
    key: str | None,
    query: Query | None = None,
) -> Any:
    """Retries `found`, which is a job or a group."""
    if snapshot:
        _refuse_key(key)
    body = with_environment(connection, body, found)
    with anew(connection, body, found, snapshot, tell) as sent:
        return send(connection, f"{path_of(found)}/retry", sent, key, query)


def _refuse_key(key: str | None) -> None:
    if key is not None:
        raise Invalid("each snapshot is a new one, so it takes no idempotency_key")


def tell(notice: str) -> None:
    log.warning("%s", printable(notice))
