"""Finds the files of a git work tree that changed between a job's submission and its start.

It goes by the files' own times, so that submitting costs nothing.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from dibs import accounts
from dibs.model.backend_messages import TreeCheck, TreeChecked
from dibs.model.errors import Invalid
from dibs.model.text import bytes_to_wire, wire_to_bytes, wire_to_os

# The jobs that start within this time share one look at their tree.
_PAUSE_SECONDS = 1.0
# Untracked files count only if they match these, since the rest are most likely results.
_UNTRACKED_CODE = ("*.py", "*.sh")

_Tree = tuple[str, str, str | None]


class TreeChecker:
    def __init__(self, report: Callable[[TreeChecked], None]) -> None:
        self._report = report
        self._due: dict[_Tree, list[TreeCheck]] = {}
        self._task: asyncio.Task[None] | None = None

    def check(self, check: TreeCheck) -> None:
        self._due.setdefault((check.root, check.commit, check.account), []).append(check)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_due_checks())

    async def _run_due_checks(self) -> None:
        while self._due:
            due, self._due = self._due, {}
            for checks in due.values():
                for result in await asyncio.to_thread(_run_checks, checks):
                    self._report(result)
            await asyncio.sleep(_PAUSE_SECONDS)


def _run_checks(checks: list[TreeCheck]) -> list[TreeChecked]:
    root, since = wire_to_bytes(checks[0].root), min(check.since for check in checks)
    if (names := _code_files(checks[0])) is None:
        return [TreeChecked(check.job_id, None) for check in checks]
    times = ((name, _changed_at(os.path.join(root, name))) for name in names)
    recent = [(bytes_to_wire(name), at) for name, at in times if at > since]
    return [
        TreeChecked(c.job_id, tuple(name for name, at in recent if c.since < at <= c.until))
        for c in checks
    ]


def _code_files(check: TreeCheck) -> list[bytes] | None:
    try:
        account = accounts.look_up(check.account) if check.account else None
    except Invalid:
        return None
    root = wire_to_os(check.root)
    git = ("git", "-C", root, "-c", "core.fsmonitor=false", "ls-files", "-z")
    tracked = accounts.output_of((*git, "--cached", f"--with-tree={check.commit}"), account)
    if tracked is None:
        return None
    others = accounts.output_of((*git, "--others", "--exclude-standard", *_UNTRACKED_CODE), account)
    return sorted(set((tracked + (others or b"")).split(b"\0")) - {b""})


def _changed_at(path: bytes) -> float:
    """Returns when a file last changed or, if it is gone, when its nearest folder did."""
    while path != b"/":
        with suppress(OSError):
            return os.lstat(path).st_ctime
        path = os.path.dirname(path)
    return 0.0
