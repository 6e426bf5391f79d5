"""Machines, their keepers and the jobs' processes. What these did is the ground truth.

The real back end and runner work above them, through real records.
"""

import json
import os
import shutil
from asyncio import get_running_loop
from contextlib import ExitStack, closing

from msgspec.structs import replace

from dibs.backends.local import LocalBackend
from dibs.home import Home
from dibs.model.backend_messages import GpuFinding, NodeChanged
from dibs.model.node import Node, Place
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.keeper.hand_over import PERMIT_PATIENCE_SECONDS, HandOver, NoPermitYet
from dibs.node.keeper.lease import Lease
from dibs.node.keeper.record import Record
from dibs.node.keeper.stopping.warning import LimitWarning
from tests.simulation.snapshots import TREES
from tests.simulation.timeline import Process

EPOCH = 1_800_014_394.0  # six seconds before noon on 15 January 2027, UTC
SLOWEST_KEEPER_SECONDS = 0.4  # from a hand-over to the command's start


class Machine:
    """It is its own clock."""

    def __init__(self, world, name, gpus):
        self.world, self.name, self.gpus = world, name, gpus
        self.home = Home(os.path.join(world.folder, name))
        os.makedirs(self.home.logs)
        devices = SimulatedGpus(f"a100:{gpus}", name).discover().devices
        self.node = Node(name=name, devices=devices, resources={"cpu": 8000}, place=Place.LOCAL)
        self.wall_offset = EPOCH
        self.program = None  # the process of its server or its agent
        self.keepers = {}  # those that hold a record's lock, by handle
        self.runs = {}  # the living, by handle
        self.has_lost_records = False
        self.monitor = None  # of its program
        self.trees, self.when_tree_removed = {}, None  # by folder
        self._boot()

    def wall(self):
        return self.world.timeline.now + self.wall_offset

    def monotonic(self):
        return self.world.timeline.now - self._booted_at

    def backend(self, installation, report):
        return LocalBackend(self.home, self.home.logs, installation, self.node, None, report)

    def set_gpu_fault(self, index, fault):
        devices = (replace(d, fault=fault) if d.index == index else d for d in self.node.devices)
        self.node = replace(self.node, devices=tuple(devices))
        if self.monitor:
            self.monitor.publish()

    def cut_power(self):
        """Records are not synced, so they may be gone."""
        self.switch_off()
        for run in list(self.runs.values()):
            run.end(signal=9, cause="power cut")
        if self.world.chance.random() < 0.5 and os.path.isdir(self.home.records):
            self.has_lost_records = True
            for entry in os.scandir(self.home.records):
                if entry.is_dir():
                    shutil.rmtree(entry.path)
                    os.mkdir(entry.path)
        self._boot()

    def switch_off(self):
        self.program.kill()
        self.kernel.kill()
        for keeper in list(self.keepers.values()):
            keeper.let_go()

    def _boot(self):
        self.boot = self.world.token_hex(6)
        self._booted_at = self.world.timeline.now - self.world.chance.uniform(1, 1000)
        self.kernel = Process(self.world.timeline, self)


class Run:
    """The processes of one replica. Its command says for how long it runs, and how it exits.

    Any further words are its traits: it "reports" a result and an error line, "idles" on its GPUs,
    "writes" in its tree, or "requeues" itself when it is warned.
    """

    def __init__(self, machine, order):
        self.machine, self.handle, self._order = machine, order["handle"], order
        env, self.is_booking = order["env"], order["command"][0] == "sh"
        _, seconds, code, *self.traits = ("sleep", 1e6, 0) if self.is_booking else order["command"]
        self.job_id, self.attempt = env["DIBS_JOB_ID"], int(env["DIBS_ATTEMPT"])
        self.gpus = [int(index) for index in env["CUDA_VISIBLE_DEVICES"].split(",") if index]
        self.part = float(env.get("DIBS_GPU_FRACTION", 1))  # of each of them
        self.fenced, self.began = bool(order["lease"]), machine.world.timeline.now
        self.result = self.cause = self.written_result = self.error_line = None
        self.was_warned = self.timed_out = False
        self.tree = machine.trees.get(order["cwd"].removeprefix(TREES))
        self.output, self.when_ended = "", None
        machine.runs[self.handle] = self
        self._print("began")
        machine.world.judge.run_began(self)
        machine.kernel.call_later(float(seconds), self._finish_work, int(code), float(seconds) > 1)

    def __str__(self):
        return f"{self.job_id}.{self.attempt} on {self.machine.name}{self.gpus}"

    @property
    def lives(self):
        return self.result is None

    def warn(self):
        self.was_warned = True
        self._print("is warned")
        for feature in self.machine.world.features:
            feature.run_warned(self)

    def terminate(self, grace):
        """It may save its work and exit with any code, or wait to be killed."""
        chance = self.machine.world.chance
        self._after(chance.choice((0, 0.3, 99)), exit_code=chance.choice((0, 143)), cause="stop")
        self._after(grace, signal=9, cause="stop")

    def end(self, cause, **result):
        if self.result is None:
            self.result, self.cause = result, cause
            del self.machine.runs[self.handle]
            self._print(f"ended by {cause}: {result}")
            if self.when_ended:
                self.when_ended()

    def _finish_work(self, code, is_long):
        """A short job races its stop. A long one waits for it, so that a lost stop shows."""
        if (
            is_long
            and self.result is None
            and self.handle in self.machine.world.judge.to_be_stopped
        ):
            self.machine.kernel.call_later(1, self._finish_work, code, is_long)
        else:
            if self.lives and "reports" in self.traits:
                self._report(has_failed=bool(code))
            self.end("itself", exit_code=code)

    def _report(self, has_failed):
        self.written_result = {"by": self.handle}
        if has_failed:
            self.error_line = f"ValueError: in {self.handle}"
            traceback = 'Traceback (most recent call last):\n  File "job.py", line 1, in <module>'
            self._write(f"{traceback}\n{self.error_line}")

    def _after(self, seconds, **end):
        self.machine.kernel.call_later(seconds, lambda: self.end(**end))

    def _print(self, what):
        self.machine.world.timeline.tell(line := f"{self} {what}")
        self._write(line)

    def _write(self, line):
        self.output += line + "\n"
        os.makedirs(os.path.dirname(self._order["log"]), exist_ok=True)
        with open(self._order["log"], "ab", buffering=0) as log:
            log.write(f"{line}\n".encode())


