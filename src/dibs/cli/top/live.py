"""Keeps the screen up to date. A thread asks the server, so keys work while that hangs."""

import threading
import time
from collections.abc import Callable
from typing import Any

from dibs.cli.output import cut, styled
from dibs.cli.top import layout
from dibs.cli.top.data import TopData, fetch_data
from dibs.cli.top.terminal import Terminal
from dibs.client.connection import Connection
from dibs.model.errors import DibsError, Unavailable

_PATIENCE_SECONDS = 10.0
# After a slow fetch, the next one waits this many times as long as that took.
_REST_FACTOR = 4
_PAGES = [None, *layout.PAGES]  # None is the overview
_FAR = 10**9


class _Feed:
    def __init__(self, connection: Connection, first: TopData) -> None:
        self._connection = connection
        self.data, self.taken_at = first, time.strftime("%H:%M:%S")
        self.trouble: Exception | None = None

    def run(self, interval: float, changed: Callable[[], None]) -> None:
        took = 0.0
        while True:
            time.sleep(max(interval, took * _REST_FACTOR))
            began, took = time.monotonic(), 0.0
            try:
                self.data = fetch_data(self._get, self.data.idle_after)
            except Exception as error:
                self.trouble = error
            else:
                self.trouble, self.taken_at = None, time.strftime("%H:%M:%S")
                took = time.monotonic() - began
            changed()

    def _get(self, path: str, **query: object) -> Any:
        return self._connection.get_once(path, _PATIENCE_SECONDS, **query)


class _View:
    def __init__(self) -> None:
        self._page, self._first, self._shown = 0, 0, 1

    def press(self, key: str) -> None:
        if turn := {"\t": 1, "[C": 1, "[Z": -1, "[D": -1}.get(key):
            self._page, self._first = (self._page + turn) % len(_PAGES), 0
        steps = {"[A": -1, "k": -1, "[B": 1, "j": 1, "[5~": -self._shown, "[6~": self._shown}
        steps |= {" ": self._shown, "[H": -_FAR, "[1~": -_FAR, "[F": _FAR, "[4~": _FAR}
        self._first = max(0, self._first + steps.get(key, 0))

    def frame(self, feed: _Feed, width: int, height: int) -> list[str]:
        data, trouble = feed.data, feed.trouble
        head = [layout.summary(data, width)]
        if trouble:
            what = "The server is away" if isinstance(trouble, Unavailable) else "Refused"
            banner = f"{what}, so this is from {feed.taken_at}: {trouble}"
            head.insert(0, styled(cut(banner, width), "yellow", bold=True))
        room = max(0, height - len(head) - 1)
        if name := _PAGES[self._page]:
            body, rows = layout.page(data, name, self._first, width, room)
            self._first, self._shown = rows.start, len(rows)
        else:
            body = layout.overview(data, width, room)
        following = _PAGES[(self._page + 1) % len(_PAGES)] or "overview"
        keys = f"q: quit  Tab: {following}" + ("  Up, Down: scroll" if name else "")
        foot = styled(cut(f"{keys}  {feed.taken_at}", width), "bright_black")
        return [*head, *(body + [""] * room)[:room], foot][:height]


def watch(connection: Connection, first: TopData, interval: float) -> None:
    feed, view = _Feed(connection, first), _View()
    with Terminal() as terminal:
        threading.Thread(target=feed.run, args=(interval, terminal.wake), daemon=True).start()
        while True:
            if (trouble := feed.trouble) and not isinstance(trouble, DibsError):
                raise trouble
            terminal.draw(view.frame(feed, *terminal.size))
            for key in terminal.wait():
                if key in ("q", "Q"):
                    return
                view.press(key)
