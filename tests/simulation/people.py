"""The load: people who submit jobs and change their minds, and ask again until they hear back."""

import asyncio
import json

from dibs.control.jobs import actions, requeue
from dibs.control.jobs.lookup import resolve
from dibs.control.nodes import drains, worker_admin
from dibs.control.people import users
from dibs.control.queues import apply
from dibs.manifests.queues import read_manifests
from dibs.model.errors import DibsError, Unavailable
from dibs.model.submission import Edit, JobOptions, Submission
from tests.simulation.timeline import Process

GPU = "nvidia.com/gpu"
# Of seven GPUs. `lab` is the parent of `a` and `b`.
CAPABILITY = {"lab": 6, "a": 4, "b": 5, "default": 3}
DESERVED = {"lab": 4, "a": 2, "b": 2, "default": 2}
PARENT = {"a": "lab", "b": "lab"}
IDLE_TIMEOUT_SECONDS = 2  # of `lab`, and so of its children


def _manifest(name, guarantees):
    spec = {"capability": {GPU: CAPABILITY[name]}, "deserved": {GPU: DESERVED[name]}}
    spec |= {"guarantee": {"resource": {GPU: guarantees[name]}}} if name in guarantees else {}
    spec["parent"] = PARENT.get(name, "root")
    metadata = {"name": name}
    if name == "lab":
        metadata["annotations"] = {"dibs/idle-timeout": f"{IDLE_TIMEOUT_SECONDS}s"}
    return {"kind": "Queue", "metadata": metadata, "spec": spec}


