"""Checks that this machine's clock is right. The order of jobs never depends on it, but these do:
the times shown, `--at`, budgets' periods, and the expiry of tokens and certificates."""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from dibs.doctor.check import Finding, Setup, fail, ok, warn
from dibs.model.units import format_duration

_NOTICEABLE_SECONDS, _HARMFUL_SECONDS = 5, 300
_TIME_ERROR = 5  # from adjtimex: nothing keeps the clock right
_SYNCHRONISE = "run `sudo timedatectl set-ntp true`, or start chrony"


def check_clock(setup: Setup, ahead_of_server: float | None) -> Iterator[Finding]:
    findings = []
    if ahead_of_server is not None and (skew := abs(ahead_of_server)) > _NOTICEABLE_SECONDS:
        side = "ahead of" if ahead_of_server > 0 else "behind"
        found = f"this machine's clock is {format_duration(skew)} {side} the server's"
        verdict = fail if skew > _HARMFUL_SECONDS else warn
        findings.append(verdict(found, f"on whichever is wrong, {_SYNCHRONISE}"))
    with suppress(OSError):
        early = os.path.getmtime(setup.database) - time.time() if setup.database else 0
        if early > _HARMFUL_SECONDS:
            found = f"the clock was set back: {setup.database} was written"
            findings.append(fail(f"{found} {format_duration(early)} from now", _SYNCHRONISE))
    if kernel_clock_state() == _TIME_ERROR:
        findings.append(warn("nothing keeps this machine's clock right", _SYNCHRONISE))
    agrees = "" if ahead_of_server is None else ", as on the server"
    yield from findings or [ok(f"it is {time.strftime('%Y-%m-%d %H:%M:%S %z')}{agrees}")]


def kernel_clock_state() -> int:
    """Returns adjtimex's clock state, or -1 if unknown. A `struct timex` of zeros sets nothing."""
    if sys.platform != "linux":
        return -1
    return int(ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512)))
