"""A queue's manifest as a flat mapping, and the fields in which two versions of it differ."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, json

from dibs.manifests.queues import manifest_of
from dibs.model.queue import Queue

Fields = dict[tuple[str, ...], Any]  # a manifest's values, by the keys that lead to each
_LONGEST_DESCRIPTION = 2000
_UNSAID = ("metadata", "spec", "resource")


class FieldChange(Struct, frozen=True):
    """One value of a queue's manifest. It is null on the side that does not state it."""

    queue: str
    field: str
    before: str | None
    after: str | None


def changes_of(before: Queue | None, after: Queue) -> Iterator[FieldChange]:
    old, new = fields_of(before or Queue(name=after.name)), fields_of(after)
    if before is None:
        yield FieldChange(after.name, "name", None, after.name)
    for path in differing(old, new):
        was = text_of(old.get(path)) if before else None
        yield FieldChange(after.name, name_of(path), was, text_of(new.get(path)))


def differing(one: Fields, other: Fields) -> list[tuple[str, ...]]:
    return [path for path in {**one, **other} if one.get(path) != other.get(path)]


def fields_of(queue: Queue) -> Fields:
    def leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        # No field that dibs reads lies deeper than a resource of a guarantee.
        if isinstance(value, dict) and value and len(path) < 4:
            for key, inner in value.items():
                yield from leaves(inner, (*path, key))
        else:
            yield path, value

    return dict(leaves(manifest_of(queue), ()))


def nested(fields: Fields) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for (*above, key), value in fields.items():
        if value is not None:
            parent = document
            for step in above:
                if not isinstance(parent.get(step), dict):
                    parent[step] = {}
                parent = parent[step]
            parent[key] = value
    return document


def name_of(path: tuple[str, ...]) -> str:
    return " ".join(step for step in path if step not in _UNSAID)


def text_of(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.encode(value).decode()


def describe_changes(before: Queue | None, after: Queue) -> str:
    """Returns the fields that differ, in words. Those of a new queue have only their values."""
    words = (
        f"{each.field} {each.before or 'none'} -> {each.after or 'none'}"
        if before
        else f"{each.field} {each.after}"
        for each in changes_of(before, after)
        if each.field != "name"
    )
    return "; ".join(words)[:_LONGEST_DESCRIPTION]