class Keeper:
    """Keeps to the protocol of `dibs.node.keeper`, with timers in place of its blocking calls."""

    def __init__(self, machine, path, when_released, pool):
        self._machine, self._path, self.handle = machine, path, os.path.basename(path)
        self._pool = pool
        self.watchers, self._files = [when_released], ExitStack()
        self._state, self._stopping, self._timer = {}, False, None
        self._begin()

    def _begin(self):
        delay = self._machine.world.chance.choice((0, 0, 0.01, SLOWEST_KEEPER_SECONDS))
        self._machine.kernel.call_later(delay, self._take_over)

    def let_go(self):
        """As it does when it is done, and when it is killed."""
        self._files.close()
        if self._machine.keepers.get(self.handle) is self:
            del self._machine.keepers[self.handle]
        if run := self._machine.runs.get(self.handle):
            run.when_ended = None
        if self._timer:
            self._timer.cancel()
        for watcher in self.watchers:
            watcher()

    def die(self):
        """A fenced job dies with its keeper. Any other runs on."""
        self.let_go()
        if (run := self._machine.runs.get(self.handle)) and run.fenced:
            run.end(signal=9, cause="its keeper's death")

    def look(self):
        run = self._machine.runs.get(self.handle)
        if run is None or self._machine.keepers.get(self.handle) is not self:
            return
        limit = self._record.new_time_limit or self._order["options"]["time_limit"] or 1e9
        left = run.began + limit - self._machine.kernel.time()
        if left <= 1e-6:
            self._state["timed_out"] = run.timed_out = True
        elif not self._stopping and self._lease.must_stop():
            self._state["lost"] = "it is fenced, and its worker had no word from the server"
        if self._record.stop_requested and not self._stopping:
            for feature in self._machine.world.features:
                feature.stop_arrived(run)
        if self._record.stop_requested or self._state.keys() & {"lost", "timed_out"}:
            self._stop(run)
        if self._timer:
            self._timer.cancel()
        pause = min(left if left > 1e-6 else 1e9, self._lease.seconds_to_next_look())
        if self._warning.signal and not self._stopping:
            if self._warning.take_if_due(ran := limit - left + 1e-6, limit):
                self._state["warned"] = True
                run.warn()
            pause = min(pause, self._warning.seconds_to_go(ran - 1e-6, limit))
        self._timer = self._machine.kernel.call_later(pause, self.look)
        if self._lease.seconds_to_kill() <= 0:
            run.end(signal=9, cause="stop")

    def _take_over(self):
        if self.handle in self._machine.keepers:
            return self._machine.kernel.call_later(0.05, self._take_over)
        if not os.path.exists(self._path):
            return self.let_go()
        record = self._record = self._files.enter_context(Record(self._path))
        record.lock(wait=True)
        self._machine.keepers[self.handle] = self
        if "ended_at" in record.status():
            return self.let_go()
        self._order, abandoned = record.order(), record.claimed
        self._lease = Lease(self._order["lease"], self._order["options"]["grace"])
        self._warning = LimitWarning(self._order["options"])
        record.claim()
        if abandoned:
            self._state = record.status() | {"lost": "its keeper was killed"}
        elif not (record.stop_requested or self._lease.must_stop()):
            Run(self._machine, self._order)
            self._state["started_at"] = self._machine.wall()
            record.write_status(self._state)
        if (run := self._machine.runs.get(self.handle)) is None:
            return self._finish({})
        run.when_ended = lambda: self._finish({}) if abandoned else self._finish_with(run)
        return self.look()

    def _stop(self, run):
        if not self._stopping:
            self._stopping = True
            run.terminate(self._order["options"]["grace"])

    def _finish_with(self, run):
        if run.written_result:
            self._record.write_result(json.dumps(run.written_result).encode())
            self._state["has_result"] = True
        self._finish(run.result)

    def _finish(self, result):
        end = {"ended_at": self._machine.wall(), "ended_by_itself": bool(result) > self._stopping}
        status = self._state | result | end | {"peak_memory": 2**20, "cpu_seconds": 0.0}
        self._record.write_status(status)
        if hand_over := HandOver.after(self._record, status, lambda: self._pool.process.alive):
            when_released = self.watchers.pop(0)
            self.let_go()
            SuccessorKeeper(self._machine, self._path, when_released, self._pool).go_on(hand_over)
        else:
            self.let_go()


