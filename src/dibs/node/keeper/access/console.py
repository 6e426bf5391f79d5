"""An interactive job's input and screen, and the clients that are attached to them."""

import json
import math
import select
import time
from collections.abc import Callable
from typing import Any

from dibs.node.keeper.access import wire
from dibs.node.keeper.access.job_input import JobInput
from dibs.node.keeper.access.scrollback import Scrollback
from dibs.node.keeper.access.wire import Caller

_MOST_CLIENTS, _MOST_SOURCES = 32, 256


class _Client:
    def __init__(self, caller: Caller, source: str, taken: int) -> None:
        self.caller, self.source = caller, source
        self.input = b""  # that the job has had no room for
        self.acknowledged = taken
        self.offset = 0  # of the next output for it
        self.size: tuple[int, int] | None = None


class Console:
    """It never waits for a client: one that falls too far behind is moved on to the present."""

    def __init__(
        self,
        job_input: JobInput,
        offset: int,
        idle_timeout: float | None,
        on_end: Callable[[], None],
    ) -> None:
        """`offset` is the log's size. `on_end` is called when the job is given its end of file."""
        self.input, self._idle_timeout, self._on_end = job_input, idle_timeout, on_end
        self._screen = Scrollback(offset)
        self._clients: list[_Client] = []
        self._left_at = -math.inf
        self._taken: dict[str, int] = {}  # bytes of input, by their source
        self._true_size: tuple[float, tuple[int, int]] | None = None  # and when it is due

    @property
    def attached_at(self) -> float:
        """The last time at which a client was attached."""
        return time.monotonic() if self._clients else self._left_at

    def attach(self, caller: Caller, request: dict[str, Any]) -> None:
        source, is_terminal = request["source"], self.input.is_terminal
        for earlier in [client for client in self._clients if client.source == source]:
            self._drop(earlier)  # its link was cut, and the server has yet to notice
        is_fed = self._clients or self.input.has_ended or any(self._taken.values())
        if is_fed and not (is_terminal or source in self._taken):
            return caller.refuse("its input comes from another command, and cannot be added to")
        if len(self._clients) >= _MOST_CLIENTS:
            return caller.refuse(f"{_MOST_CLIENTS} clients are attached to it already")
        if not (is_terminal or source in self._taken):
            self._taken.clear()  # or an earlier client, which had given nothing, could come back
        taken = self._taken[source] = self._taken.pop(source, 0)
        unused = self._taken.keys() - {source, *(client.source for client in self._clients)}
        if len(self._taken) > _MOST_SOURCES:
            del self._taken[next(each for each in self._taken if each in unused)]
        self._clients.append(client := _Client(caller, source, taken))
        caller.tell(input_offset=taken, idle_timeout=self._idle_timeout)
        if is_terminal:
            if size := request.get("size"):
                self._resize(client, size)
            self._replay(client, request.get("offset"))
            self._send_output(client)
        return self._take_input(client)

    def show(self, output: bytes) -> None:
        self._screen.add(output)
        for client in self._clients:
            self._send_output(client)

    def events(self) -> dict[int, int]:
        wanted = {each.caller.fd: each.caller.events(not each.input) for each in self._clients}
        if any(client.input for client in self._clients) and not self.input.has_ended:
            wanted[self.input.ours] = select.POLLOUT
        return wanted

    def seconds_to_next_step(self) -> float:
        return self._true_size[0] - time.monotonic() if self._true_size else math.inf

    def serve(self, ready: dict[int, int]) -> None:
        if self._true_size and self.seconds_to_next_step() <= 0:
            self.input.resize(*self._true_size[1])
            self._true_size = None
        for client in list(self._clients):
            client.caller.serve(ready.get(client.caller.fd, 0))
            self._take_input(client)
            self._send_output(client)
            if client.caller.is_gone:
                self._drop(client)

    def close(self) -> None:
        for client in list(self._clients):
            self._drop(client)
        self.input.close()

    def _replay(self, client: _Client, offset: int | None) -> None:
        """Has a client go on from `offset` if that is still kept, or else see the recent screen."""
        screen, modes = self._screen, b""
        if offset is None or not screen.start <= offset <= screen.end:
            offset = screen.start_of_screen()
            modes = screen.modes_at(offset).to_set()
            if screen.modes_at(screen.end).is_full_screen:
                self._ask_for_redraw()
        client.offset = offset
        client.caller.tell(
            output_offset=offset, replay_bytes=screen.end - offset, modes=modes.decode()
        )

    def _ask_for_redraw(self) -> None:
        if self._true_size is None:
            rows, columns = self.input.size
            self._true_size = time.monotonic() + wire.REDRAW_SECONDS, (rows, columns)
            self.input.resize(rows, columns - 1 or 2)

    def _send_output(self, client: _Client) -> None:
        caller = client.caller
        while client.offset < self._screen.end and not (caller.is_backed_up or caller.is_gone):
            if client.offset < self._screen.start:
                self._replay(client, None)
            piece = self._screen.read(client.offset, wire.PIECE_BYTES)
            client.offset += len(piece)
            caller.send(wire.OUTPUT, piece)

    def _take_input(self, client: _Client) -> None:
        """Passes a client's frames on, until the job has no room for more."""
        frames = client.caller.frames()
        while self._write_input(client) and (frame := next(frames, None)):
            kind, payload = frame
            if kind == wire.INPUT:
                client.input = payload
                if client.size and len(self._clients) > 1:  # the size is that of whoever types
                    self._resize(client, client.size)
            elif kind == wire.RESIZE:
                self._resize(client, json.loads(payload))
            elif kind == wire.END_OF_INPUT and not self.input.is_terminal:
                self.input.end()
                self._on_end()
                client.caller.tell(input_ended=True)

    def _write_input(self, client: _Client) -> bool:
        """Writes what the job has room for. Returns whether that was all."""
        if client.input:
            written = self.input.write(client.input)
            client.input = client.input[written:]
            taken = self._taken[client.source] = self._taken[client.source] + written
            if taken - client.acknowledged >= wire.ACKNOWLEDGED_BYTES:
                client.acknowledged = taken
                client.caller.tell(input_taken=taken)
        return not client.input

    def _resize(self, client: _Client, size: tuple[int, int]) -> None:
        rows, columns = size
        client.size = rows, columns
        if self._true_size:
            self._true_size = self._true_size[0], client.size
        else:
            self.input.resize(rows, columns)

    def _drop(self, client: _Client) -> None:
        self._clients.remove(client)
        client.caller.close()
        self._left_at = time.monotonic()
