"""A job's result: the JSON object that it wrote to the file named in DIBS_RESULT."""

import json
import math
from typing import Any

from dibs.model.errors import Invalid
from dibs.model.size_limits import check_json_nesting
from dibs.model.text import listing, quote

Result = dict[str, Any]

# Spreadsheets and browsers hold no larger number.
_MOST_DIGITS = 308
# A table repeats an object's key in the heading of each key within it.
_LONGEST_KEY = 256
_KINDS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def parse_result(raw: bytes) -> tuple[Result | None, str | None]:
    """Returns as much of a result as can be kept, and what was wrong with it."""
    if not raw.strip():
        return None, "the file is empty"
    try:
        check_json_nesting(raw, "it")
        value = json.loads(raw, parse_int=_whole_number)
    except Invalid as error:
        return None, str(error)
    except UnicodeError:
        return None, "it is not UTF-8 text"
    except (ValueError, RecursionError) as error:
        return None, f"it is not valid JSON: {error}"
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return None, f'it is {kind}, and must be an object, such as {{"loss": 0.25}}'
    nulled: dict[str, str] = {}
    try:
        result: Result = _strict(value, "", nulled)
    except Invalid as error:
        return None, str(error)
    if not nulled:
        return result, None
    return result, f"kept as null: {listing([f'{quote(k)} is {v}' for k, v in nulled.items()])}"


def _whole_number(digits: str) -> float:
    return int(digits) if len(digits) <= _MOST_DIGITS else float(digits)


def _strict(value: Any, path: str, nulled: dict[str, str]) -> Any:
    """Returns the value as strict JSON can hold it, and notes each number that became null."""
    if len(path) > _LONGEST_KEY:
        raise Invalid(f"the key {quote(path)} is longer than {_LONGEST_KEY} characters")
    if isinstance(value, dict):
        prefix = f"{path}." if path else ""
        items = ((_encodable(key), item) for key, item in value.items())
        return {key: _strict(item, prefix + key, nulled) for key, item in items}
    if isinstance(value, list):
        return [_strict(item, f"{path}[]", nulled) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        nulled.setdefault(path, "NaN" if math.isnan(value) else "infinite")
        return None
    return _encodable(value) if isinstance(value, str) else value


def _encodable(text: str) -> str:
    """Replaces the lone surrogates that JSON can spell, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def flattened(result: Result) -> Result:
    """Returns a result without nested objects, whose keys are joined by dots."""
    if not any(isinstance(value, dict) for value in result.values()):
        return result
    flat: Result = {}
    for key, value in result.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        for inner, item in flattened(value).items():
            name = f"{key}.{inner}"
            while name in flat or name in result:  # a key that has a dot of its own keeps its name
                name += "'"
            flat[name] = item
    return flat


def value_text(value: object, digits: int | None = None) -> str:
    """Returns a value as a cell shows it: in full, or a fraction to so many `digits`."""
    if isinstance(value, str):
        return value
    if digits and isinstance(value, float) and abs(value) < 10**digits:
        return f"{value:.{digits}g}"
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
