"""Brings back what jobs with a snapshot wrote."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.snapshots.destination import FetchFolder, Incoming, Local
from dibs.client.snapshots.transfers import Say, Transfers
from dibs.model.errors import Invalid, NotFound, Unavailable
from dibs.model.text import listing, wire_to_os
from dibs.snapshots.manifest import is_within, shown
from dibs.snapshots.pipe import Pipe
from dibs.snapshots.results import Written, leaves_tree, read_written

_TRIES = 3
_AT_A_TIME = 1000


@dataclass
class FetchReport:
    """What a fetch did, by local path. A path is there once, however often it was tried."""

    written: dict[str, int] = field(default_factory=dict)  # with each one's size
    unchanged: dict[str, None] = field(default_factory=dict)
    conflicts: dict[str, None] = field(default_factory=dict)  # different here, and so left alone
    failed: dict[str, str] = field(default_factory=dict)  # with the cause; by a job's id, for all
    unfetchable: dict[str, None] = field(default_factory=dict)  # jobs with files that cannot come

    def problem(self, flag: str) -> str | None:
        """Returns what was not fetched, and why. `flag` is the caller's way to ask to overwrite."""
        causes = [f"{name}: {cause}" for name, cause in self.failed.items()]
        if self.conflicts:
            names = listing([shown(path) for path in self.conflicts])
            state = "is here already and differs"
            if len(self.conflicts) > 1:
                state = "are here already and differ"
            causes.insert(0, f"{names} {state}; {flag} replaces that, or name another folder")
        causes = causes[:5]
        if self.unfetchable:
            jobs = " ".join(self.unfetchable)
            causes.append(
                f"no fetch can bring it all, so only `dibs discard {jobs}` frees the space"
            )
        return f"not fetched: {'; '.join(causes)}" if causes else None


