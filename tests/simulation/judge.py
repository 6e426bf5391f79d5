"""The promises, checked at each step that could break one.

It goes by what the machines did, what people were told and the database's rows, and never by the
server's memory.
"""

import json
import math
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from dibs.model import worker_protocol
from tests.simulation.people import CAPABILITY, PARENT
from tests.simulation.windows import WindowJudge

_ENDED = ("completed", "failed", "cancelled")
_FAILURES = ("failed", "timed_out", "launch_failed", "stopped")
_loads = lru_cache(maxsize=512)(json.loads)


class Job(NamedTuple):
    number: int
    id: str
    status: str
    held: bool
    user_id: int
    group_id: str | None
    retry_of: str | None
    spec: str
    error: str | None
    moved_to: int | None
    group_number: int | None
    idempotency_key: str | None
    priority: int
    after_list: str | None  # what it follows, if its group keeps that

    def asked(self, option):
        if option == "after" and self.after_list:
            return _loads(self.after_list)
        return _loads(self.spec).get(option)

    @property
    def has_ended(self):
        return self.status in _ENDED

    @property
    def runs_once(self):
        return self.asked("interactive") and not self.asked("retries")

    @property
    def gpus(self):
        request = self.asked("request")
        return request.get("gpus", 0) * request.get("gpu_fraction", 1000) / 1000


_COLUMNS = ", ".join(Job._fields[:-1]).replace("priority", "COALESCE(priority_override, priority)")
_JOBS = f"""SELECT {_COLUMNS},
    (SELECT body FROM dependency_lists AS l WHERE (l.group_id, l.name) = (j.group_id, j.after_list))
    FROM jobs AS j"""


class Attempt(NamedTuple):
    number: int
    outcome: str | None
    exit_code: int | None
    parts: list


class Replica(NamedTuple):
    job: Job  # as it was when the attempt was committed
    attempt: int
    rank: int
    node: str
    fenced: bool
    silent: bool
    gpus: list
    is_to_stop: bool  # now, or for a window
    handle: str
    uuids: list
    stopping: str | None


