"""A job's annotations: notes that dibs keeps and returns, and never reads."""

from dibs.control.drafting.resources import as_pairs
from dibs.model.errors import TooLarge
from dibs.model.text import check_name, wire_to_bytes

_MOST_KEYS = 64
_MOST_BYTES = 8 * 1024


def merged(kept: dict[str, str], stated: dict[str, str] | list[str]) -> dict[str, str]:
    """Returns the annotations with the stated ones on top.

    An empty value removes its key, and stating none at all removes every key.
    """
    if not (given := as_pairs("annotations", stated)):
        return {}
    for key in given:
        check_name("a key in annotations", key)
    annotations = {key: value for key, value in (kept | given).items() if value}
    if len(annotations) > _MOST_KEYS:
        raise TooLarge(f"a job may have {_MOST_KEYS} annotations, not {len(annotations)}")
    if (size := size_of(annotations)) > _MOST_BYTES:
        raise TooLarge(f"a job's annotations may hold {_MOST_BYTES:,} bytes in all, not {size:,}")
    return annotations


def size_of(annotations: dict[str, str]) -> int:
    return sum(len(wire_to_bytes(key + value)) for key, value in annotations.items())
