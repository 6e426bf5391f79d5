"""Sends a worker what it lacks of the snapshot that a launch needs."""

from contextlib import suppress
from functools import partial
from typing import Any

from dibs.backends.protocol import Backend
from dibs.model.backend_messages import Launch
from dibs.model.errors import DibsError
from dibs.model.frames import Channel, Frame
from dibs.model.streams import SnapshotTask, StreamClosed
from dibs.node.streams.plumbing import opened, relay
from dibs.snapshots.pipe import packed


async def deliver(server: Backend[Any], workers: Backend[Any], launch: Launch, limit: int) -> None:
    """Connects the server's store to the worker's. The worker reports whatever goes wrong."""
    ref, tree = launch.ref, launch.tree
    assert tree is not None
    receiving = SnapshotTask("receive", tree.user_id, digest=tree.digest, limit=limit)
    sending = SnapshotTask("send", tree.user_id, digest=tree.digest)
    with suppress(DibsError, StreamClosed):
        async with opened(partial(workers.serve_stream, ref, receiving)) as worker:
            if (first := await worker.receive()) is None:
                return
            if first.data == packed(True):  # it has it all, as for most jobs of a sweep
                await worker.send(Frame(Channel.EOF))
                while await worker.receive():
                    pass
                return
            async with opened(partial(server.serve_stream, ref, sending)) as store:
                await store.send(first)
                await relay(store, worker)
