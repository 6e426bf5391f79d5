"""Takes a client's snapshot, and connects it to what a job wrote."""

from dibs.control.services.streams.call import StreamCall
from dibs.control.state.trees import snapshots_in_use
from dibs.control.state.trust import authors_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptRef
from dibs.model.errors import Forbidden, Invalid, NodeAway, NotFound, TooLarge
from dibs.model.job import JobRecord, ref_to
from dibs.model.snapshots import TreeOrder
from dibs.model.streams import Fetch, SnapshotTask, Upload
from dibs.model.units import format_size
from dibs.node.streams.low_priority import SERVERS_PATIENCE, LowPriorityStream


async def serve_upload(call: StreamCall, request: Upload) -> None:
    """Takes a snapshot into its submitter's own store."""
    call.require_submitter()
    state, user_id = call.loop.state, call.caller.id
    own = (t for t in state.trees.held.values() if t.order.user_id == user_id and t.is_unfetched)
    taken, most = sum(t.survey.size for t in own if t.survey), state.settings.max_unfetched
    if most and taken > most:
        raise TooLarge(
            f"your jobs' unfetched files take {format_size(taken)}, and max_unfetched is "
            f"{format_size(most)}; `dibs files` lists them, to fetch or discard"
        )
    limit, in_use = state.settings.max_snapshot_storage, snapshots_in_use(state, user_id)
    task = SnapshotTask("receive", user_id, digest=request.digest, limit=limit, in_use=in_use)
    await call.accept()
    await call.loop.backends.local.serve_stream(AttemptRef("", 0, ""), task, _transfer(call))


async def serve_fetch(call: StreamCall, request: Fetch) -> None:
    """Connects a client to one of a job's trees."""
    state, job = call.loop.state, call.job
    if (snapshot := job.spec.snapshot) is None and not state.trees.of(job):
        where = f", in {job.spec.cwd}" if job.spec.cwd else ""
        has = "no snapshot that dibs keeps" if job.spec.snapshot_of else "no snapshot"
        raise Invalid(f"job {job.id} has {has}, so its files are where it wrote them{where}")
    # The newest trees are listed first, and the empty ones of earlier attempts do not count.
    trees = [tree for tree in state.trees.of(job) if tree.is_shared or tree.may_have_results]
    tree = next((each for each in trees if request.folder in (None, each.order.folder)), None)
    if tree:
        order, ref = tree.order, state.trees.route_to(tree)
        if ref is None:
            raise NodeAway(
                f"what job {job.id} wrote is on {tree.node}, which is away; fetch it when that "
                "is back"
            )
    elif request.folder is not None:
        raise NotFound(f"job {job.id} no longer has that tree")
    elif snapshot and job.attempts:
        order, ref = _shared_copy_of(state, job)
        if not call.loop.backends.at(ref.place).is_in_reach(ref):
            raise NotFound(f"dibs keeps no files of job {job.id}, and {ref.node} is away")
    else:
        raise NotFound(f"job {job.id} has not started, so it has written nothing")
    call.require_trust(ref)
    node = state.scheduler.nodes.get(ref.node)
    # The submitter names their copy, so it could be any folder of the account that jobs run as.
    if not (tree and tree.survey and not tree.is_shared):
        if node and not node.trusts(authors_of(state.directory, job)):
            raise Forbidden(f"{ref.node} no longer trusts {job.user}, so it hands over no files")
        present = state.directory.account_on_root_worker(call.caller, state.settings)
        if call.caller.id == job.user_id and order.account not in (None, present):
            raise Forbidden(
                f"job {job.id} ran as {order.account}, which is no longer your Unix account; an "
                "admin can fetch its files"
            )
    is_final = bool(tree and not state.trees.is_running(tree))
    await call.audit("job.fetch", f"its files on {ref.node}")
    await call.accept(
        job_id=job.id,
        node=ref.node,
        rank=ref.rank if tree and tree.used_at == trees[0].used_at else None,
        others=[each.order.folder for each in trees if each is not tree],
        is_own=call.caller.id == job.user_id,
        copy=snapshot.copy if snapshot else job.spec.cwd,
        cwd=job.spec.cwd,
        original=snapshot.original if snapshot else job.spec.cwd,
        folder=order.folder,
        used_at=tree.used_at if tree and is_final else None,
    )
    task = SnapshotTask("fetch", job.user_id, order)
    await call.loop.backends.at(ref.place).serve_stream(ref, task, _transfer(call))


def _transfer(call: StreamCall) -> LowPriorityStream:
    return LowPriorityStream(call.stream, lambda: call.loop.last_end, SERVERS_PATIENCE)


def _shared_copy_of(state: StateView, job: JobRecord) -> tuple[TreeOrder, AttemptRef]:
    """Returns the way to the copy on the submitter's disk, which outlasts the server's note."""
    assert job.spec.snapshot is not None
    ref, account = ref_to(job, job.attempts[-1]), job.attempts[-1].parts[0].account
    copy = job.spec.snapshot.copy
    return TreeOrder(folder=job.id, copy=copy, user_id=job.user_id, account=account), ref