class People:
    def __init__(self, world):
        self._world, self._chance, self._judge = world, world.chance, world.judge
        self.process = Process(world.timeline)
        self._errands, self.users, self._submitting = [], [], 0
        self._jobs, self.groups = {}, {}  # the owner of each that was acknowledged, by id

    def set_up(self):
        manifests = json.dumps([_manifest(name, self._world.guarantees) for name in CAPABILITY])

        def all_at_once(state):
            owner = state.directory.owner
            self.users += [owner, users.add_user(state, owner, users.NewUser("bob", "lead"))[0]]
            apply.apply(state, owner, read_manifests(manifests, "the queues"), False)
            for worker in self._world.workers:
                worker.id = worker_admin.add(state, owner, worker_admin.NewWorker(worker.name))[
                    0
                ].id

        server = self._world.server
        server.program.create_task(server.loop.do(all_at_once))

    def come(self, within):
        chance = self._chance
        changes = [self._cancel, self._hold, self._retry, self._edit, self._edit, self._maintain]
        errands = [(self._submit, 0.4)] * chance.randint(3, 6)
        changes += [self._requeue, self._requeue]
        errands += [(change, 1) for change in chance.choices(changes, k=chance.randint(1, 5))]
        errands += [(self._give_up, 1)] * chance.choice((0, 0, 1))
        errands += [(self._announce_window, 0.5)] * chance.choice((0, 0, 1, 2))
        errands += [each for feature in self._world.features for each in feature.errands()]
        for request, share in errands:
            self.begin(self._at(chance.uniform(0.1, within * share), request))

    def begin(self, errand):
        self._errands.append(self.process.create_task(errand))

    def owner_of(self, job):
        return next(user for user in self.users if user.id == job.user_id)

    def may_yet_submit(self):
        return self._submitting > 0

    def are_busy(self):
        return not all([request.done() and not request.result() for request in self._errands])

    async def _at(self, moment, request):
        await asyncio.sleep(moment)
        await request()

    async def ask(self, what, request):
        """Returns the answer, or None for a refusal."""
        world = self._world
        while True:
            if service := world.server.service:
                world.timeline.tell(f"asked: {what}")
                asking = world.server.program.create_task(self._answer(request, service))
                heard = asyncio.Event()
                asking.add_done_callback(lambda _, heard=heard: heard.set())
                await heard.wait()
                if not (asking.cancelled() or asking.exception() or world.strikes("lost reply")):
                    answer = asking.result()
                    if not isinstance(answer, Unavailable):
                        refused = isinstance(answer, DibsError)
                        world.timeline.tell(f"{what}: {answer if refused else 'acknowledged'}")
                        return None if refused else answer
            await asyncio.sleep(self._chance.uniform(0.2, 1.5))

    async def _answer(self, request, service):
        try:
            return await request(service)
        except DibsError as error:
            return error
        except Exception as error:
            self._world.timeline.fail(f"a request ended in {error!r}")
            raise

    def find(self, user, reference):
        return resolve(self._world.server.loop.state, user, reference)

    def _pick(self, ended=False):
        """A job or a group, and its owner."""
        stored = self._judge.jobs
        jobs = [j for j in self._jobs if (stored[j].status in ("failed", "cancelled")) == ended]
        jobs = [j for j in jobs if stored[j].status != "completed"]
        target = self._chance.choice([*jobs, *self.groups, None][: len(jobs) + 2 or None])
        return target, (self._jobs | self.groups).get(target)

    def _conditions(self):
        chance, earlier = self._chance, [*self._jobs, *self.groups]
        options = [{"at": "+3s"}, {"at": "2027-01-15 12:00"}, {"window": "12:00-13:00"}]
        options += [{"window": "12:01-12:00"}]
        if earlier:
            kinds = ("after", "after_any", "after_failed")
            options += [{kind: [chance.choice(earlier)]} for kind in kinds * 2]
            options += [{kind: [chance.choice(earlier)] for kind in chance.sample(kinds, 2)}]
        chosen = chance.choice(options)
        return chosen | {"timezone": "UTC"} if chosen.keys() & {"at", "window"} else chosen

    async def _submit(self):
        chance, name = self._chance, self._world.token_hex(3)
        options = {
            "command": ["job", chance.choice(("0", "1", "3", "11")), chance.choice("00001")],
            "queue": chance.choice(("a", "a", "a", "b", "b", "default")),
            "gpus": chance.choice((0, 1, 1, 2, 2, 2, 0.5, 0.25)),
            "target": chance.choice(("auto", "auto", "auto", "worker", "local")),
            "fence": chance.random() < 0.35,
            "retries": chance.choice((0, 0, 1)),
            "time_limit": chance.choice((None, None, None, 2, 30)),
            "priority": chance.choice((None, None, 30)),
        }
        shape = chance.random()
        if shape < 0.2:
            options |= {"nodes": 2, "gpus": 1}
        elif shape < 0.4:
            options |= {"array": "1-3", "max_parallel": chance.choice((1, 2))}
        options |= self._conditions() if chance.random() < 0.3 else {}
        for feature in self._world.features:
            feature.shape(options)
        job = Submission(**{"name": name, "cwd": "/", "grace": 1} | options)
        await self.submit(f"submit {name} {options}", job, name)

    async def submit(self, what, job, key):
        user = self._chance.choice(self.users)
        await self._ask_for_jobs(user, what, lambda s: s.submissions.submit(user, job, key))

    async def _retry(self):
        (target, user), key = self._pick(ended=True), self._world.token_hex(3)

        def retry(service):
            if target[0] == "g":
                return service.retries.retry_group(user, target, False, JobOptions(), key)
            return service.retries.retry(user, target, JobOptions(), key)

        if target:
            await self._ask_for_jobs(user, f"retry {target}", retry)

    async def _ask_for_jobs(self, user, what, request):
        self._submitting += 1
        submitted = await self.ask(what, request)
        self._submitting -= 1
        for job in submitted.result if submitted else ():
            self._judge.acknowledged(job.id)
            self._jobs[job.id] = user
            self.groups |= {job.group_id: user} if job.group_id else {}

    async def _cancel(self):
        target, user = self._pick()

        def cancel(service):
            found = self.find(user, target)
            return service.do(actions.cancel_named, user, [found if target[0] == "g" else target])

        if target:
            self._judge.may_be_cancelled.add(target)
            for job in await self.ask(f"cancel {target}", cancel) or ():
                self._judge.cancel_acknowledged(job.id)

    async def _requeue(self):
        if running := [each for each in self._judge.running() if each.job.id in self._jobs]:
            await self._ask_to_requeue(self._chance.choice(running), self._chance.random() < 0.3)

    async def _give_up(self):
        """Watches for a while, and gives up a job that is marked."""
        for _ in range(10):
            if silent := [r for r in self._judge.running() if r.silent and r.job.id in self._jobs]:
                return await self._ask_to_requeue(self._chance.choice(silent), force=True)
            await asyncio.sleep(0.5)
        return None

    async def _ask_to_requeue(self, replica, force):
        job_id, attempt = replica.job.id, replica.attempt
        self._judge.requeue_asked(job_id, attempt, force)
        await self.ask(
            f"requeue {job_id}.{attempt}, force={force}",
            lambda s: s.do(requeue.requeue, self._jobs[job_id], job_id, force, attempt),
        )

    async def _hold(self):
        target, user = self._pick()

        def set_held(held):
            if target in self.groups:
                return lambda s: s.do(actions.set_group_held, user, self.find(user, target), held)
            return lambda service: service.do(actions.set_held, user, target, held)

        if target:
            await self.ask(f"hold {target}", set_held(True))
            await asyncio.sleep(self._chance.uniform(0, 5))
            await self.ask(f"release {target}", set_held(False))

    async def _edit(self):
        chance, (target, user) = self._chance, self._pick()
        options = [{"time_limit": chance.choice((3, 30))}, {"gpus": 1}, self._conditions()]
        options += [{"queue": chance.choice("ab")}, {"before": self._pick()[0]}, {"priority": 40}]
        options += [{"max_parallel": chance.choice((1, 3))}] * 4 * (target in self.groups)
        edit = Edit(**(stated := chance.choice(options)))
        if target:
            what = f"edit {target} {stated}"
            await self.ask(what, lambda s: s.editing.edit(user, self.find(user, target), edit))

    async def _announce_window(self):
        chance, owner = self._chance, self.users[0]
        node = chance.choice(("server", "w1", "w2", None))
        form = drains.NewDrain(
            node=node,
            all=node is None,
            gpu=chance.choice((None, 0)) if node else None,
            at=f"+{chance.choice((3, 4, 6))}s",
            duration=chance.choice((1, 3)),
        )
        made = await self.ask(f"drain {form}", lambda s: s.do(drains.drain, owner, form))
        if made and chance.random() < 0.25:
            await asyncio.sleep(chance.uniform(0, 5))
            which = drains.Resumption(id=made.drain.id)
            await self.ask(f"resume {which}", lambda s: s.do(drains.resume, owner, which))

    async def _maintain(self):
        owner, (first, second) = self.users[0], self._world.workers
        if self._chance.random() < 0.5:
            self._judge.removed.add(second)
            await self.ask(
                "remove w2", lambda s: s.do(worker_admin.remove, owner, second.name, True)
            )
        else:
            await self.ask("drain w1", lambda s: s.do(worker_admin.drain, owner, first.name, None))
            await asyncio.sleep(self._chance.uniform(0, 5))
            await self.ask("resume w1", lambda s: s.do(worker_admin.resume, owner, first.name))