class Fetcher:
    def __init__(
        self,
        connection: Connection,
        paths: Sequence[str],
        to: str | None,
        overwrite: bool,
        say: Say,
        on_written: Callable[[str], None] = lambda path: None,
    ) -> None:
        self._connection, self._paths, self._to, self._overwrite = connection, paths, to, overwrite
        self._say, self._on_written = say, on_written
        self._transfers = Transfers(connection, say)
        self._matched: set[str] = set()
        self._shared_copies: set[str] = set()
        self.report = FetchReport()

    def fetch(self, found: dict[str, Any]) -> FetchReport:
        """Fetches a job's files or, each into a folder named by its id, those of a group's jobs."""
        if not groups.is_group(found):
            self._fetch_job(found["job_id"], None)
        else:
            for job in groups.members(self._connection, found["group_id"], None):
                try:
                    if job["started_at"]:
                        self._fetch_job(job["job_id"], found["group_id"])
                except (NotFound, Unavailable) as error:
                    self.report.failed[job["job_id"]] = str(error)
        for path in self._paths:
            if path not in self._matched and not self.report.failed:
                raise NotFound(f"{groups.id_of(found)} has written nothing at {shown(path)}")
        return self.report

    def _fetch_job(self, job_id: str, group_id: str | None) -> None:
        for other in self._fetch_tree(job_id, group_id, None):
            with suppress(NotFound):  # it has turned out to be empty, or was discarded
                self._fetch_tree(job_id, group_id, other)

    def _fetch_tree(self, job_id: str, group_id: str | None, folder: str | None) -> list[str]:
        """Fetches from one of a job's trees, and returns the names of the others."""

        def fetch() -> list[str]:
            request = {"kind": "fetch", "folder": folder}
            with self._transfers.open(request, job_id) as (pipe, source):
                is_whole = self._take(pipe, source, group_id)
            if is_whole and source["used_at"]:
                body = {"fetched": [source["folder"], source["used_at"]]}
                self._connection.call("POST", "/api/v1/files/release", body)
            return list(source["others"])

        self._transfers.was_cut = False
        return self._transfers.run(fetch)

    def _take(self, pipe: Pipe, source: dict[str, Any], group_id: str | None) -> bool:
        """Takes what is wanted from a tree. Returns whether all that was written is here now."""
        wanted = [(path, _from_top(path, source)) for path in self._paths]
        is_shared = pipe.receive() == {"is_shared": True}
        if is_shared and source["copy"] in self._shared_copies:
            return False
        entries, is_whole = [], True
        for entry in map(read_written, iter(pipe.receive, None)):
            matches = {path for path, pattern in wanted if _is_meant(entry.path, pattern)}
            self._matched |= matches
            if matches or not wanted:
                if entry.trouble and not is_shared:
                    self.report.unfetchable[source["job_id"]] = None
                # Another's job must not be able to name a file here as one of its snapshot's.
                entries.append(entry if source["is_own"] else entry._replace(before=None))
            else:
                is_whole = False
        folder = self._folder_for(source, group_id, is_shared)
        try:
            if entries:
                os.makedirs(folder, exist_ok=True)
                with closing(FetchFolder(folder, source["folder"])) as destination:
                    for start in range(0, len(entries), _AT_A_TIME):
                        self._take_some(pipe, destination, entries[start : start + _AT_A_TIME])
        except OSError as error:
            raise Invalid(f"cannot write in {shown(folder)}: {error.strerror}") from None
        if is_shared:
            self._shared_copies.add(source["copy"])
        missed = self.report.conflicts.keys() | self.report.failed.keys()
        return is_whole and missed.isdisjoint(_local(folder, entry.path) for entry in entries)

    def _folder_for(self, source: dict[str, Any], group_id: str | None, is_shared: bool) -> str:
        """Returns the local folder that stands for the top of a tree."""
        original, rank = wire_to_os(source["original"]), source["rank"]
        is_in_work_tree = source["is_own"] and is_within(os.getcwd(), original)
        folder = self._to or (os.path.relpath(original) if is_in_work_tree else ".")
        if group_id:  # on a shared disk, the jobs of a sweep have one tree
            folder = os.path.join(folder, group_id if is_shared else source["job_id"])
        elif not (source["is_own"] or self._to):
            folder = os.path.join(folder, source["job_id"])
        if is_shared or rank == 0:
            return folder
        name = f"earlier-{source['folder']}" if rank is None else f"rank-{int(rank)}"
        return os.path.join(folder, name)

    def _take_some(self, pipe: Pipe, destination: FetchFolder, entries: list[Written]) -> None:
        here = {}
        for entry in entries:
            name = _local(destination.folder, entry.path)
            if entry.trouble:
                self.report.failed[name] = entry.trouble
            elif leaves_tree(entry):
                self._say(f"the link {shown(entry.path)} leaves the snapshot, so it is not fetched")
            else:
                try:
                    here[entry] = destination.look_at(entry.path)
                except NotADirectoryError:
                    self.report.failed[name] = "a link or a file here stands for one of its folders"
        theirs = {entry: entry.target for entry in here}
        alike = [e for e, local in here.items() if local and local.size == e.size and not e.target]
        if alike:
            pipe.send([(entry.path, None) for entry in alike])
        for entry in alike:
            theirs[entry] = None if "trouble" in pipe.receive() else pipe.receive()
        files = {}
        for entry, local in here.items():
            if self._is_due(destination, entry, local, theirs[entry]):
                if entry.target:
                    self._note(
                        destination, entry, destination.link(entry.path, entry.target, local)
                    )
                else:
                    files[entry] = local
        for _ in range(_TRIES):
            if files:
                pipe.send([(entry.path, destination.begun(entry.path)) for entry in files])
                files = {e: was for e, was in files.items() if self._get(pipe, destination, e, was)}
        for entry in files:
            self.report.failed[_local(destination.folder, entry.path)] = "it keeps changing"

    def _is_due(
        self, destination: FetchFolder, entry: Written, local: Local | None, theirs: str | None
    ) -> bool:
        """Whether an entry is to be written: it is not here yet, and nothing would be lost."""
        name = _local(destination.folder, entry.path)
        if local is None:
            return True
        if local.content is None:
            self.report.failed[name] = "a folder or a special file has its name here"
        elif local.content == theirs:
            destination.note(entry.path, local.content)
            if name not in self.report.written:
                self.report.unchanged[name] = None
        elif self._overwrite or local.content in (
            entry.before,
            destination.fetched_before.get(entry.path),
        ):
            return True
        else:
            self.report.conflicts[name] = None
        return False

    def _get(self, pipe: Pipe, destination: FetchFolder, entry: Written, was: Local | None) -> bool:
        """Receives one file. Returns whether it must be asked for again."""
        match pipe.receive():
            case {"size": int(size), "start": int(start), "mode": int(mode), "at": int(at)}:
                file = Incoming(size, start, mode, at)
            case {"trouble": "No such file or directory"}:  # the job has removed it meanwhile
                return False
            case {"trouble": str(trouble)}:
                self.report.failed[_local(destination.folder, entry.path)] = trouble
                return False
            case _:
                raise Invalid("the node's answer about a file cannot be read")
        with destination.receiving(entry.path, file) as arrival:
            digest = arrival.write(pipe.receive_pieces(file.size - file.start))
            if pipe.receive() != digest:
                destination.drop(entry.path)
                return True
            self._note(destination, entry, destination.keep(entry.path, digest, was))
        return False

    def _note(self, destination: FetchFolder, entry: Written, is_written: bool) -> None:
        name = _local(destination.folder, entry.path)
        if is_written:
            self.report.written[name] = entry.size
            self._on_written(name)
        else:
            self.report.conflicts[name] = None


def _from_top(path: str, source: dict[str, Any]) -> str:
    """Returns a path that starts in the job's directory as one from the top of its tree."""
    copy, original = wire_to_os(source["copy"]), wire_to_os(source["original"])
    whole = os.path.normpath(os.path.join(wire_to_os(source["cwd"]), path))
    for top in (copy, original) if os.path.isabs(path) else (copy,):
        if is_within(whole, top):
            return os.path.relpath(whole, top)
    raise Invalid(f"the path {shown(path)} leaves the snapshot")


def _is_meant(path: str, pattern: str) -> bool:
    if pattern == "." or is_within(path, pattern):
        return True
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


def _local(folder: str, path: str) -> str:
    """Returns the name by which a file is shown: the shortest, unless the folder's is absolute."""
    whole = os.path.join(folder, path)
    return os.path.normpath(whole) if os.path.isabs(folder) else os.path.relpath(whole)
