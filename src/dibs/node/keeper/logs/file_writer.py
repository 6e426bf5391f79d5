"""The process that opens and writes one of a job's output files.

It is a fork of the keeper that has wholly become the job's account. So a path, a link or a quota
means to it just what it means to the job, and a disk that hangs cannot stall the keeper.

It reads the output from a socket. There it first answers why it cannot open the file, or nothing if
it can, and later why a write has failed. Each answer ends in a NUL.
"""

import errno
import gc
import os
import signal
import socket
import stat
from contextlib import suppress

from dibs.node.keeper import processes
from dibs.node.keeper.command import CANNOT_ENTER, CannotStart, JobAccount
from dibs.node.keeper.record import Order

_CHANNEL = 3
_CHUNK_BYTES = 256 * 1024


def fork_writer(
    order: Order, path: str, append: bool, account: JobAccount | None, channel: socket.socket
) -> int:
    """Starts the writer of a file, and returns its process id. It ends when the channel does."""
    if pid := os.fork():
        return pid
    try:
        _leave_keeper(channel.fileno(), account)
        try:
            file = _open(order["cwd"], path, append, order["options"]["umask"])
        except CannotStart as error:
            _answer(str(error))
        else:
            _answer("")
            _copy_to(file)
    finally:
        os._exit(0)


def _leave_keeper(channel: int, account: JobAccount | None) -> None:
    """Gives up the keeper's descriptors, signals and rights, keeping only the channel."""
    gc.disable()  # a collected socket would close a descriptor whose number is in use again
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the job's last words come after these
    os.dup2(channel, _CHANNEL)
    for standard in (1, 2):
        os.dup2(0, standard)
    os.closerange(_CHANNEL + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    processes.set_name("dibs-output")
    if account:
        account.become()
        processes.hide_memory()  # it holds the variables of the keeper's earlier jobs


def _open(cwd: str, path: str, append: bool, umask: int) -> int:
    os.umask(umask)
    try:
        os.chdir(cwd)
    except OSError as error:
        raise CannotStart(f"{CANNOT_ENTER} {cwd}: {error.strerror}") from None
    # Without O_NONBLOCK, a FIFO that nobody reads would keep the job from ever starting.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    try:
        with suppress(FileExistsError):  # a file is in the way, as opening will say
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        file = os.open(path, flags if append else flags | os.O_TRUNC, 0o666)
    except OSError as error:
        is_unread = error.errno == errno.ENXIO and stat.S_ISFIFO(os.stat(path).st_mode)
        cause = "it is a FIFO that nothing reads" if is_unread else error.strerror
        raise CannotStart(f"its output cannot be written ({cause}): {path}") from None
    os.set_blocking(file, True)
    return file


def _copy_to(file: int) -> None:
    """Copies until the channel ends. What the file has no room for is left out, with a note."""
    missing, has_failed = 0, False
    while True:
        output = memoryview(_receive())
        is_last = not output
        try:
            if missing:
                note = f"\ndibs: {missing:,} bytes are missing here; `dibs logs` has them\n"
                os.write(file, note.encode())
                missing = 0
            while output:
                output = output[os.write(file, output) :]
            if is_last:
                os.close(file)  # on NFS, this reports earlier writes that failed
        except OSError as error:
            missing += len(output)
            if not has_failed:
                has_failed = True
                _answer(str(error.strerror))
        if is_last:
            return


def _receive() -> bytes:
    with suppress(ConnectionResetError):  # the keeper died with an answer unread
        return os.read(_CHANNEL, _CHUNK_BYTES)
    return b""


def _answer(text: str) -> None:
    with suppress(OSError):
        os.write(_CHANNEL, os.fsencode(text) + b"\0")
