"""Opens and shuts NVML, and hears of hardware errors in between.

NVML reports an Xid only to a process that has the card open, and a card that any process has open
cannot be reset or put into MIG mode. So between two surveys only the cards that are in use stay
open: those cannot be reset anyway.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pynvml

log = logging.getLogger(__name__)

# The Xids after which NVIDIA's catalogue asks for a reset or a reboot. A program's own bugs raise
# others, such as 13, 31, 43, 45 and 109, and leave the card sound.
_HARDWARE_XIDS = {
    46: "the GPU timed out",
    48: "a double-bit ECC error",
    62: "its microcontroller halted",
    64: "it could not remap bad memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its firmware timed out",
    120: "a firmware error",
    136: "a link failed to train",
    140: "an unrecovered ECC error",
    143: "it failed to initialise",
    155: "an NVLink error",
    156: "it retired a part",
    158: "a fatal timeout",
}
# Reading events needs a limit, since a card may raise errors as fast as they are read.
_MOST_EVENTS_AT_ONCE = 10_000


class NvmlSession:
    def __init__(self) -> None:
        self.xids: dict[str, str] = {}  # each card's latest hardware error, by its UUID
        self._flags: int | None = None  # what NVML was opened with; None while it is shut
        self._events: Any = None
        self._watched: Mapping[str, int] = {}  # NVML's index of each card, by its UUID
        self._unwatchable: set[str] = set()

    def open_all(self) -> None:
        """Makes every card reachable. Raises NVMLError if there is no working driver."""
        if self._flags == 0:
            self._read_events()
        else:
            self._shut()
            self._open(0)

    def keep_only(self, cards: Mapping[str, int], total: int) -> None:
        """Closes all of the `total` cards except `cards`, whose Xids it goes on receiving."""
        if cards and cards == self._watched and len(cards) == total and self._flags == 0:
            return
        # NVML cannot let go of one card, so it is shut and opened again.
        self._shut()
        self._watched = cards
        if cards:
            with suppress(pynvml.NVMLError):  # the next survey reports a driver that has gone
                self._open(0 if len(cards) == total else pynvml.NVML_INIT_FLAG_NO_ATTACH)

    def _open(self, flags: int) -> None:
        if flags:
            pynvml.nvmlInitWithFlags(flags)
        else:
            pynvml.nvmlInit()
        self._flags = flags
        for uuid, position in self._watched.items():
            try:
                self._events = self._events or pynvml.nvmlEventSetCreate()
                card = pynvml.nvmlDeviceGetHandleByIndex(position)
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(card, kind, self._events)
            except pynvml.NVMLError as error:
                if uuid not in self._unwatchable:
                    self._unwatchable.add(uuid)
                    log.warning("cannot watch %s for Xid errors: %s", uuid, error)

    def _shut(self) -> None:
        if self._events:
            self._read_events()
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        if self._flags is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._flags = self._events = None

    def _read_events(self) -> None:
        if not self._events:
            return
        for _ in range(_MOST_EVENTS_AT_ONCE):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # a timeout, once none is left
                return
            if meaning := _HARDWARE_XIDS.get(event.eventData):
                # The time tells this error from an earlier one that an admin has dismissed.
                when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
                with suppress(pynvml.NVMLError):  # the survey reports a card that does not answer
                    uuid = pynvml.nvmlDeviceGetUUID(event.device)
                    self.xids[uuid] = f"Xid {event.eventData} ({meaning}) at {when}"
