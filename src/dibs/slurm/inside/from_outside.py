"""Reaches a running job's runner from outside the job, for `srun --jobid` and `scancel --signal`.

Both run a command beside the job, so they have the rights of `dibs exec`, and end with its stream.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack

from dibs.client.connection import Connection
from dibs.client.streams import standard_streams
from dibs.client.streams.outgoing import PIECE_BYTES, OutgoingInput
from dibs.client.streams.side_command import run_beside
from dibs.model.errors import DibsError
from dibs.model.frames import Channel
from dibs.model.runners import FOLDER_VARIABLE
from dibs.model.text import os_to_wire
from dibs.slurm import console
from dibs.slurm.inside import terminal
from dibs.slurm.inside.link import in_background, write_fully
from dibs.slurm.inside.step_client import SIGNAL_WORD, signal_own_job

# A job counts as running a moment before its runner listens.
_RUN_SRUN = f"""
[ "${FOLDER_VARIABLE}" ] || {{
    echo "error: job $DIBS_JOB_NUMBER has no steps, as it is not from sbatch or salloc;" \\
        "dibs exec runs a command in it" >&2; exit 1; }}
until [ -S "${FOLDER_VARIABLE}/srun.sock" ]; do sleep 0.05; done
exec "${FOLDER_VARIABLE}/bin/srun" "$@"
"""


def run_step(
    connection: Connection, job: str, arguments: Sequence[str], wants_terminal: bool
) -> int:
    """Runs `srun` in a job, with the job's variables and directory, and returns its exit code."""
    has_terminal = wants_terminal and os.isatty(standard_streams.STDIN)
    outgoing = None
    if terminal.has_input():
        outgoing = OutgoingInput(standard_streams.terminal_size() if has_terminal else None)
    env = standard_streams.terminal_variables() if has_terminal else {}

    def write(channel: Channel, data: bytes) -> None:
        write_fully(1 if channel is Channel.OUTPUT else 2, data)

    with ExitStack() as stack:
        if outgoing:
            _pass_input(outgoing, stack)
        request = {"command": _srun(arguments), "env": env}
        end = run_beside(connection, job, 0, request, outgoing, write)
    if end.error:
        console.error(end.error)
    return 128 + end.signal if end.signal else end.exit_code or 0


def signal_job(
    connection: Connection, job: str, name: str, to_script: bool, to_steps: bool, step: str = ""
) -> None:
    """Sends a signal, named like SIGUSR1, to a job's script and to the tasks of one step or all."""
    if FOLDER_VARIABLE in os.environ and os.environ.get("DIBS_JOB_ID") == job:
        signal_own_job(name, to_script, to_steps, step)  # a job's own token opens no stream
        return
    words = [SIGNAL_WORD, name, "script" if to_script else "", "steps" if to_steps else "", step]
    said = bytearray()
    end = run_beside(
        connection, job, 0, {"command": _srun(words)}, None, lambda _, d: said.extend(d)
    )
    if end.exit_code != 0 and not end.signal:  # a signal that ends the job ends its sender too
        raise DibsError(end.error or said.decode(errors="replace").partition("error: ")[2].strip())


def _srun(arguments: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", _RUN_SRUN, "srun", *map(os_to_wire, arguments)]


def _pass_input(outgoing: OutgoingInput, stack: ExitStack) -> None:
    def read() -> None:
        while piece := terminal.read_typed(standard_streams.STDIN, PIECE_BYTES):
            outgoing.add(piece)
        outgoing.end()

    def resize() -> None:
        outgoing.resize(standard_streams.terminal_size())

    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    if outgoing.size:
        stack.enter_context(terminal.raw_terminal())
        signal.signal(signal.SIGWINCH, lambda *_: in_background(resize))
    in_background(read)
