"""The real server and the real agent, each put together on a simulated machine."""

import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from dibs.backends.protocol import Backends
from dibs.backends.workers import Hub
from dibs.control.loop.runner import ControlLoop
from dibs.control.services.facade import Service
from dibs.model.backend_messages import AttemptEnded, RunOptions
from dibs.model.errors import NoRoom, Unavailable
from dibs.model.workers import Facts
from dibs.store import Store
from dibs.worker.agent import Agent
from tests.simulation.machines import Machine
from tests.simulation.timeline import Process


class FaultyDatabase:
    """The real one, as one server's process sees it."""

    def __init__(self, world, process):
        self._world, self._process = world, process
        self._has_room = False  # for one write on a full disk

    def reading(self):
        self._check("read", self._world.unreadable_until)
        return self._world.database.reading()

    def look_up(self, statement, parameters):
        self._check("read", self._world.unreadable_until)
        return self._world.database.look_up(statement, parameters)

    @contextmanager
    def writing(self):
        world = self._world
        self._check("write to", max(world.unreadable_until, world.unwritable_until))
        with world.database.writing() as connection:
            yield connection
            world.maybe_crash(self._process, "before a commit")
            self._maybe_fail("failed write")
            if not self._has_room:
                self.require_room()
        self._has_room = False
        world.judge.committed()
        world.maybe_crash(self._process, "after a commit")
        self._maybe_fail("write in doubt")

    def require_room(self):
        if self._world.disk_is_full:
            raise NoRoom("cannot write to the database: the disk is full")

    def make_room(self, changes):
        self._has_room = not changes.new_jobs
        return self._has_room

    def _check(self, action, until):
        self._world.require_alive(self._process)
        if self._world.timeline.now < until:
            raise Unavailable(f"cannot {action} the database: it is away")

    def _maybe_fail(self, fault):
        if self._world.strikes(fault):
            self._world.timeline.tell(fault)
            raise Unavailable(f"cannot write to the database: {fault}")


def _close_descriptors(lineup):
    """Does what the kernel would for a dead server, whose last steps may yet unwind."""
    for descriptor in (lineup._fifo, lineup._journal):
        if descriptor >= 0:
            os.close(descriptor)
    lineup._fifo = lineup._journal = -1
    lineup.is_enabled = False
    lineup._out.clear()
    lineup._waiting.clear()


class Server(Machine):
    service = None  # while it is up

    def start(self):
        self.program = process = Process(self.world.timeline, self)
        process.when_killed.append(lambda: setattr(self, "service", None))
        process.call_later(0, self._serve, process)

    def _serve(self, process):
        world = self.world

        class Mortal(Backends):
            def at(self, place):
                return Fallible(super().at(place))

        class Fallible:
            """A back end before whose effects the server may crash, and whose orders may raise."""

            def __init__(self, backend):
                self._backend = backend

            def __getattr__(self, name):
                if name in ("start", "stop", "retime", "release"):
                    return partial(self._act, name)
                return getattr(self._backend, name)

            def _act(self, name, subject, *arguments):
                world.maybe_crash(process, "between effects")
                ref, may_raise = getattr(subject, "ref", subject), name != "release"
                if may_raise:
                    world.errors.maybe_raise_in_effect(ref, f"{name}, before it acts")
                getattr(self._backend, name)(subject, *arguments)
                if may_raise:
                    world.errors.maybe_raise_in_effect(ref, f"{name}, after it has acted")

        def make_backends(report):
            def report_perhaps_twice(news):
                report(news)
                if isinstance(news, AttemptEnded) and world.strikes("repeated message"):
                    process.call_later(world.chance.uniform(0, 3), report, news)

            local = self.backend(store.installation, report_perhaps_twice)
            hub = Hub(local.files, report_perhaps_twice)
            hub.snapshot_source = local
            local.lineup.is_enabled = True
            process.when_killed.append(partial(_close_descriptors, local.lineup))
            return Mortal(local.files, local, hub, lineup=local.lineup)

        world.judge.server_woke()
        try:
            store = Store(FaultyDatabase(world, process))
            self.loop = ControlLoop(store, make_backends, self, world.settings)
            self.loop.start()
            self.service = Service(self.loop, "/configs")
            upkeep = process.create_task(self.service.snapshots.keep())
            upkeep.add_done_callback(lambda task: task.cancelled() or task.result())
        except Unavailable:
            world.crash(self, "at its start, without a database")


class Worker(Machine):
    link = None
    cut_off_until = 0.0
    dismissed = False

    def __init__(self, world, name, gpus, persistent=True):
        super().__init__(world, name, gpus)
        self.id, self._persistent = None, persistent
        os.makedirs(self.home.records_of(name))

    def start(self):
        self.program = Process(self.world.timeline, self)
        if not self.dismissed:
            self.program.create_task(self._work()).add_done_callback(
                lambda task: task.cancelled() or task.result()
            )

    async def _work(self):
        facts = Facts(
            instance=self.name,
            boot=self.boot,
            persistent=self._persistent,
            trust=("all",),
            run_options=RunOptions.__struct_fields__,
        )
        records = self.home.records_of(self.name)
        agent = Agent(lambda report: self.backend(self.name, report), records, "/", facts, None)
        await agent.run([SimpleNamespace(url="the server")], "token")
        self.dismissed = True
        self.world.timeline.tell(f"{self.name} is dismissed")
