"""Judges maintenance windows, by the stored drains and by what the machines run."""

import json
import math
from typing import NamedTuple

# A keeper counts a limit from the command's start, so one that starts late also stops late.
_PROMPT_SECONDS = 0.45
_ROUNDING_SECONDS = 0.001
# A booking needs no grace, and one that starts a little late keeps its whole time.
BOOKING_OVERRUN_SECONDS = 2


class Window(NamedTuple):
    machines: tuple
    gpu: int | None
    starts: float  # by the server's wall clock
    ends: float

    def covers(self, machine_name, gpus):
        is_here = machine_name in (machine.name for machine in self.machines)
        return is_here and (self.gpu is None or self.gpu in gpus)


class WindowJudge:
    def __init__(self, world, rows, seen):
        self._world, self._rows, self._seen = world, rows, seen
        self._windows = set()
        self._launched = {}  # by handle: when it was committed, and the windows of that time
        self._replicas = {}  # all that have run, by handle
        self.threatened = set()  # the attempts that a window or a booking ever lay ahead of

    def committed(self, running, added):
        """No start is stored that runs into a window, and whatever would has a stop planned."""
        before = self._windows
        stored = self._rows.execute("SELECT body FROM records WHERE kind = 'drain'")
        self._windows = {self._read(json.loads(body)) for (body,) in stored}
        timeline, wall = self._world.timeline, self._world.server.wall()
        for window in sorted(self._windows - before, key=lambda each: each.starts):
            self._world.fate.call_later(max(0, window.starts - wall), self._check_empty, window)
        booked = [each["cards"] for each in self._world.judge.records("set_aside").values()]
        self._replicas |= running
        attempts = {(each.job.id, each.attempt) for each in running.values()}
        for each in self._replicas.values():  # a gang keeps the cards of a replica that has ended
            ahead = (w for w in self._windows if w.ends > wall + _ROUNDING_SECONDS)
            is_under = any(window.covers(each.node, each.gpus) for window in ahead)
            if is_under and (each.job.id, each.attempt) in attempts:
                self.threatened.add((each.job.id, each.attempt))
        for handle, replica in running.items():
            job, is_new = replica.job, handle in added and handle not in self._launched
            if is_new:
                self.note_launch(handle)
            if any({card["uuid"] for card in each} & {*replica.uuids} for each in booked):
                self.threatened.add((job.id, replica.attempt))
            limit, began = job.asked("time_limit"), self._launched[handle][0]
            is_booking = job.asked("booking")
            grace = -BOOKING_OVERRUN_SECONDS if is_booking else job.asked("grace")
            for window in self._windows:
                if window.ends <= wall + _ROUNDING_SECONDS or not window.covers(
                    replica.node, replica.gpus
                ):
                    continue
                if is_new and wall + (limit or 0) + grace > window.starts:
                    timeline.fail(f"{job.id} was started though it runs into a window")
                ends = began - timeline.now + wall + (limit or math.inf)
                ends -= BOOKING_OVERRUN_SECONDS if is_booking else 0
                if ends > window.starts and not (replica.is_to_stop or self._has_jumped()):
                    timeline.fail(f"{job.id} runs into a window, and no stop is planned")

    def note_launch(self, handle):
        self._launched[handle] = self._world.timeline.now, self._windows

    def _check_empty(self, window):
        """A job that was launched with the window in view is gone, even without the server."""
        if window not in self._windows or self._has_jumped():
            return
        self._seen["window began"] += 1
        for run in (run for machine in window.machines for run in machine.runs.values()):
            launched, known = self._launched[run.handle]
            is_prompt = run.began - launched < _PROMPT_SECONDS
            has_heard = (window in known and is_prompt) or not self._world.faults
            is_kept = run.handle not in self._world.judge.excused
            ends = run.began + (self._world.judge.jobs[run.job_id].asked("time_limit") or 0)
            if run.is_booking and ends <= self._world.timeline.now + BOOKING_OVERRUN_SECONDS:
                continue
            if has_heard and is_kept and window.covers(run.machine.name, run.gpus):
                self._world.timeline.fail(f"{run} runs in a window")

    def _has_jumped(self):
        return "clock jump" in self._world.faults or self._world.is_calm

    def _read(self, drain):
        world, node = self._world, drain["node"]
        machines = [each for each in world.workers if node and each.id == node["id"]]
        if node is None:
            machines = world.machines
        elif node["place"] == "local":
            machines = [world.server]
        gpu = drain["card"]["index"] if "card" in drain else None
        return Window(tuple(machines), gpu, drain["starts"], drain["ends"])