class SuccessorKeeper(Keeper):
    """A keeper between two attempts, which may be held up or killed at each step of its way."""

    def _begin(self):
        self._predecessor = self._machine.world.judge.runs[self.handle]
        self.handle = f"after {self.handle}"
        self._machine.keepers[self.handle] = self

    def go_on(self, hand_over):
        self._hand_over = self._files.enter_context(closing(hand_over))
        self._give_up_at = None
        self._then(self._take_permit)

    def _then(self, step, *arguments):
        delay = self._machine.world.chance.choice((0, 0, 0, 0.001, 0.001, 0.025))
        self._timer = self._machine.kernel.call_later(delay, step, *arguments)

    def _take_permit(self):
        kernel = self._machine.kernel
        try:
            permit = self._hand_over.take_permit()
        except NoPermitYet:
            if self._give_up_at is None:
                self._give_up_at = kernel.time() + PERMIT_PATIENCE_SECONDS
                self._pool.process.call_later(0, self._pool.when_out_of_permits)
            if kernel.time() < self._give_up_at:
                self._timer = kernel.call_later(0.01, self._take_permit)
                return
            permit = None
        if permit:
            self._machine.world.judge.permit_taken(permit.handle, self._predecessor)
            self._then(self._lock, permit)
        else:
            self.let_go()

    def _lock(self, permit):
        try:
            self._path = self._files.enter_context(self._hand_over.lock(permit)).path
        except FileNotFoundError:
            for feature in self._machine.world.features:
                feature.successor_withdrawn(permit.handle)
            self.let_go()
            return
        self._machine.keepers[permit.handle] = self._machine.keepers.pop(self.handle)
        self.handle = permit.handle
        self._machine.world.judge.successor_locked(permit.handle)
        self._then(self._claim, permit)

    def _claim(self, permit):
        self._hand_over.claim(permit)
        for feature in self._machine.world.features:
            feature.successor_claimed(self._predecessor)
        self._then(self._start)

    def _start(self):
        self._files.close()
        del self._machine.keepers[self.handle]
        self._take_over()


class Pool:
    """Stands in for `KeeperPool`."""

    def __init__(self, process, when_out_of_permits):
        self.process, self.when_out_of_permits = process, when_out_of_permits

    def hand_over(self, path, when_released):
        process = self.process
        process.machine.world.maybe_crash(process, "between a record and its keeper")
        Keeper(process.machine, path, lambda: process.call_later(0, when_released), self)


class Monitor:
    """Stands in for dibs's. It tells of its machine's broken GPUs, and of the runs that idle."""

    def __init__(self, node, survey, report, keeper_of):
        self._process, self._report = get_running_loop(), report
        self._machine, self._held, self.use = self._process.machine, {}, {}
        self._machine.monitor = self

    @property
    def node(self):
        return self._machine.node

    def publish(self):
        self._process.call_later(0, lambda: self._report(NodeChanged(self.node)))

    def hold(self, ref, holding):
        self._held[ref] = holding.uuids
        self._process.call_later(1, self._watch, ref, self._process.time())

    def let_go(self, ref):
        self._held.pop(ref, None)
        return 0.0

    def note_stop(self, ref):
        pass

    def has_room_for(self, holding):
        return True

    def _watch(self, ref, since):
        run = self._machine.runs.get(ref.handle)
        if run and "idles" in run.traits and self._held.get(ref):
            seconds = self._process.time() - max(since, run.began)
            self._report(GpuFinding(ref=ref, idle=dict.fromkeys(self._held[ref], seconds)))
            self._process.call_later(1, self._watch, ref, since)
