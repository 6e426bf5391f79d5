"""A worker's connection. As on TCP, frames keep their order, and a loss is the end of the link."""

import asyncio
from types import SimpleNamespace

from msgspec import msgpack

from dibs.model import worker_protocol

# The protocol says that each of the others can come again, and these only with a new connection.
_OF_STREAMS = (
    worker_protocol.StreamOpen,
    worker_protocol.StreamData,
    worker_protocol.StreamCredit,
    worker_protocol.StreamEnd,
)
_SENT_ONCE = (worker_protocol.Hello, worker_protocol.Welcome, worker_protocol.Start, *_OF_STREAMS)
_CHATTER = (
    *_OF_STREAMS,
    worker_protocol.Heartbeat,
    worker_protocol.Heard,
    worker_protocol.Output,
    worker_protocol.Stored,
)
_decode = msgpack.Decoder(worker_protocol.FromWorker | worker_protocol.ToWorker).decode


class End:
    """One side of a connection, with as much of websockets' interface as the agent uses."""

    local_address, remote_address = ("worker", 0), ("server", 0)

    def __init__(self, world, process, worker):
        self._world, self._process, self._worker = world, process, worker
        self.peer, self.transport = None, SimpleNamespace(abort=self.close)
        self._inbox, self._last_arrival = asyncio.Queue(), 0.0
        self._open, self.black_hole = True, False
        process.when_killed.append(self.close)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.close()

    async def send(self, frame):
        world, message = self._world, _decode(frame)
        if not self._open:
            raise ConnectionResetError("the connection is closed")
        world.judge.frame_sent(self._worker, message)
        if not isinstance(message, _CHATTER):
            world.timeline.tell(f"{self._worker.name}'s link: {type(message).__name__}")
        if world.strikes("lost message"):
            world.timeline.tell(f"{self._worker.name}'s link breaks")
            self.cut()
        self._carry(frame)
        if not isinstance(message, _SENT_ONCE) and world.strikes("repeated message"):
            self._carry(frame)

    async def receive(self):
        return await self._inbox.get()

    async def recv(self, decode):
        if (frame := await self._inbox.get()) is None:
            raise ConnectionResetError("the connection is closed")
        return frame

    def close(self):
        if self._open:
            self._open = False
            self._carry(None)

    def cut(self):
        """Nothing more gets through. Either side may hear of that, or never."""
        for end in (self, self.peer):
            end.black_hole = True
            if self._world.chance.random() < 0.6:
                end._process.call_later(self._world.chance.random(), end._inbox.put_nowait, None)

    def _carry(self, frame):
        world = self._world
        if not self.black_hole:
            delay = world.chance.uniform(0.2, 6) if world.strikes("late message") else 0.002
            sent = max(world.timeline.now, self._worker.cut_off_until)
            self._last_arrival = max(self._last_arrival, sent + delay)
            self.peer._process.call_at(self._last_arrival, self.peer._inbox.put_nowait, frame)


async def dial(server, token, patience):
    """Stands in for `dibs.worker.agent.dial`."""
    agent = asyncio.get_running_loop()
    worker, world = agent.machine, agent.machine.world
    if world.timeline.now < worker.cut_off_until:
        await asyncio.sleep(max(patience, 1.0))
        raise TimeoutError
    if (service := world.server.service) is None:
        raise ConnectionRefusedError("nothing listens")
    near, far = End(world, agent, worker), End(world, world.server.program, worker)
    near.peer, far.peer, worker.link = far, near, near

    async def serve():
        try:
            await service.serve_worker(worker.id, "server", far.receive, far.send)
        finally:
            far.close()

    world.server.program.create_task(serve())
    return near
