"""Connections to PostgreSQL that never wait for ever."""

import logging
import math
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.exc import DBAPIError, OperationalError

from dibs.model.db_url import MALFORMED, without_password
from dibs.model.errors import Invalid

# psycopg warns of each step of tidying up after an error, which is reported anyway.
logging.getLogger("psycopg").setLevel(logging.ERROR)

FAILURES = (DBAPIError, psycopg.Error)

_OLDEST_VERSION = 14  # for idle_session_timeout
_SILENCE_SECONDS = 10

# Connection options, which the URL may override.
_DEFAULTS = {
    "fallback_application_name": "dibs",
    "target_session_attrs": "read-write",
    "connect_timeout": "5",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}

T = TypeVar("T")


class Driver(psycopg.Connection[Any]):
    """A connection with a time-out. Keepalives miss a database that hangs on a live host."""

    patience: float = _SILENCE_SECONDS
    _gave_up = False

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        try:
            return super().wait(self._unless_silent(gen), *args, **options)
        except psycopg.Error:
            if self._gave_up:
                raise psycopg.OperationalError(f"no answer in {self.patience:g}s") from None
            raise

    def be_patient(self, patient: bool) -> None:
        """Lifts the time-out for statements that may rightly take long, or restores it."""
        self.patience = math.inf if patient else _SILENCE_SECONDS

    def _unless_silent(self, steps: PQGen[T]) -> PQGen[T]:
        try:
            awaited, heard = next(steps), time.monotonic()
            while True:
                ready = yield awaited
                if not ready and time.monotonic() - heard > self.patience:
                    self._hang_up()
                awaited = steps.send(ready)
                heard = time.monotonic() if ready else heard
        except StopIteration as done:
            result: T = done.value
            return result

    def _hang_up(self) -> None:
        """Shuts the socket down, so that libpq fails as it does on any broken connection."""
        self._gave_up = True
        with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)


def read_url(url: str) -> dict[str, Any]:
    without_password(url)
    try:
        return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):  # whose message quotes the URL
        raise Invalid(MALFORMED) from None


def connect(url: str, settings: Mapping[str, str]) -> Driver:
    options: dict[str, Any] = _DEFAULTS | read_url(url) | {"client_encoding": "UTF8"}
    # A plan that was prepared while a table was small would go on scanning it when it is large.
    driver = Driver.connect(prepare_threshold=None, **options)
    try:
        _refuse_unfit(driver, without_password(url))
        driver.execute(
            "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[])"
            " AS wanted (name, value)",
            [list(settings), list(settings.values())],
        )
        driver.commit()
    except BaseException:
        driver.close()
        raise
    return driver


def is_transient(error: BaseException) -> bool:
    """Returns whether an error comes of the database's condition, and not of the statement."""
    return isinstance(error, OperationalError | psycopg.OperationalError)


def cause_of(error: BaseException) -> str:
    """Returns an error's message as one line, without its detail, which may quote a row."""
    if isinstance(error, DBAPIError) and error.orig:
        error = error.orig
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    first_line = (primary or str(error)).partition("\n")[0]
    return " ".join(first_line.removeprefix("connection failed: ").split())


def _refuse_unfit(driver: Driver, name: str) -> None:
    if (version := driver.info.server_version // 10000) < _OLDEST_VERSION:
        raise Invalid(f"{name} is on PostgreSQL {version}; dibs needs {_OLDEST_VERSION} or newer")
    if (encoding := driver.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise Invalid(f"{name} has the encoding {encoding}; create it with ENCODING 'UTF8'")
