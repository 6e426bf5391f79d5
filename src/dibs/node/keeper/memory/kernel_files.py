"""Reads the figures in /proc and in cgroups' folders. A file that cannot be read has none."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple


class MemoryCgroup(NamedTuple):
    folder: str
    mount: str  # the highest of its ancestors that is visible
    is_v1: bool

    def lineage(self) -> list[str]:
        """Returns its folder, and those of its ancestors."""
        folders = [self.folder]
        while len(folders[-1]) > len(self.mount):
            folders.append(os.path.dirname(folders[-1]))
        return folders


def read(path: str) -> bytes:
    chunks = []
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(fd, 16384):
                chunks.append(chunk)
        finally:
            os.close(fd)
    return b"".join(chunks)


def number_in(path: str) -> int | None:
    """Returns a file's one number, or None if it holds a word such as `max`."""
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def figure(text: bytes, *names: str) -> int:
    """Adds up the last numbers of the lines with those names, turning kB into bytes."""
    total, text = 0, b"\n" + text
    for name in names:
        if found := _line_named(name).search(text):
            total += int(found[1]) * (1024 if found[2] else 1)
    return total


@cache
def _line_named(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"\n%b:?(?:[ \t]+(\d+))+( kB)?" % name.encode())


def memory_cgroup() -> MemoryCgroup | None:
    """Returns the cgroup that this process's memory is charged to, if its folder is visible."""
    is_v1, path = memory_cgroup_name("self")
    for root, mount in _mounts(is_v1):
        below = os.path.relpath(path or "/", root)
        if path and not (path.startswith("/..") or below.startswith("..")):
            return MemoryCgroup(os.path.normpath(os.path.join(mount, below)), mount, is_v1)
    return None


def memory_cgroup_name(pid: int | str) -> tuple[bool, str]:
    """Returns whether a process's memory cgroup is of v1, and its path within its hierarchy."""
    rows = [row.split(":", 2) for row in os.fsdecode(read(f"/proc/{pid}/cgroup")).splitlines()]
    for _, controllers, path in rows:
        if "memory" in controllers.split(","):
            return True, path
    return False, next((path for number, _, path in rows if number == "0"), "")


@cache
def _mounts(of_v1: bool) -> list[tuple[str, str]]:
    """Returns each mount of the hierarchy, the latest first: its root cgroup, and its folder."""
    found = []
    for row in os.fsdecode(read("/proc/self/mountinfo")).splitlines():
        place, _, source = (part.split(" ") for part in row.partition(" - "))
        has_memory = source[0] == "cgroup" and "memory" in source[-1].split(",")
        if has_memory if of_v1 else source[0] == "cgroup2":
            found.append((place[3], place[4]))
    return found[::-1]
