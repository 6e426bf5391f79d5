"""Reading the JSON that users and services write."""

import json
from collections.abc import Iterator
from typing import Any

from dibs.model.errors import Invalid
from dibs.model.size_limits import check_json_nesting


def read_json(text: str, what: str) -> Any:
    check_json_nesting(text.encode(errors="replace"), what)
    try:
        return json.loads(text)
    except ValueError as error:
        raise Invalid(f"{what} is not valid JSON: {error}") from None


def strings_in(value: object) -> Iterator[str]:
    """Yields every string in a JSON value, however deep, except the keys of objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
