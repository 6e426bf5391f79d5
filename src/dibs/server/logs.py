"""The log of a server or a worker: lines for a person, or JSON for a collector."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from dibs.model.errors import DibsError, Invalid
from dibs.model.text import quote

log = logging.getLogger(__name__)

# dibs logs no secret, but it does log what libraries and other programs say.
_SECRETS = re.compile(r"\bdibsw?_(?:[0-9a-z]+_)?[0-9a-f]{32,}|(?<=://)[^\s/@:]*:[^\s/@]*(?=@)")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
        return _blanked(f"{at} {record.levelname} {super().format(record)}")


class _Json(logging.Formatter):
    """Formats a record as one line of JSON. Its `fields`, given as an extra, become keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _blanked(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = _blanked(self.formatException(record.exc_info))
        return json.dumps(entry | getattr(record, "fields", {}))


def read_log_format(word: str | None) -> str:
    if word not in (None, "text", "json"):
        raise Invalid(f"log_format must be text or json, not {quote(word)}")
    return word or "text"


def start_logging(log_format: str) -> None:
    as_json, handler = log_format == "json", logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("dibs").setLevel(logging.INFO)
    # Job events would drown what a person looks for, and `dibs show` tells them better.
    logging.getLogger("dibs.events").setLevel(logging.INFO if as_json else logging.WARNING)


@contextmanager
def logging_a_fatal_error() -> Iterator[None]:
    """Logs an uncaught error and exits, if the log is JSON, so that its last line is JSON too."""
    try:
        yield
    except Exception as error:
        if not any(isinstance(each.formatter, _Json) for each in logging.root.handlers):
            raise
        log.critical("%s", error, exc_info=not isinstance(error, DibsError))
        sys.exit(1)


def _blanked(text: str) -> str:
    return _SECRETS.sub("***", text)
