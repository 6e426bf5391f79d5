"""The real controller, scheduler and store, turn by turn, with a clock and a back end by hand."""

import json
from itertools import count
from typing import ClassVar

from dibs.backends.protocol import WITH_KEEPERS, Backend, Backends
from dibs.control.drafting import sweeps
from dibs.control.drafting.spec import Context, draft_submission
from dibs.control.drafting.start_conditions import references_in
from dibs.control.jobs import admission, roll_forward
from dibs.control.jobs.edits import group_edits
from dibs.control.jobs.staging import in_this_turn
from dibs.control.loop.controller import Controller
from dibs.control.people import users
from dibs.control.state.bulk.steps import at_once
from dibs.home import account_name
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.node import Node, Place
from dibs.model.people import Level, User
from dibs.model.submission import Submission
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.job_files import JobFiles
from dibs.store import Store
from tests.support.programs.predictor import CLOUD_CONFIG

ALICE = User(1, account_name(), Level.ADMIN)  # who runs the server
BOB = User(2, "bob", Level.ADMIN)
CLOUD_FILES = {"config.json": json.dumps(CLOUD_CONFIG)}


class HandClock:
    boot = "first"

    def __init__(self):
        self.wall_time, self.uptime = 1_800_000_000.0, 500.0

    def wall(self):
        return self.wall_time

    def monotonic(self):
        return self.uptime

    def advance(self, seconds):
        self.wall_time += seconds
        self.uptime += seconds


class NotingBackend(Backend):
    capabilities = WITH_KEEPERS

    def __init__(self, gpus):
        devices = SimulatedGpus(gpus).discover().devices
        self.node = Node(name="box", devices=devices, resources={"cpu": 8000}, place=Place.LOCAL)
        self.gpu_use, self.files = {}, JobFiles("/logs", "/snapshots", "/shared")
        self.launches, self.stops, self.released = {}, [], []
        self._handles, self.time_limits = count(), {}

    def new_handle(self):
        return f"handle-{next(self._handles)}"

    def busy_ports(self):
        return set()

    def start(self, launch):
        self.launches[launch.ref.job_id] = launch

    def stop(self, ref):
        self.stops.append(ref.job_id)

    def retime(self, ref, seconds):
        self.time_limits[ref.job_id] = seconds

    def adopt(self, running):
        self.adopted = [replica.ref.job_id for replica in running]

    def release(self, ref):
        self.released.append(ref.job_id)

    def erase(self, jobs):
        self.erased = list(jobs)


class NoWorkers(Backend):
    capabilities = WITH_KEEPERS


class NotingCloud(Backend):
    is_private = False

    def __init__(self):
        self.launches, self.stops = {}, []

    start, stop = NotingBackend.start, NotingBackend.stop


class Rig:
    # tests/databases.py sets the one for each test, and closes the others after it.
    new_database = None
    all: ClassVar = []

    def __init__(self, folder, gpus="a100:1", db=None, **settings):
        self.db = db or self.new_database() or str(folder / "dibs.db")
        self.store = Store.open(self.db)
        self.all.append(self)
        self.clock, self.backend, self.cloud = HandClock(), NotingBackend(gpus), NotingCloud()
        self.workers, self.lineup = NoWorkers(), None
        self.settings = {"default_unix_user": "nobody", "trusted_users": "all"} | settings
        self._start()
        self.add_user(BOB.name, "admin")

    @property
    def state(self):
        return self.controller.state

    def add_user(self, name, role="researcher", team=None):
        return self.run(users.add_user, users.NewUser(name, role, team))[0]

    def run(self, use_case, *args, caller=ALICE):
        return self.do(lambda state: use_case(state, caller, *args))

    def run_in_steps(self, use_case, *args, caller=ALICE):
        return self.do(lambda state: in_this_turn(state, at_once(use_case(state, caller, *args))))

    def edit_group(self, group_id, **stated):
        checked = at_once(group_edits.check(self.state, group_id, group_edits.GroupEdit(**stated)))
        self.run(group_edits.change, checked)

    def finish_bulk_changes(self):
        while self.controller.is_loaded and self.state.bulk.has_work:
            assert self.controller.turn([roll_forward.advance]) == [None]

    def restart(self):
        self.store.close()
        self.store = Store.open(self.db)
        self._start()

    def _start(self):
        places = self.backend, self.workers, self.cloud
        backends = Backends(self.backend.files, *places, lineup=self.lineup)
        self.controller = Controller(self.store, backends, self.clock, self.settings)
        self.controller.recover()
        self.controller.turn()

    def do(self, command):
        (result,) = self.controller.turn([command])
        if isinstance(result, Exception):
            raise result
        self.finish_bulk_changes()
        return result

    def submission(self, caller=ALICE, once=None, gpus=1, **options):
        if options.get("target") == "cloud":
            options = {"config_name": "c", "config_files": CLOUD_FILES} | options
        elif "config_name" not in options:
            options |= {"command": ["true"], "gpus": gpus}
        drafts = self.drafts(**options)
        return lambda state: admission.admit(state, caller, drafts, once).jobs[0].id

    def context(self, options):
        ids = {name: name for name in references_in(options)}
        return Context(self.state.settings, "/configs", now=self.clock.wall(), ids=ids)

    def drafts(self, **options):
        submission = Submission(**options)
        draft = draft_submission(submission, context := self.context(submission))
        return sweeps.expand(draft, submission, context) if submission.makes_group else [draft]

    def sweep(self, caller=ALICE, command=("true",), **options):
        """The id of the group, and those of its jobs."""
        drafts = self.drafts(command=list(command), **options)
        jobs = self.run(admission.admit, drafts, None, caller=caller).jobs
        return jobs[0].group_id, [job.id for job in jobs]

    def submit(self, *args, **options):
        return self.do(self.submission(*args, **options))

    def end(self, job_id, ending=Ending.EXITED, **facts):
        if ending is Ending.EXITED and "signal" not in facts:
            facts.setdefault("exit_code", 0)
        launch = (self.backend.launches | self.cloud.launches)[job_id]
        report = AttemptEnded(ref=launch.ref, ending=ending, **facts)
        self.controller.turn([], [report])
        self.finish_bulk_changes()
        return report

    def wait(self, seconds):
        self.clock.advance(seconds)
        self.controller.turn()
        self.finish_bulk_changes()

    def job(self, job_id):
        """As it is stored."""
        with self.store.read() as reader:
            return reader.job(job_id)

    def statuses(self, *job_ids):
        return [self.job(job_id).status for job_id in job_ids]
