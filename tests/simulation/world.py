"""One seed: a server and its workers, a spell of load and faults, and then calm."""

import gc
import os
import random
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from dibs.control.state.bulk import steps
from dibs.store import schema
from dibs.store.store import database_at
from tests.simulation.errors import IN_A_LAUNCH, IN_A_REPORT, IN_AN_EFFECT, Errors
from tests.simulation.features import FEATURES
from tests.simulation.judge import Judge
from tests.simulation.machines import EPOCH
from tests.simulation.people import People
from tests.simulation.programs import Server, Worker
from tests.simulation.seams import simulated_seams
from tests.simulation.timeline import Killed, Process, Timeline, Violation

STORMY_SECONDS, LONGEST_CALM_SECONDS = 12, 400
# The chance at each opportunity. A seed has only some of the kinds, so that none masks another.
RATES = {
    "crash before a commit": 0.02,
    "crash after a commit": 0.02,
    "crash between effects": 0.03,
    "crash between a record and its keeper": 0.08,
    "failed write": 0.04,
    "write in doubt": 0.06,
    "lost message": 0.02,
    "late message": 0.02,
    "repeated message": 0.1,
    "lost reply": 0.15,
    IN_A_LAUNCH: 0.003,
    IN_A_REPORT: 0.003,
    IN_AN_EFFECT: 0.03,
}


