"""Streams: ordered, two-way, flow-controlled pipes of frames, and the requests that open them."""

from typing import Annotated, Literal, Protocol

from msgspec import DecodeError, Meta, Struct, json

from dibs.model.errors import Malformed
from dibs.model.frames import Frame
from dibs.model.options import MOST_TERMINAL_CELLS
from dibs.model.snapshots import TreeOrder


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
    probe: bool = False  # only find out whether it listens: a debugger may take one connection
    # The connections that share this belong to one forward, which is audited once.
    session: Annotated[str, Meta(max_length=64)] | None = None


_Cells = Annotated[int, Meta(ge=1, le=MOST_TERMINAL_CELLS)]
TerminalSize = tuple[_Cells, _Cells]  # rows and columns, which is also the JSON of a RESIZE


class Attach(StreamKind, frozen=True):
    """The terminal of an interactive job or, if it has none, its input.

    The client sends INPUT, RESIZE and, to a job without a terminal, EOF. The end of the stream is
    never the end of the input. The node sends a terminal's OUTPUT, and these CONTROLs:

    - `input_offset`, `idle_timeout`: first of all. So many bytes from `source` have reached the
      job, and the client goes on from there. Null says that the node keeps no count.
    - `input_taken`: that count, each time that it has grown by 128 KiB. The client waits for this
      unless the count was null.
    - `input_ended`: the job has had its end of file.
    - `output_offset`, `replay_bytes`, `modes`: the OUTPUT that follows begins at this offset of the
      log, and so many bytes of it are old. A fresh terminal needs `modes` written to it first.
      Without an offset, the client fills in nothing from the log.
    """

    source: Annotated[str, Meta(max_length=64)]  # the same each time that one client reconnects
    size: TerminalSize | None = None
    offset: Annotated[int, Meta(ge=0)] | None = None  # of the output wanted; None for the screen


class Exec(StreamKind, frozen=True):
    """A command beside a replica, which ends with the stream.

    The client sends INPUT, RESIZE and EOF. The node sends OUTPUT, STDERR if there is no terminal,
    and last a CONTROL with `exit_code` or `signal`, and perhaps an `error` to show. `WrongState`
    means that nothing has started, so the client may ask again.
    """

    command: list[str]
    shell: bool = False  # it is `sh -c LINE`, for bash if the node has that
    env: dict[str, str] = {}  # on top of the job's
    input: bool = False  # without this or a terminal, it reads /dev/null
    size: TerminalSize | None = None  # of its terminal, if it is to have one


def size_in(frame: Frame) -> tuple[int, int]:
    """Returns the rows and columns that a RESIZE states."""
    try:
        size: tuple[int, int] = json.decode(frame.data, type=TerminalSize)
    except DecodeError:
        raise Malformed("a RESIZE holds rows and columns, like [24, 80]") from None
    return size


class Upload(StreamKind, frozen=True):
    """A snapshot for the caller's store on the server. It needs no job."""

    digest: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Fetch(StreamKind, frozen=True):
    """What a job with a snapshot has written in one of its trees."""

    # A gang has a tree on each node. The stream of the first, which needs no name, names the rest.
    folder: str | None = None


class SnapshotTask(StreamKind, frozen=True):
    """Work on a node's store of snapshots, or on one of its trees."""

    do: Literal[
        "receive", "send", "sweep", "measure", "build", "locate", "survey", "fetch", "remove"
    ]
    user_id: int = 0
    tree: TreeOrder | None = None
    digest: str = ""
    limit: int = 0  # the most bytes that the user's store may take
    in_use: dict[int, list[str]] = {}  # the snapshots of unfinished jobs, by user
    umask: int = 0o077


# What a client may ask for. `control/services/streams/service.py` has a handler for each.
ClientRequest = Attach | Exec | Forward | Upload | Fetch
# What the server may ask of a back end. `node/streams/handlers.py` has a handler for each.
# A field that only the server may fill in, such as an account, needs a kind that is only here.
StreamRequest = Attach | Exec | Forward | SnapshotTask


class StreamOpening(Struct, frozen=True, forbid_unknown_fields=True):
    """A client's first message, as JSON."""

    request: ClientRequest
    job: str | None = None  # an id, the start of one, or a name
    rank: int = 0
