"""Replicas whose node is silent. They may still run, so their jobs stay as they are."""

from dibs.control.execution import gangs
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.model.job import SYSTEM, JobRecord, Replica
from dibs.model.node import API_AWAY, NOT_READY, Node, Place

UNWATCHED = "unwatched"  # the kind of event


def mark(state: State, job: JobRecord, node: str, cause: str) -> None:
    """Marks the job's replicas on that node as silent. Its story says so once for each silence."""
    if parts := [part for part in _live_parts(job, node) if not part.silent]:
        for part in parts:
            part.silent = True
        gangs.allow_for_silence(job.attempts[-1])
        cause += f". The job may still run there, so it is not started again; {way_out(job)}"
        state.update(job, UNWATCHED, SYSTEM, cause)


def unmark(state: State, job: JobRecord, node: str) -> None:
    """Takes the mark off the job's replicas on a node that answers again."""
    if parts := [part for part in _live_parts(job, node) if part.silent]:
        for part in parts:
            part.silent = False
        state.update(job, "watched", SYSTEM, f"{node} answers again")


def follow_cluster_node(state: State, node: Node) -> None:
    """Marks or unmarks the jobs on a cluster's node. Without the API, nothing new is known."""
    if node.place is not Place.KUBERNETES or (node.closed or "").startswith(API_AWAY):
        return
    for job in [state.jobs[job_id] for job_id in state.fleet.jobs_on(node.name)]:
        if not job.spec.image:  # it is on a worker of the same name
            continue
        with blaming(job.id):
            if node.closed == NOT_READY:
                mark(state, job, node.name, f"{node.name} is not ready")
            else:
                unmark(state, job, node.name)


def review(state: State) -> None:
    """Brings the marks of Pods and local jobs up to date, in a state that has just been loaded."""
    for node in state.backends.cluster.nodes.values() if state.backends.cluster else ():
        follow_cluster_node(state, node)
    for job in [state.jobs[job_id] for job_id in state.scheduler.running]:
        for part in job.attempts[-1].parts:
            with blaming(job.id):
                if place := state.foreign_attempts.get(part.handle):
                    where = f"{place['host']} under DIBS_HOME={place['home']}"
                    mark(state, job, part.node, f"it was started on {where}, whose server is away")
                elif part.place is Place.LOCAL:
                    unmark(state, job, part.node)


def way_out(job: JobRecord) -> str:
    """Returns the sentence that tells how to give up a job that cannot be reached."""
    return f"once you know that it has stopped, `dibs requeue {job.id} --force` gives it up"


def _live_parts(job: JobRecord, node: str) -> list[Replica]:
    return [part for part in job.attempts[-1].parts if part.node == node and not part.end]
