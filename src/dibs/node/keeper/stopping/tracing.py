"""Uses ptrace for two things that a stop needs and no signal can do.

It can pause one thread of a process, and hold a process at its exit before its parent hears of it.
"""

import ctypes

_CONT, _DETACH, _GETSIGINFO, _SEIZE, _INTERRUPT = 7, 17, 0x4202, 0x4206, 0x4207
_TRACE_EXIT = 0x40
_EXIT_EVENT, _STOP_EVENT = 6, 128

_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


def pause_main_thread(pid: int) -> bool:
    """Pauses only a process's main thread. Returns False where tracing is forbidden."""
    return not (_ptrace(_SEIZE, pid, 0, 0) or _ptrace(_INTERRUPT, pid, 0, 0))


def hold_at_exit(pid: int) -> bool:
    """Makes a process wait at its exit. Returns False where tracing is forbidden.

    The process then also waits at each signal, until `has_reached_exit` delivers that.
    """
    return not _ptrace(_SEIZE, pid, 0, _TRACE_EXIT)


def has_reached_exit(pid: int) -> bool:
    """Whether a held process waits at its exit. One that waits at a signal is given it instead."""
    siginfo = (ctypes.c_int * 32)()
    if _ptrace(_GETSIGINFO, pid, 0, siginfo):
        return False
    number, event = siginfo[0], siginfo[2] >> 8
    if event != _EXIT_EVENT:
        _ptrace(_CONT, pid, 0, 0 if event == _STOP_EVENT else number)
    return event == _EXIT_EVENT


def release(pid: int) -> bool:
    """Ends a pause or a hold. Returns False if the process has not stopped yet, or is gone."""
    return not _ptrace(_DETACH, pid, 0, 0)