class World:
    def __init__(self, seed, folder, database, rows):
        self.folder, self.database = folder, database
        self.chance = chance = random.Random(seed)
        self.timeline, self.faults = Timeline(chance), Counter()
        self.fate = Process(self.timeline)
        self.settings = {
            "worker_timeout_seconds": 4,
            "default_unix_user": "nobody",
            "trusted_users": "all",
            "local_job_max_concurrent": chance.choice((None, None, 1)),
            "user_max_gpus": chance.choice((None, None, 4)),
            "preemption": chance.random() < 0.3,
            "enable_fair_share": chance.random() < 0.2,
            "polling_enabled": chance.random() < 0.5,
            "fence": chance.random() < 0.1,
            "cancel_settle_seconds": chance.choice((0, 1)),
            "min_runtime_seconds": chance.choice((0, 0, 1)),
            "starvation_threshold_minutes": chance.choice((60, 0.05)),
        }
        # With 1, it is its capability that holds `lab` back; with more, it is this guarantee.
        self.guarantees = {"default": 1 + seed % 2}
        self.unreadable_until = self.unwritable_until = self._full_until = 0.0
        self._rates, self.errors, self.is_calm = {}, Errors(self), False
        self.server = Server(self, "server", 2)
        # The second is there only for a while: it is ephemeral, or may be removed.
        self.workers = [Worker(self, "w1", 3), Worker(self, "w2", 2, chance.random() < 0.8)]
        self.machines = [self.server, *self.workers]
        self.judge = Judge(self, rows)
        self.people, self.features = People(self), []

    def open(self):
        self.server.start()
        self.timeline.run_until(0)
        self.people.set_up()
        self.timeline.run_until(0)
        for worker in self.workers:
            worker.start()

    def storm(self, features=None):
        chance = self.chance
        if features is None:
            features = chance.sample(FEATURES, chance.choice((0, 1, 2, 2, 3)))
        self.features = [kind(self) for kind in FEATURES if kind in features]
        self.timeline.tell(f"features: {[type(each).__name__ for each in self.features]}")
        self._rates = {fault: rate for fault, rate in RATES.items() if chance.random() < 0.5}
        blows = [self._kill, self.freeze, self.reboot, self._partition, self._partition]
        blows += [self._kill_keeper, self._jump_clock, self._take_database_away, self._fill_disk]
        for blow in chance.choices(chance.sample(blows, 4), k=chance.randint(1, 5)):
            self.fate.call_at(chance.triangular(0, STORMY_SECONDS, 4), blow)
        self.people.come(within=STORMY_SECONDS)
        self.timeline.run_until(STORMY_SECONDS)

    def calm(self):
        timeline, self._rates, self.is_calm = self.timeline, {}, True
        timeline.tell("calm, and it is an hour that suits every job")
        self.server.wall_offset = EPOCH + 7 * 86400 + 1800
        for feature in self.features:
            self.people.begin(feature.tidy_up())
        while self.people.are_busy() or self.judge.unfinished():
            if timeline.now > STORMY_SECONDS + LONGEST_CALM_SECONDS:
                raise Violation(f"these never finished: {self.judge.unfinished() or 'requests'}")
            timeline.run_until(timeline.now + 0.5)
        self.judge.close_the_books()
        while left := self._leftovers():
            if timeline.now > STORMY_SECONDS + LONGEST_CALM_SECONDS:
                raise Violation(f"these were never erased: {left}")
            timeline.run_until(timeline.now + 0.5)

    def _leftovers(self):
        mindful = (w for w in self.machines if w is not self.server and not w.has_lost_records)
        logs = [name for worker in mindful for name in os.listdir(worker.home.logs)]
        return logs + [name for feature in self.features for name in feature.leftovers()]

    def close(self):
        self.fate.kill()
        self.people.process.kill()
        for machine in self.machines:
            if machine.program:
                machine.switch_off()
        with suppress(Violation):
            self.timeline.run_until(self.timeline.now)

    def token_hex(self, size):
        return self.chance.randbytes(size).hex()

    def strikes(self, fault):
        if fault in self._rates and self.chance.random() < self._rates[fault]:
            self.faults[fault] += 1
            return True
        return False

    def require_alive(self, process):
        if not process.alive:
            raise Killed

    def maybe_crash(self, process, where):
        if process.alive and self.strikes(f"crash {where}"):
            self.crash(process.machine, where)
        self.require_alive(process)

    def crash(self, machine, where):
        self.timeline.tell(f"the program on {machine.name} dies {where}")
        machine.program.kill()
        self._restart_later(machine)

    def _restart_later(self, machine):
        dead = machine.program
        self.fate.call_later(self._a_while(), lambda: machine.program is dead and machine.start())

    def _a_while(self):
        """Shorter than the workers' timeout, about as long, or longer."""
        return self.chance.choice((0.2, 0.2, 1, 4, 6)) * self.chance.uniform(0.7, 1.3)

    def note(self, fault, detail):
        self.faults[fault] += 1
        self.timeline.tell(f"{fault}: {detail}")

    def _kill(self):
        self.faults["kill"] += 1
        self.crash(self.chance.choice(self.machines), "between two steps")

    def freeze(self, machine=None):
        machine, seconds = machine or self.chance.choice(self.machines), self._a_while()
        self.note("freeze", f"{machine.name}, for {seconds:.1f}s")
        machine.program.freeze()
        self.fate.call_later(seconds, machine.program.thaw)

    def reboot(self, machine=None):
        machine = machine or self.chance.choice(self.machines)
        self.note("reboot", machine.name)
        self.judge.excuse_losses(machine)
        machine.cut_power()
        self._restart_later(machine)

    def _partition(self):
        worker = self.chance.choice([each for each in self.workers if each.runs] or self.workers)
        seconds = self.chance.uniform(1, 8)
        self.note("partition", f"{worker.name}, for {seconds:.1f}s")
        worker.cut_off_until = max(worker.cut_off_until, self.timeline.now + seconds)
        if worker.link and self.chance.random() < 0.5:
            worker.link.cut()

    def _kill_keeper(self):
        if keepers := [keeper for machine in self.machines for keeper in machine.keepers.values()]:
            self.kill_keeper(self.chance.choice(keepers))

    def kill_keeper(self, keeper):
        self.note("killed keeper", keeper.handle)
        self.judge.excused.add(keeper.handle)
        keeper.die()

    def _jump_clock(self):
        machine = self.chance.choice([self.server, *self.machines])
        seconds = self.chance.choice((-1, 1)) * self.chance.choice((8, 70, 3600, 86400))
        if self.timeline.now < STORMY_SECONDS:
            self.note("clock jump", f"{machine.name}, by {seconds}s")
            machine.wall_offset += seconds

    @property
    def disk_is_full(self):
        """The server's, which then takes no submission, and of a worker's log only its ending."""
        return self.timeline.now < self._full_until

    def _fill_disk(self):
        self.note("full disk", f"for {(seconds := self._a_while()):.1f}s")
        self._full_until = self.timeline.now + seconds

    def _take_database_away(self):
        self.note("database outage", f"for {(seconds := self._a_while()):.1f}s")
        self.unwritable_until = self.timeline.now + seconds
        if self.chance.random() < 0.5:
            self.unreadable_until = self.unwritable_until


@contextmanager
def simulator():
    """Gives a function that runs a seed, and returns its world or raises a Violation."""

    def run(seed, script=World.storm):
        rows.executescript(emptying)
        world, slice_jobs = World(seed, Path(folder, "machines"), database, rows), steps.SLICE_JOBS
        try:
            world.open()
            script(world)
            world.calm()
        except Exception as error:
            error.add_note(f"seed {seed}; `python -m tests.simulation --seed {seed}` tells all")
            error.story = world.timeline.story
            raise
        finally:
            world.close()
            steps.SLICE_JOBS = slice_jobs
            shutil.rmtree(world.folder)
        return world

    emptying = "".join(f"DELETE FROM {table};" for table in schema.metadata.tables)
    # All seeds share one engine, in memory, since compiling and syncing would be most of the cost.
    with (
        tempfile.TemporaryDirectory(prefix="dibs-simulation-", dir="/dev/shm") as folder,
        closing(database_at(f"{folder}/dibs.db")) as database,
        closing(sqlite3.connect(f"{folder}/dibs.db", isolation_level=None)) as rows,
        simulated_seams(),
    ):
        thresholds = gc.get_threshold()
        gc.set_threshold(20_000)  # it saves an eighth of the time
        try:
            yield run
        finally:
            gc.set_threshold(*thresholds)