class Judge:
    def __init__(self, world, rows):
        self._world, self._rows, self._fail = world, rows, world.timeline.fail
        self._timeout = world.settings["worker_timeout_seconds"]
        self.jobs, self._replicas, self.runs = {}, {}, {}  # by id; by handle; by handle
        self.deleted = set()  # the ids of those jobs that have only a tombstone
        self.may_be_deleted = []  # for each deletion that was asked for: whether it means a job
        self._attempts = {}  # the rows of each job, deleted or not, by its number
        self.last_change = 0.0  # when a job's row last changed
        self.welcomes = 0  # that workers were sent
        self._running = {}  # the replicas that have not ended, as they are stored, by handle
        self.to_be_stopped = set()  # those of them that are stored as stopping
        self._acknowledged, self._cancelled, self.may_be_cancelled = set(), set(), set()
        self._heard = {}  # when the server last answered each worker
        self._given_up = set()  # the handles of replicas that were written off unseen
        self.may_overlap = set()  # those of them for which a person took the risk
        self._requeued, self._forced = set(), set()  # as asked: a job's id and an attempt
        self.may_fail = set()  # the jobs for which an error was injected
        self.excused, self.removed = set(), set()  # handles that may be lost; workers
        self.outcomes = defaultdict(list)  # of each job's attempts, once the books are closed
        self._permits, self._handed_over = {}, set()  # a job for each handle; those it has locked
        self.seen, self._events_told = Counter(), 0
        self._windows = WindowJudge(world, rows, self.seen)

    def unfinished(self):
        waiting = [job.id for job in self.jobs.values() if job.status not in _ENDED]
        return waiting or [str(run) for run in self.living()]

    def running(self):
        return list(self._running.values())

    def records(self, kind):
        rows = self._rows.execute("SELECT key, body FROM records WHERE kind = ?", [kind])
        return {key: _loads(body) for key, body in rows}

    def successors(self):
        """The handle of each waiting job that a keeper may start, by its id, as stored."""
        row = self._rows.execute("SELECT value FROM meta WHERE key = 'successors'").fetchone()
        return (row and _loads(row[0])) or {}

    def has_attempt(self, handle):
        query = "SELECT 1 FROM attempts WHERE handle = ?"
        return self._rows.execute(query, [handle]).fetchone() is not None

    def jobs_ever_on(self, worker):
        return sorted({each.job.id for each in self._replicas.values() if each.node == worker.name})

    # What people were told

    def acknowledged(self, job_id):
        self._acknowledged.add(job_id)
        if job_id not in self.jobs:
            self._fail(f"{job_id} was acknowledged, and is not stored")

    def cancel_acknowledged(self, job_id):
        if self.jobs[job_id].status not in _ENDED:
            self._cancelled.add(job_id)

    def requeue_asked(self, job_id, attempt, force):
        self._requeued.add((job_id, attempt))
        if force:
            self._forced.add((job_id, attempt))

    # What is stored

    def committed(self):
        before, self.jobs = self.jobs, {row[1]: Job(*row) for row in self._rows.execute(_JOBS)}
        for old in before.values():
            new = self.jobs.get(old.id) or self._take_tombstone(old)
            if new is None or (old.status in _ENDED and new.status != old.status):
                self._fail(f"{old.id} was {old.status}, and is now {new and new.status}")
        self._note_changes(before)
        numbered, running = {job.number: job for job in self.jobs.values()}, {}
        query = "SELECT job_number, kind, cause FROM events WHERE number > ?"
        for number, kind, cause in self._rows.execute(query, [self._events_told]):
            self._world.timeline.tell(f"stored: {numbered[number].id} {kind}: {cause}")
            self._events_told += 1
            if kind in ("unwatched", "watched", "given_up"):
                self.seen[f"event {kind}"] += 1
        self.to_be_stopped = set()
        query = "SELECT job_number, number, stopping, parts FROM attempts WHERE outcome IS NULL"
        for number, attempt, stopping, parts in self._rows.execute(query):
            is_to_stop = bool(stopping or _loads(parts)[0].get("stop_for", {}).get("after"))
            for rank, part in enumerate(_loads(parts)):
                flags = "lease" in part, "silent" in part, part.get("gpus", []), is_to_stop
                flags += part["handle"], part.get("gpu_uuids", []), stopping
                replica = Replica(numbered[number], attempt, rank, part["node"], *flags)
                if "end" not in part:
                    running[part["handle"]] = replica
                    self.to_be_stopped |= {part["handle"]} if stopping else set()
        ended, added = self._running.keys() - running.keys(), running.keys() - self._running.keys()
        self._running = running
        for handle in sorted(ended):
            self._replica_ended(handle)
        started = [running[handle] for handle in sorted(added) if handle not in self._replicas]
        for handle in sorted(added - self._handed_over):
            if handle in self._replicas:
                self.seen["adopted back"] += 1
                self._given_up.discard(handle)
            else:
                self._replicas[handle] = running[handle]
                self._check_conditions(running[handle].job)
                if not handle.startswith(tuple(each.boot for each in self._world.machines)):
                    self.excused.add(handle)  # its machine has rebooted, unknown to the server
        self._windows.committed(running, added - self._handed_over)
        if added:
            self._check_quotas([running[handle] for handle in sorted(added)], running.values())
        for feature in self._world.features:
            feature.committed(before, started)

    def _take_tombstone(self, job):
        """Keeps a job that someone has deleted among the others, as it ended."""
        if job.id not in self.deleted:
            query = "SELECT status FROM tombstones WHERE id = ?"
            if (row := self._rows.execute(query, [job.id]).fetchone()) is None:
                return None
            ended = job._replace(status=row[0], error=job.error or "")
            if not any(is_meant(ended) for is_meant in self.may_be_deleted):
                self._fail(f"{job.id} was deleted, and nobody asked for that")
            if any(
                run.job_id == job.id and run.handle not in self._given_up for run in self.living()
            ):
                self._fail(f"{job.id} was deleted while it runs")
            self.seen["deletion"] += 1
            self.deleted.add(job.id)
            if not job.has_ended:  # its last attempt may have ended in the same commit
                self._attempts[job.number] = None
            job = ended
        self.jobs[job.id] = job
        return job

    def _note_changes(self, before):
        """Keeps the attempts of each job that has just ended, since a deletion takes them."""
        query = "SELECT number, outcome, exit_code, parts FROM attempts WHERE job_number = ?"
        for job in self.jobs.values():
            if job != before.get(job.id) and job.id not in self.deleted:
                self.last_change = self._world.timeline.now
            if job.has_ended and job.number not in self._attempts:
                rows = sorted(self._rows.execute(query, [job.number]))
                self._attempts[job.number] = [Attempt(*row[:3], _loads(row[3])) for row in rows]

    def _replica_ended(self, handle):
        """Only with cause may the server write off what it has not seen the end of."""
        replica, run = self._replicas[handle], self.runs.get(handle)
        worker = next((w for w in self._world.workers if w.name == replica.node), None)
        silent = worker and self._world.timeline.now - self._heard[worker] > self._timeout * 0.9
        if worker in self.removed or (worker and (replica.job.id, replica.attempt) in self._forced):
            self._given_up.add(handle)
            self.excused.add(handle)
            if not replica.fenced:
                self.may_overlap.add(handle)
        elif (silent and replica.fenced) or (handle in self.excused and not (run and run.lives)):
            self._given_up.add(handle)
            self.excused.add(handle)
        elif run and run.lives:
            self._fail(f"{run} still runs, and was written off without cause")

    def _check_conditions(self, job):
        now = self._world.server.wall()
        minute, window, at = now // 60 % 1440, job.asked("window"), job.asked("not_before")
        if job.held or job.id in self._cancelled:
            self._fail(f"{job.id} was started though it was held or cancelled")
        if window and (minute - window["opens"]) % 1440 >= (
            (window["closes"] - window["opens"]) % 1440
        ):
            self._fail(f"{job.id} was started outside its window")
        if at and at["at"] > now and not self._world.faults["clock jump"]:
            self._fail(f"{job.id} was started before its time")
        for dependency in job.asked("after") or ():
            wanted = _ENDED if dependency["any_end"] or dependency["failure"] else ("completed",)
            for other in self.jobs.values():
                named = dependency["on"] in (other.id, None if other.retry_of else other.group_id)
                if named and not any(each.status in wanted for each in self._tries_of(other)):
                    self._fail(f"{job.id} was started before {other.id}, which it is to follow")
            if dependency["failure"]:
                self.seen["start after a failure"] += 1
                if not self._ends_of(dependency) & {"failed", "cancelled"}:
                    self._fail(f"{job.id} was started, and {dependency['on']} has not failed")

    def _ends_of(self, dependency):
        named = (job for job in self.jobs.values() if dependency["on"] in (job.id, job.group_id))
        return {each.status for job in named for each in self._tries_of(job)}

    def _may_be_unmeetable(self, dependency):
        wrong = {"completed"} if dependency["failure"] else {"failed", "cancelled"}
        return not dependency["any_end"] and self._ends_of(dependency) & wrong

    def _tries_of(self, job):
        retries = (other for other in self.jobs.values() if other.retry_of == job.id)
        return [job, *(each for retry in retries for each in self._tries_of(retry))]

    def _check_quotas(self, added, running):
        settings, queues, users = self._world.settings, Counter(), Counter()
        for job in (replica.job for replica in running):
            gpus, queue = job.gpus, job.asked("queue")
            queues.update({name: gpus for name in (queue, PARENT.get(queue)) if name})
            users[job.user_id] += gpus
        for name, most in CAPABILITY.items():
            if queues[name] > most:
                self._fail(f"queue {name} holds {queues[name]} GPUs, past its capability of {most}")
        guarantees = self._world.guarantees
        held = sum(max(queues[q], guarantees.get(q, 0)) for q in CAPABILITY if q not in PARENT)
        if held > sum(machine.gpus for machine in self._world.machines):
            self._fail("a guarantee was eaten")
        if max(users.values()) > (settings["user_max_gpus"] or math.inf):
            self._fail("a user holds more than user_max_gpus")
        here = {r.job.id for r in running if r.node == "server" and r.job.gpus}
        if len(here) > (settings["local_job_max_concurrent"] or math.inf):
            self._fail("more jobs run than local_job_max_concurrent")
        for job in (replica.job for replica in added if replica.job.group_id):
            members = {each.job.id for each in running if each.job.group_id == job.group_id}
            if len(members) > job.asked("point").get("max_parallel", math.inf):
                self._fail(f"{job.group_id} runs {len(members)} jobs, past its max_parallel")

    # What the machines do

    def server_woke(self):
        """Each worker gets a full timeout."""
        self._heard = dict.fromkeys(self._world.workers, self._world.timeline.now)

    def frame_sent(self, worker, message):
        self.welcomes += isinstance(message, worker_protocol.Welcome)
        if isinstance(message, worker_protocol.Heard | worker_protocol.Welcome):
            self._heard[worker] = self._world.timeline.now

    def excuse_losses(self, machine):
        self.excused |= {h for h, replica in self._replicas.items() if replica.node == machine.name}

    def permit_taken(self, handle, predecessor):
        """Judges a successor when its turn comes, since the server stores its start only later."""
        job_ids = [job_id for job_id, stored in self.successors().items() if stored == handle]
        if not job_ids or (job := self.jobs[job_ids[0]]).status != "pending":
            self._fail(f"{handle} has a permit, and no such successor is stored")
            return
        self._world.timeline.tell(f"the keeper of {predecessor} takes the permit of {job.id}")
        self._permits[handle] = job
        self._check_conditions(job)
        for feature in self._world.features:
            feature.permit_taken(job, predecessor)

    def successor_locked(self, handle):
        flags = False, False, [], False, handle, [], None
        self._replicas[handle] = Replica(self._permits[handle], 1, 0, "server", *flags)
        self._handed_over.add(handle)
        self._windows.note_launch(handle)
        for feature in self._world.features:
            feature.successor_locked(handle)

    def run_began(self, run):
        """So what runs is what is stored, and the quotas that hold there hold on the machines."""
        if run.handle in self.runs:
            self._fail(f"{run} was started twice")
        if run.handle not in {*self._running, *self._given_up, *self.successors().values()}:
            self._fail(f"{run} began, and no such attempt is stored")
        self.runs[run.handle] = run
        for gpu in run.gpus:
            holders = [each for each in run.machine.runs.values() if gpu in each.gpus]
            if sum(each.part for each in holders) > 1:
                self._fail(f"a GPU is promised past its whole: to {', '.join(map(str, holders))}")
            self.seen["shared GPU"] += len(holders) > 1
        for other in self.living():
            self._check_overlap(other, run)
            self._check_overlap(run, other)
        for feature in self._world.features:
            feature.run_began(run)

    def _check_overlap(self, earlier, later):
        """Only a force or a removal excuses a run beside one that it comes after."""
        first, job = self.jobs[earlier.job_id], self._replicas[later.handle].job
        followed = {dependency["on"] for dependency in job.asked("after") or ()}
        if first.id == job.id:
            broken = earlier.attempt < later.attempt and "a job runs twice at once"
        elif job.id in (each.id for each in self._tries_of(first)):
            broken = "a retry runs beside its job"
        else:
            follows = followed & {first.id, None if first.retry_of else first.group_id}
            broken = follows and "a job runs beside one that it is to follow"
        if broken and earlier.handle in self.may_overlap:
            self.seen["overlap after a force or a removal"] += 1
        elif broken:
            self._fail(f"{broken}: {earlier}, and {later}")

    def living(self):
        return [run for machine in self._world.machines for run in machine.runs.values()]

    # At the end

    def close_the_books(self):
        # The repeat of a request whose job has been deleted is refused.
        if strays := self.jobs.keys() - self._acknowledged - self.deleted:
            self._fail(f"{strays} came of a request that was repeated or refused")
        keys = Counter(job.idempotency_key for job in self.jobs.values() if job.idempotency_key)
        if max(keys.values(), default=0) > 1:
            self._fail(f"the request {keys.most_common(1)[0][0]} made a second job")
        known = set()
        for job in self.jobs.values():
            if (attempts := self._attempts[job.number]) is None:
                known.update(h for h, run in self.runs.items() if run.job_id == job.id)
                continue
            for attempt in attempts:
                handles = [part["handle"] for part in attempt.parts]
                known.update(handles)
                self.outcomes[job.id].append(attempt.outcome)
                self.seen[f"attempt {attempt.outcome}"] += 1
                self._check_outcome(job, *attempt[:3], handles)
                for feature in self._world.features:
                    feature.check_attempt(job, attempt, [self.runs.get(h) for h in handles])
            self._check_end(job, self.outcomes[job.id])
        for handle in self.runs.keys() - known - self.excused:
            self._fail(f"{self.runs[handle]} ran, and is in no job's story")
        self._world.timeline.check()

    def _check_outcome(self, job, attempt, outcome, code, handles):
        runs = [self.runs.get(handle) for handle in handles]
        codes = [run and run.result.get("exit_code") for run in runs]
        if outcome is None:
            self._fail(f"{job.id} is {job.status}, and its attempt {attempt} never ended")
        is_booking = job.asked("booking")  # which completes when its time is up
        whole = [run and (run.timed_out if is_booking else run.cause == "itself") for run in runs]
        if (outcome == "completed" and not all(whole)) or (outcome == "failed" and not any(whole)):
            self._fail(f"{job.id}.{attempt} is stored as {outcome}, and did not run to its end")
        if outcome in ("completed", "failed") and code not in codes and not is_booking:
            self._fail(f"{job.id}.{attempt} is stored with exit code {code}, and gave {codes}")
        if outcome == "requeued" and (job.id, attempt) not in self._requeued:
            self.seen["stopped for a window"] += 1
            if (job.id, attempt) not in self._windows.threatened:
                self._fail(f"{job.id}.{attempt} was requeued, and nobody asked for that")
        if outcome == "timed_out" and not job.asked("time_limit"):
            self._fail(f"{job.id}.{attempt} timed out, and has no time limit")
        fenced = any(self._replicas[handle].fenced for handle in handles)
        if outcome == "lost" and len(handles) == 1 and not (fenced or self.excused & {*handles}):
            self._fail(f"{job.id}.{attempt} was lost without cause")
        for rank, run in enumerate(
            runs if outcome == "completed" and job.id not in self.deleted else ()
        ):
            log = self._world.server.loop.backends.files.read_log(job.id, attempt, 0, rank)
            if run and log.decode() != run.output:
                self._fail(f"the log of {run} is {log}")

    def _check_end(self, job, outcomes):
        failures = sum(outcome in _FAILURES for outcome in outcomes)
        last, is_booking = outcomes[-1] if outcomes else None, job.asked("booking")
        asked = (
            {job.id, job.group_id} & self.may_be_cancelled
            or any(map(self._may_be_unmeetable, job.asked("after") or ()))
            or (job.runs_once and last in ("evicted", "requeued"))
            or (is_booking and (job.id, 1) in self._windows.threatened)
        )
        is_lost = outcomes.count("lost") == (1 if is_booking or job.runs_once else 3)
        is_missed = is_booking and not outcomes and "its time passed" in (job.error or "")
        if erred := job.status == "failed" and job.error.startswith("dibs could not"):
            self.seen["job failed by an error"] += 1
            if job.id not in self.may_fail:
                self._fail(f"{job.id} failed for an error that was not its own: {job.error}")
            if job.id not in job.error:
                self._fail(f"the error of {job.id} does not name it: {job.error}")
        overran = (
            "completed" in outcomes[:-1]
            or "error" in outcomes[:-1]
            or outcomes[:-1].count("lost") >= 3
            or failures > job.asked("retries") + 1
        )
        if (
            overran
            or not {
                "completed": outcomes[-1:] == ["completed"] and job.id not in self._cancelled,
                "failed": (erred or failures > job.asked("retries") or is_lost or is_missed)
                and job.id not in self._cancelled,
                "cancelled": asked,
            }[job.status]
        ):
            self._fail(f"{job.id} is {job.status} after attempts that were {outcomes}")
