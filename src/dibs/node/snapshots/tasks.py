"""Runs each task on snapshots' files in a helper process, and readies a launch's tree."""

import asyncio
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

import dibs
from dibs.model.backend_messages import AttemptRef, Launch
from dibs.model.errors import DibsError, Unavailable
from dibs.model.frames import MAX_FRAME_BYTES, Channel, Frame
from dibs.model.streams import SnapshotTask, Stream
from dibs.model.text import os_to_wire
from dibs.node.job_files import JobFiles
from dibs.node.snapshots.relocation import in_tree
from dibs.node.streams.plumbing import cancel_all
from dibs.snapshots.pipe import TransferCut, packed, unpacked

_BOOT = "import sys; sys.path.append(sys.argv[1]); import dibs.node.snapshots.helper as h; h.main()"
# How many helpers of one kind a user may have at once. Further tasks wait their turn.
_AT_ONCE = 4
_DELIVERY_BEGINS_SECONDS = 30.0
_STOP_SECONDS = 5.0


class SnapshotTasks:
    def __init__(self, files: JobFiles) -> None:
        self._files = files
        self._turns = defaultdict[object, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))
        # A sweep's jobs get their files one after another, so that all but the first find them.
        self._deliveries = defaultdict[int, asyncio.Lock](asyncio.Lock)
        # For each launch that awaits its files, by handle: what came of their delivery.
        self._awaited: dict[str, asyncio.Future[asyncio.Future[DibsError | None]]] = {}

    async def serve(self, ref: AttemptRef, task: SnapshotTask, stream: Stream) -> None:
        """Connects a stream to the helper that does its task."""
        begun = self._awaited.get(ref.handle) if task.do == "receive" else None
        if begun is None or begun.done():
            if task.do != "sweep" or self._files.has_content():
                await self._relay(task, stream)
            return
        begun.set_result(outcome := asyncio.get_running_loop().create_future())
        error: DibsError | None = TransferCut("the connection to the server was lost")
        try:
            async with self._deliveries[task.user_id]:
                error = await self._relay(task, stream)
        finally:
            if not outcome.done():
                outcome.set_result(error)

    def prepare(self, launch: Launch) -> asyncio.Task[Launch]:
        """Makes or finds a launch's tree, and gives the launch that runs there.

        The task raises `Unavailable` if it is worth trying again, and else the cause.
        """
        if launch.tree and launch.tree.awaits_delivery:
            self._awaited[launch.ref.handle] = asyncio.get_running_loop().create_future()
        preparing = asyncio.create_task(self._prepare(launch))
        preparing.add_done_callback(lambda _: self._awaited.pop(launch.ref.handle, None))
        return preparing

    async def _prepare(self, launch: Launch) -> Launch:
        assert launch.tree is not None
        undelivered = None
        if begun := self._awaited.get(launch.ref.handle):
            try:
                outcome = await asyncio.wait_for(begun, _DELIVERY_BEGINS_SECONDS)
            except TimeoutError:
                raise TransferCut("its files did not come") from None
            if isinstance(undelivered := await outcome, Unavailable):
                raise undelivered
        task = SnapshotTask("build", launch.tree.user_id, launch.tree, umask=launch.options.umask)
        async with self._helper(task) as helper:
            answer, _ = await helper.communicate()
        try:
            built = unpacked(answer)
        except TransferCut:
            raise DibsError(
                "the process that makes its tree died; dibs's log may say why"
            ) from None
        except DibsError as error:  # a tree that an earlier attempt left needs no delivery
            raise undelivered or error from None
        if built["is_shared"]:
            return launch
        original = built["absent_original"]
        return in_tree(launch, os_to_wire(built["path"]), original and os_to_wire(original))

    async def _relay(self, task: SnapshotTask, stream: Stream) -> DibsError | None:
        """Passes bytes both ways until both ends are done. Returns the helper's error, if any."""

        async def feed(stdin: asyncio.StreamWriter) -> None:
            try:
                while (frame := await stream.receive()) and frame.channel is not Channel.EOF:
                    # What follows a refusal is dropped, so that its sender comes to read that.
                    with suppress(OSError, RuntimeError):
                        stdin.write(frame.data)
                        await stdin.drain()
            finally:
                stdin.close()

        async with self._helper(task) as helper:
            assert helper.stdin is not None
            assert helper.stdout is not None
            feeding, last = asyncio.create_task(feed(helper.stdin)), b""
            try:
                while output := await helper.stdout.read(MAX_FRAME_BYTES):
                    await stream.send(Frame(Channel.OUTPUT, last := output))
                await stream.send(Frame(Channel.EOF))
                await feeding
            finally:
                await cancel_all(feeding)
            has_failed = await helper.wait()
        return _error_in(last) if has_failed else None

    @asynccontextmanager
    async def _helper(self, task: SnapshotTask) -> AsyncIterator[asyncio.subprocess.Process]:
        for_other_account = bool(task.tree and task.tree.account is not None)
        order: dict[str, Any] = msgspec.to_builtins(task) | {
            "content": self._files.content_folder,
            "trees": self._files.trees_folder(for_other_account),
        }
        package_root = os.path.dirname(os.path.dirname(dibs.__file__))
        async with self._turns[task.do, task.user_id]:
            try:
                helper = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, package_root),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    limit=MAX_FRAME_BYTES,
                    cwd="/",
                    env={k: v for k, v in os.environ.items() if k in ("LD_LIBRARY_PATH", "PATH")},
                    start_new_session=True,
                )
            except OSError as error:
                raise Unavailable(f"cannot start a process: {error.strerror}") from None
            try:
                assert helper.stdin is not None
                helper.stdin.write(packed(order))
                yield helper
            finally:
                await _end(helper)


def _error_in(last_output: bytes) -> DibsError:
    """Returns the error that a helper wrote as it failed."""
    try:
        unpacked(last_output)
    except DibsError as error:
        return error
    return TransferCut("the transfer was cut off")


async def _end(helper: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError, TimeoutError):
        helper.terminate()
        # Its pipes are closed only once they have been read to their ends.
        await asyncio.wait_for(helper.communicate(), _STOP_SECONDS)
    with suppress(ProcessLookupError):
        helper.kill()
