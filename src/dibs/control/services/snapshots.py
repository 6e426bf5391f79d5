"""Looks after the files that jobs with a snapshot leave on nodes, and the stores of snapshots."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from dibs.control.jobs import results
from dibs.control.loop.runner import ControlLoop
from dibs.control.state.trees import snapshots_in_use
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import DibsError, Unavailable
from dibs.model.frames import MAX_FRAME_BYTES, Channel, Frame
from dibs.model.node import Place
from dibs.model.people import Level, User
from dibs.model.snapshots import HeldTree, TreeSurvey
from dibs.model.streams import SnapshotTask, StreamClosed
from dibs.node.streams.plumbing import opened
from dibs.snapshots.pipe import unpacked

log = logging.getLogger(__name__)

_HERE = AttemptRef("", 0, "")
_HOUR = 3600.0
_RETRY_SECONDS = 1.0  # for a tree whose node is away
_AFTER_ERROR_SECONDS = 60.0


class KeptFiles(NamedTuple):
    trees: list[HeldTree]
    stored: int  # the bytes of snapshots in the server's store


class SnapshotUpkeep:
    """Has each tree surveyed after its attempt and removed once it is spent, and stores swept."""

    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._wake = asyncio.Event()
        self._busy: dict[str, asyncio.Task[None]] = {}  # by folder
        self._changed_while_busy: set[str] = set()  # folders
        # The folders to look at again, as when a node is out of reach. Were their whole lines
        # looked at, the end of the work on one tree would begin it anew, without a pause.
        self._again: set[str] = set()
        loop.after_turn.append(self._wake_if_due)

    async def kept(self, caller: User, all_users: bool) -> KeptFiles:
        """Returns what is kept for the caller or, if they are an admin and ask, for everyone."""
        state = self._loop.state
        everyone = all_users and caller.level is Level.ADMIN
        users = {user.id for user in state.directory.everyone()} if everyone else {caller.id}
        trees = [t for t in state.trees.held.values() if t.order.user_id in users]
        sizes = await self._ask(_HERE, SnapshotTask("measure", in_use={u: [] for u in users}))
        return KeptFiles([tree for tree in trees if not tree.is_shared], sum(sizes))

    async def keep(self) -> None:
        await asyncio.gather(self._keep_settling(), self._keep_sweeping())

    def _wake_if_due(self, state: StateView) -> None:
        if state.trees.unsettled:
            self._wake.set()

    async def _keep_settling(self) -> None:
        while True:
            with suppress(Unavailable):
                state = self._loop.state
                lines, held = self._loop.take_unsettled_lines(), state.trees.held
                changed = {t.order.folder for line in lines for t in state.trees.in_line(line)}
                folders, self._again = self._again | changed, set()
                for tree in [held[folder] for folder in sorted(folders) if folder in held]:
                    self._begin_settling(state, tree)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _RETRY_SECONDS if self._again else None)
            self._wake.clear()

    def _begin_settling(self, state: StateView, tree: HeldTree) -> None:
        worker = state.workers.get(tree.worker_id or "")
        is_orphan = bool(tree.worker_id) and (worker is None or worker.node is None)
        is_due = tree.survey is None or results.is_spent(state, tree)
        is_awaited = bool(worker and worker.spent)
        if not (is_due or is_awaited or (is_orphan and not tree.is_shared)):
            return
        if tree.path and state.trees.is_running(tree):
            return
        ref, folder = state.trees.route_to(tree), tree.order.folder
        if folder in self._busy:
            self._changed_while_busy.add(folder)
        elif ref or is_orphan or tree.is_shared:
            self._busy[folder] = asyncio.create_task(self._settle(tree, None if is_orphan else ref))
        else:
            self._again.add(tree.order.folder)

    async def _settle(self, tree: HeldTree, ref: AttemptRef | None) -> None:
        """Takes a tree one step on. Without `ref` there is no node to ask."""
        loop, order = self._loop, tree.order
        try:
            if ref is None:
                await loop.do(partial(results.forget, folder=order.folder))
            elif loop.state.trees.is_running(tree):
                found = await self._ask(ref, SnapshotTask("locate", order.user_id, order))
                place = msgspec.convert(found, TreeSurvey)
                await loop.do(partial(results.note_place, folder=order.folder, place=place))
            elif tree.survey is None and not tree.discarded:
                found = await self._ask(ref, SnapshotTask("survey", order.user_id, order))
                survey = msgspec.convert(found, TreeSurvey)
                await loop.do(partial(results.note_survey, surveyed=tree, survey=survey))
            elif results.is_spent(loop.state, tree) and await loop.do(
                partial(results.condemn, folder=order.folder)
            ):
                await self._ask(ref, SnapshotTask("remove", order.user_id, order))
                await loop.do(partial(results.forget, folder=order.folder))
            if (worker := loop.state.workers.get(tree.worker_id or "")) and worker.spent:
                await loop.do(partial(results.review_worker, worker_id=worker.id))
        except (DibsError, StreamClosed, msgspec.ValidationError) as error:
            is_passing = isinstance(error, Unavailable | StreamClosed)
            if not is_passing:
                log.warning(
                    "job %s: cannot tidy its files on %s: %s", tree.job_id, tree.node, error
                )
            await asyncio.sleep(_RETRY_SECONDS if is_passing else _AFTER_ERROR_SECONDS)
            self._again.add(tree.order.folder)
        finally:
            del self._busy[order.folder]
            if order.folder in self._changed_while_busy:
                self._changed_while_busy.remove(order.folder)
                self._again.add(tree.order.folder)
            self._wake.set()

    async def _keep_sweeping(self) -> None:
        while True:
            with suppress(Unavailable):
                state = self._loop.state
                self._again.update(state.trees.held)
                self._wake.set()
                task = SnapshotTask("sweep", in_use=snapshots_in_use(state))
                names = [worker.name for worker in state.workers.values()]
                refs = [AttemptRef("", 0, "", place=Place.WORKER, node=name) for name in names]
                # A server that has never had a snapshot need not load the code for them.
                if self._loop.backends.files.has_content():
                    for ref in (_HERE, *refs):
                        with suppress(DibsError, StreamClosed):
                            await self._ask(ref, task)
            await asyncio.sleep(_HOUR)

    async def _ask(self, ref: AttemptRef, task: SnapshotTask) -> Any:
        """Has a node do a task whose answer is one short message."""
        backend, answer = self._loop.backends.at(ref.place), b""
        async with opened(partial(backend.serve_stream, ref, task)) as stream:
            with suppress(StreamClosed):  # its error is received next
                await stream.send(Frame(Channel.EOF))
            while len(answer) < MAX_FRAME_BYTES and (frame := await stream.receive()):
                answer += frame.data
        return unpacked(answer)
