"""The trees that jobs with a snapshot have on nodes, and the nodes that those keep a job to."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import pairwise

from msgspec.structs import replace

from dibs.control.state.records import Records
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.job import Attempt, JobRecord
from dibs.model.node import Place
from dibs.model.snapshots import HeldTree, TreeOrder
from dibs.model.transaction import Changes
from dibs.store.reader import Reader


def line_of(job: JobRecord) -> str:
    """Returns the id of the first job of the retries that the job is one of."""
    return (job.spec.snapshot and job.spec.snapshot.line) or job.id


class Trees:
    def __init__(self, state: StateView, reader: Reader, changes: Callable[[], Changes]) -> None:
        self._state = state
        self.held = Records("tree", HeldTree, reader, changes)  # by folder
        self._folders = defaultdict[str, set[str]](set)  # by line
        self._users = defaultdict[str, set[str]](set)  # the unfinished jobs that need each line
        for folder, tree in self.held.items():
            self._folders[tree.line].add(folder)
        # The lines whose trees may be due a survey, or their removal.
        self.unsettled: set[str] = set(self._folders)

    def track(self, job: JobRecord) -> None:
        """Notes which trees a job with a snapshot needs. Call it after any change to the job."""
        assert job.spec.snapshot is not None
        for line in filter(None, (line_of(job), job.spec.snapshot.follows)):
            self._users[line].add(job.id)
            if job.ended:
                self._users[line].remove(job.id)
                if not self._users[line]:
                    del self._users[line]
            if line in self._folders:
                self.unsettled.add(line)

    def in_line(self, line: str) -> list[HeldTree]:
        trees = (self.held[folder] for folder in self._folders.get(line, ()))
        return sorted(trees, key=lambda tree: (-tree.used_at, tree.rank))

    def of(self, job: JobRecord) -> list[HeldTree]:
        """Returns the trees that the job runs in, or ran in last, newest first."""
        copy = job.spec.snapshot and job.spec.snapshot.copy
        return [
            tree
            for tree in self.in_line(line_of(job))
            if (tree.order.copy == copy or tree.job_id == job.id) and not tree.discarded
        ]

    def users_of(self, line: str) -> list[JobRecord]:
        """Returns the unfinished jobs that run in a line's trees, or start from them."""
        jobs = self._state.jobs
        return [jobs[job_id] for job_id in self._users.get(line, ()) if job_id in jobs]

    def is_running(self, tree: HeldTree) -> bool:
        """Whether a job may be writing in the tree."""
        folder = tree.order.folder
        return any(
            job.running_attempt and folder in (t.order.folder for t in self.of(job))
            for job in self.users_of(tree.line)
        )

    def awaited_by(self, job: JobRecord) -> list[HeldTree]:
        """Returns the trees that a job must find: its last attempt's, or its earlier step's."""
        if (snapshot := job.spec.snapshot) is None:
            return []
        own = [tree for tree in self.of(job) if tree.order.copy == snapshot.copy]
        replicas = job.spec.replicas
        if not (found := _last_if_written(own, replicas)) and snapshot.follows and not job.awaits:
            found = _last_if_written(self.in_line(snapshot.follows), replicas)
        return found

    def nodes_for(self, job: JobRecord) -> frozenset[str]:
        """Returns the only nodes that a waiting job may start on, or none if any will do."""
        trees = self.awaited_by(job)
        # No node has an empty name, so a tree whose machine is gone keeps the job waiting.
        names = {self.node_of(tree) or "" for tree in trees}
        if any(tree.is_shared for tree in trees):
            names |= {name for name, node in self._state.scheduler.nodes.items() if node.shared_fs}
        return frozenset(names)

    def most_per_node(self, job: JobRecord) -> int | None:
        """Returns how many replicas a node may take, if a gang must find trees on several."""
        trees = self.awaited_by(job)
        if len(trees) < 2 or any(tree.is_shared for tree in trees):
            return None
        firsts = [0, *sorted(tree.rank for tree in trees)[1:], job.spec.replicas]
        return max(after - first for first, after in pairwise(firsts))

    def node_of(self, tree: HeldTree) -> str | None:
        """Returns the name that a tree's node has now; None if another machine has its place."""
        if tree.worker_id:
            worker = self._state.workers.get(tree.worker_id)
            is_same = worker and worker.facts and worker.facts.instance == tree.machine
            return worker.name if worker and is_same else None
        backends, order = self._state.backends, tree.order
        is_here = tree.machine == backends.local.node.name or tree.is_shared
        if is_here or backends.files.has_tree(order.folder, order.account is not None):
            return self._state.fleet.local.name
        return None

    def route_to(self, tree: HeldTree) -> AttemptRef | None:
        """Returns the reference by which a stream reaches a tree, or None if its node is away."""
        if (node := self.node_of(tree)) is None:
            return None
        if tree.worker_id and not self._state.backends.workers.presence(tree.worker_id).ready:
            return None
        place = Place.WORKER if tree.worker_id else Place.LOCAL
        return AttemptRef(tree.job_id, 0, tree.order.folder, tree.rank, place, node)

    def kept_on(self, worker_id: str) -> list[HeldTree]:
        """Returns the trees that are on a worker's own disk."""
        return [t for t in self.held.values() if t.worker_id == worker_id and not t.is_shared]

    def plan(
        self, job: JobRecord, attempt: Attempt, accounts: Collection[str | None]
    ) -> list[HeldTree]:
        """Returns the tree of each replica of a new attempt. Those on one node have the same."""
        snapshot, state = job.spec.snapshot, self._state
        assert snapshot is not None
        own = {self.node_of(t): t for t in reversed(self.of(job)) if t.order.copy == snapshot.copy}
        awaited = self.awaited_by(job)
        earlier = {self.node_of(t): t for t in awaited if t.line == snapshot.follows}
        was_shared = any(tree.is_shared and tree.line == line_of(job) for tree in awaited)
        trees: dict[str, HeldTree] = {}
        for rank, (replica, account) in enumerate(zip(attempt.parts, accounts, strict=True)):
            had, before = own.get(replica.node), earlier.get(replica.node)
            worker = state.fleet.worker_named(replica.node)
            facts = worker.facts if worker and replica.place is Place.WORKER else None
            has_results = any(t and t.survey and t.survey.files for t in (had, before))
            order = TreeOrder(
                folder=had.order.folder if had else f"{job.id}-{secrets.token_hex(4)}",
                copy=snapshot.copy,
                user_id=job.user_id,
                account=account,
                digest=snapshot.digest,
                earlier=before.order.folder if before else None,
                resumes=has_results or (had.is_shared if had else was_shared),
                awaits_delivery=facts is not None,
            )
            tree = HeldTree(
                order=order,
                line=line_of(job),
                job_id=job.id,
                worker_id=worker.id if worker and facts else None,
                machine=facts.instance if facts else state.backends.local.node.name,
                node=replica.node,
                rank=rank,
                used_at=attempt.started_at,
            )
            trees.setdefault(replica.node, tree)
        return [trees[replica.node] for replica in attempt.parts]

    def put(self, tree: HeldTree, **changes: object) -> None:
        self.held.put(tree.order.folder, replace(tree, **changes))
        self._folders[tree.line].add(tree.order.folder)
        self.unsettled.add(tree.line)

    def forget(self, tree: HeldTree) -> None:
        self.held.remove(tree.order.folder)
        self._folders[tree.line].remove(tree.order.folder)
        if not self._folders[tree.line]:
            del self._folders[tree.line]

    def take_unsettled(self) -> set[str]:
        lines, self.unsettled = self.unsettled, set()
        return lines


def _last_if_written(trees: list[HeldTree], replicas: int) -> list[HeldTree]:
    """Returns the newest attempt's trees for that many ranks, unless all are known to be empty."""
    last = [tree for tree in trees if tree.used_at == trees[0].used_at and not tree.discarded]
    last = [tree for tree in last if tree.rank < replicas]
    return last if any(tree.is_shared or tree.may_have_results for tree in last) else []


def snapshots_in_use(state: StateView, user_id: int | None = None) -> dict[int, list[str]]:
    """Returns the snapshots of unfinished jobs, by user."""
    digests = defaultdict[int, set[str]](set)
    for job in state.jobs.values():
        if job.spec.snapshot and user_id in (None, job.user_id):
            digests[job.user_id].add(job.spec.snapshot.digest)
    return {user: list(its) for user, its in digests.items()}
