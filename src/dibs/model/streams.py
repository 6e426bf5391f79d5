"""Streams: ordered, two-way, flow-controlled pipes of frames, and the requests that open them."""

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from dibs.model.frames import Frame


class StreamClosed(BrokenPipeError):
    """The other end of a stream has gone, so nothing more can be sent."""


class Stream(Protocol):
    """One end of a stream. One task may send while another receives."""

    async def send(self, frame: Frame) -> None:
        """Sends a frame, waiting for room. Raises `StreamClosed` once the other end has gone."""

    async def receive(self) -> Frame | None:
        """Returns the next frame, or None at the end. Raises the error that the other end met."""

    def close(self) -> None:
        """Ends the stream both ways. What was sent before still arrives."""


class StreamKind(Struct, frozen=True, tag_field="kind", tag=str.lower, forbid_unknown_fields=True):
    """The base of a request for a stream. Its `kind` is the name of its class, in lower case."""


class Forward(StreamKind, frozen=True):
    """One TCP connection to a port that the replica listens on."""

    port: Annotated[int, Meta(ge=1, le=65535)] | None = None  # None for the one that `port` gave it
    # The connections that share this belong to one forward, which is audited once.
    session: Annotated[str, Meta(max_length=64)] | None = None


# What a client may ask for. `control/services/streams/service.py` has a handler for each.
ClientRequest = Forward
# What the server may ask of a back end. `node/streams/handlers.py` has a handler for each.
# A field that only the server may fill in, such as an account, needs a kind that is only here.
StreamRequest = Forward


class StreamOpening(Struct, frozen=True, forbid_unknown_fields=True):
    """A client's first message, as JSON."""

    request: ClientRequest
    job: str | None = None  # an id, the start of one, or a name
    rank: int = 0
