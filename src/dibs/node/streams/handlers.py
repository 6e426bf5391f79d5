"""Gives each kind of stream to its handler, on the server's machine and on workers alike.

A handler's stream is closed when it returns, and a `DibsError` that it raises reaches the client.
It is cancelled when the client loses its rights, or soon after the client has gone.
"""

from dibs.model.backend_messages import AttemptRef
from dibs.model.streams import Attach, Exec, Forward, Stream, StreamRequest
from dibs.node.streams.context import NodeContext
from dibs.node.streams.forward import serve_forward
from dibs.node.streams.keeper_link import serve_attach, serve_exec


async def serve_on_node(
    node: NodeContext, ref: AttemptRef, request: StreamRequest, stream: Stream
) -> None:
    """Serves a stream. On a worker, only the `handle` of `ref` is as the server knows it."""
    match request:
        case Attach():
            await serve_attach(node, ref, request, stream)
        case Exec():
            await serve_exec(node, ref, request, stream)
        case Forward():
            await serve_forward(node, ref, request, stream)
