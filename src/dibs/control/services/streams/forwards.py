"""Admits each connection of a forward, and audits the forward once."""

import asyncio

from dibs.control.services.streams.call import StreamCall
from dibs.model.errors import Invalid
from dibs.model.streams import Forward

_MOST_REMEMBERED = 1000


class Forwards:
    def __init__(self) -> None:
        self._audited: dict[object, None] = {}  # the one that was used last comes last
        self._auditing = asyncio.Lock()

    async def serve(self, call: StreamCall, request: Forward) -> None:
        ref = call.running_replica()
        port = request.port or call.job.attempts[-1].parts[ref.rank].job_port
        if port is None:
            raise Invalid(f"job {ref.job_id} was not given a port by --port, so name one")
        key = call.caller.id, ref.handle, port, request.session
        if key not in self._audited or request.session is None:
            async with self._auditing:  # a browser's first connections come together
                if key not in self._audited or request.session is None:
                    await call.audit("job.forward", f"port {port} on {ref.node}")
                    self._audited[key] = None
        self._audited[key] = self._audited.pop(key)
        if len(self._audited) > _MOST_REMEMBERED:
            del self._audited[next(iter(self._audited))]
        await call.relay(ref, Forward(port, request.probe))
