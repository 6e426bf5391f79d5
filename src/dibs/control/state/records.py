"""Small collections that live in memory whole, and are stored as they change."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from dibs.model.transaction import Changes
from dibs.store.reader import Reader

T = TypeVar("T")


class Records(Mapping[str, T]):
    def __init__(
        self, kind: str, of_type: type[T], reader: Reader, changes: Callable[[], Changes]
    ) -> None:
        self._kind, self._changes = kind, changes
        self._items = reader.records(kind, of_type)

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, key: object, value: T) -> T:
        self._items[str(key)] = self._changes().records[self._kind, str(key)] = value
        return value

    def remove(self, key: object) -> None:
        del self._items[str(key)]
        self._changes().records[self._kind, str(key)] = None
