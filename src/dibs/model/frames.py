"""The frames that a stream carries. The client imports this, so it uses only the standard library.

On a WebSocket, a frame is one binary message: its channel's byte, and then its data.
"""

import json
from enum import IntEnum
from typing import Any, NamedTuple

from dibs.model.errors import Malformed, TooLarge

STREAM_PATH = "/api/v1/stream"
MAX_FRAME_BYTES = 256 * 1024
KEEPALIVE_SECONDS = 20.0


class Channel(IntEnum):
    INPUT = 0  # bytes from the end that opened the stream
    OUTPUT = 1  # bytes to it
    STDERR = 2
    EOF = 3  # the sender has no more bytes, and still receives
    RESIZE = 4
    CONTROL = 5  # JSON, whose meaning is up to the kind of stream
    # Only the server's route sends the rest, and no handler sees them.
    OPENED = 6  # JSON: the stream is admitted
    ERROR = 7  # JSON with `code` and `detail`; it is the last frame
    KEEPALIVE = 8


class Frame(NamedTuple):
    channel: Channel
    data: bytes = b""

    def json(self) -> Any:
        try:
            return json.loads(self.data)
        except (ValueError, RecursionError):
            raise Malformed(f"a frame on the channel {self.channel.name} is not JSON") from None

    def encode(self) -> bytes:
        return bytes([self.channel]) + self.data


def json_frame(content: object, channel: Channel = Channel.CONTROL) -> Frame:
    return Frame(channel, json.dumps(content).encode())


def check_size(frame: Frame) -> Frame:
    if len(frame.data) > MAX_FRAME_BYTES:
        raise TooLarge(f"a frame holds at most {MAX_FRAME_BYTES} bytes, not {len(frame.data)}")
    return frame


def handler_frame(channel: int, data: bytes) -> Frame:
    """Returns a frame that came from another process, if it is one that a handler may be given."""
    if not 0 <= channel <= Channel.CONTROL:
        raise Malformed(f"nothing may be sent on the channel {channel}")
    return check_size(Frame(Channel(channel), data))
