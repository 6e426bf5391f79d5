"""What the server does for an interactive Pod in place of a keeper: its input, and its idleness."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.objects import Pod
from dibs.backends.kubernetes.streams.channels import explain
from dibs.backends.kubernetes.streams.commands import script_output
from dibs.backends.kubernetes.streams.piped_input import InputCut, InputMark, PodInput
from dibs.backends.kubernetes.streams.terminal import PodTerminal
from dibs.model.backend_messages import Ending, describe_idle_stop
from dibs.model.streams import Attach, Stream
from dibs.node.keeper.access.idleness import IdleClock
from dibs.node.streams.plumbing import cancel_all

_SLOW_START_SECONDS = 3.0
# Prints the clock ticks that the container's other processes, and their past children, have used.
_CPU_SCRIPT = """
ticks=0
for each in /proc/[0-9]*; do
  [ "$each" != /proc/$$ ] && [ "$each/ns/mnt" -ef /proc/self/ns/mnt ] || continue
  read -r stat <"$each/stat" && set -- ${stat##*) } || continue
  ticks=$((ticks + ${12} + ${13} + ${14} + ${15}))
done
echo $ticks
"""
_TICKS_PER_SECOND = 100


class PodConsole:
    def __init__(
        self,
        api: Api,
        pod: Pod,
        log_path: str,
        is_adopted: bool,
        give_up: Callable[[Ending, str], None],
    ) -> None:
        """`give_up` has the Pod stopped, and its attempt end in that way, for that cause."""
        self._api, self._name, self._log_path = api, pod.metadata.name, log_path
        self._give_up, self._mark = give_up, InputMark(log_path)
        stated = pod.metadata.annotations
        self._idle_timeout = float(stated.get(names.IDLE_TIMEOUT, 0)) or None
        self._input: PodTerminal | PodInput
        if stated[names.INPUT] == names.PIPE:
            self._input = PodInput(api, self._name, self._mark)
            if self._input.was_cut:
                self._note_cut("the server stopped")
        else:
            rows, columns = map(int, stated[names.INPUT].split(","))
            self._input = PodTerminal(api, self._name, (rows, columns), is_adopted)
        self._running = asyncio.Event()
        self._users, self._left_at = 0, -math.inf
        self._tasks = [asyncio.create_task(each()) for each in (self._run, self._watch_idleness)]

    def note_running(self) -> None:
        self._running.set()

    async def attach(self, request: Attach, stream: Stream) -> None:
        with self.in_use():
            await self._input.serve(request, self._idle_timeout, stream)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the job from counting as idle."""
        self._users += 1
        try:
            yield
        finally:
            self._users, self._left_at = self._users - 1, time.monotonic()

    async def finish(self) -> None:
        await self._input.finish()
        await cancel_all(*self._tasks)

    def release(self) -> None:
        self._mark.remove()

    async def _run(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._running.wait(), _SLOW_START_SECONDS)
        if isinstance(self._input, PodTerminal) and not self._running.is_set():
            self._input.say("waiting for the job's Pod, whose node may have to pull its image")
        await self._running.wait()
        try:
            await self._input.run()
        except KubeError as error:
            self._give_up(Ending.LAUNCH_FAILED, f"it cannot be given input: {explain(error)}")
        except InputCut as cause:
            self._note_cut(str(cause))

    def _note_cut(self, cause: str) -> None:
        self._give_up(Ending.LOST, f"its input was cut short, since {cause}")

    async def _watch_idleness(self) -> None:
        if self._idle_timeout is None:
            return
        await self._running.wait()
        clock, cpu_seconds = IdleClock(self._idle_timeout), 0.0
        # A job that has had all of its input needs nobody.
        while not (isinstance(self._input, PodInput) and self._input.has_ended):
            await asyncio.sleep(clock.seconds_to_next_look())
            measured = None if self._users else await self._cpu_seconds()
            cpu_seconds = cpu_seconds if measured is None else measured
            # A job whose work cannot be measured is never taken for idle.
            clock.note_use(math.inf if self._users or measured is None else self._left_at)
            if clock.has_run_out(await self._output_bytes(), cpu_seconds):
                self._give_up(Ending.CANCELLED, describe_idle_stop(self._idle_timeout))
                return

    async def _cpu_seconds(self) -> float | None:
        with suppress(KubeError, ValueError):
            return int(await script_output(self._api, self._name, _CPU_SCRIPT)) / _TICKS_PER_SECOND
        return None

    async def _output_bytes(self) -> int:
        if isinstance(self._input, PodTerminal):
            return self._input.output_bytes
        with suppress(OSError):
            return await asyncio.to_thread(os.path.getsize, self._log_path)
        return 0
