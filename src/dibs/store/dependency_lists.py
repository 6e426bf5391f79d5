"""Stores the dependencies of a group's jobs once, rather than in the row of each."""

import hashlib

from msgspec import json
from sqlalchemy import Connection, bindparam, select

from dibs.model.job import Dependency, JobRecord
from dibs.store.schema import dependency_lists

Dependencies = tuple[Dependency, ...]
ListKey = tuple[str, str]  # a group's id, and the list's name in it

_BODY = select(dependency_lists.c.body).where(
    dependency_lists.c.group_id == bindparam("group"), dependency_lists.c.name == bindparam("name")
)


class AfterLists:
    """Collects the lists that the specs in one transaction refer to."""

    def __init__(self) -> None:
        self.lists: dict[ListKey, Dependencies] = {}
        self._names: dict[int, str] = {}  # by identity, since a sweep's specs share one tuple

    def name_for(self, job: JobRecord) -> str | None:
        """Returns the name of the list of the job's `after`, or None if its spec keeps that."""
        after = job.spec.after
        if job.group_id is None or len(after) < 2:
            return None
        if (name := self._names.get(id(after))) is None:
            digest = hashlib.sha256(json.encode(after)).hexdigest()
            name = self._names[id(after)] = f"after-{digest[:24]}"
        self.lists[job.group_id, name] = after
        return name


class StoredLists:
    """Reads each list once, so that the jobs of one query share it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._read: dict[ListKey, Dependencies] = {}

    def get(self, group_id: str | None, name: str) -> Dependencies:
        if (key := (group_id or "", name)) not in self._read:
            body = self._connection.scalar(_BODY, {"group": group_id, "name": name})
            self._read[key] = json.decode(body, type=Dependencies)
        return self._read[key]
