"""Samples how busy each attempt keeps its GPUs, into a small file beside its log."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from msgspec import DecodeError, Struct, json

from dibs.control.loop.runner import ControlLoop
from dibs.control.nodes.node_status import gpus_of
from dibs.control.state.view import StateView
from dibs.model.errors import Unavailable
from dibs.model.job import JobRecord

log = logging.getLogger(__name__)

EVERY_SECONDS = 5.0
# Samples grow sparser as an attempt ages, so that a month of it takes some 2,000 of them.
_PER_AGE = 200
_MOST_POINTS = 240


class AttemptSample(Struct, frozen=True):
    """One sample of all of an attempt's GPUs. Busyness is in percent, and memory in bytes."""

    at: float
    busy: float
    least_busy: float
    memory_used: int
    memory: int


class GpuHistory:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop, self._files = loop, loop.backends.files
        self._due: dict[tuple[str, int], float] = {}  # by job and attempt

    async def keep(self) -> None:
        """Takes samples and writes them, for as long as the server runs."""
        while True:
            await asyncio.sleep(EVERY_SECONDS)
            with suppress(Unavailable):
                if samples := list(self._take(self._loop.state)):
                    await asyncio.to_thread(self._write, samples)

    async def of(self, job: JobRecord, attempt: int) -> list[AttemptSample]:
        text = await asyncio.to_thread(self._files.read_gpu_use, job.id, attempt)
        samples = []
        for line in text.splitlines():
            with suppress(DecodeError):  # a crash may have cut it short
                samples.append(json.decode(line, type=AttemptSample))
        return _thinned(samples)

    def _take(self, state: StateView) -> Iterator[tuple[str, int, AttemptSample]]:
        now, before, self._due = state.clock.wall(), self._due, {}
        for job in state.running_jobs():
            attempt = job.attempts[-1]
            key = job.id, attempt.number
            self._due[key] = before.get(key, now)
            if self._due[key] <= now and attempt.gpu_uuids:
                self._due[key] = now + (now - attempt.started_at) / _PER_AGE
                if sample := _sample(state, job, now):
                    yield *key, sample

    def _write(self, samples: list[tuple[str, int, AttemptSample]]) -> None:
        try:
            for job_id, attempt, sample in samples:
                self._files.note_gpu_use(job_id, attempt, b"\n" + json.encode(sample))
        except OSError as error:  # a chart is not worth a line in the log every few seconds
            log.debug("cannot note the use of GPUs: %s", error)


def _sample(state: StateView, job: JobRecord, now: float) -> AttemptSample | None:
    gpus = gpus_of(state, state.directory.owner, job)
    busy = [gpu.use.utilization_percent for gpu in gpus if gpu.use.utilization_percent is not None]
    if not busy:
        return None
    used = sum(gpu.use.memory_used or 0 for gpu in gpus)
    memory = sum(gpu.device.memory or 0 for gpu in gpus)
    return AttemptSample(round(now, 1), round(fmean(busy), 1), min(busy), used, memory)


def _thinned(samples: list[AttemptSample]) -> list[AttemptSample]:
    """Averages the samples over equal stretches of time, so that the dense start weighs no more."""
    if len(samples) <= _MOST_POINTS:
        return samples
    first, last = min(s.at for s in samples), max(s.at for s in samples)
    stretches: dict[int, list[AttemptSample]] = {}
    for sample in samples:
        nth = int((sample.at - first) / (last - first + 1) * _MOST_POINTS)
        stretches.setdefault(nth, []).append(sample)
    return [
        AttemptSample(
            some[-1].at,
            round(fmean(sample.busy for sample in some), 1),
            round(fmean(sample.least_busy for sample in some), 1),
            max(sample.memory_used for sample in some),
            some[-1].memory,
        )
        for _, some in sorted(stretches.items())
    ]
