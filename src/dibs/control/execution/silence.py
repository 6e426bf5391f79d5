"""Marks the replicas on a node that has fallen silent. They may still run, so no job is ended."""

from dibs.control.execution import gangs
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.model.job import SYSTEM, JobRecord, Replica
from dibs.model.node import API_AWAY, NOT_READY, Node, Place

UNWATCHED = "unwatched"  # the kind of event that `mark` records


def mark(state: State, job: JobRecord, node: str, cause: str) -> None:
    """Marks the job's replicas on that node as silent, and records one event for each silence."""
    if replicas := [replica for replica in _live_replicas(job, node) if not replica.silent]:
        for replica in replicas:
            replica.silent = True
        gangs.allow_for_silence(job.attempts[-1])
        cause += f". The job may still run there, so it is not started again; {way_out(job)}"
        state.update(job, UNWATCHED, SYSTEM, cause)


def unmark(state: State, job: JobRecord, node: str) -> None:
    """Takes the mark off the job's replicas on a node that answers again."""
    if replicas := [replica for replica in _live_replicas(job, node) if replica.silent]:
        for replica in replicas:
            replica.silent = False
        state.update(job, "watched", SYSTEM, f"{node} answers again")


def follow_cluster_node(state: State, node: Node) -> None:
    """Marks or unmarks the jobs on a Kubernetes node, unless the cluster's API is out of reach."""
    if node.place is not Place.KUBERNETES or (node.closed or "").startswith(API_AWAY):
        return
    for job in [state.jobs[job_id] for job_id in state.scheduler.jobs_on(node.name)]:
        if not job.spec.image:  # it is on a worker of the same name
            continue
        with blaming(job.id):
            if node.closed == NOT_READY:
                mark(state, job, node.name, f"{node.name} is not ready")
            else:
                unmark(state, job, node.name)


def review(state: State) -> None:
    """Brings the marks of Pods and local jobs up to date, in a state that has just been loaded."""
    if cluster := state.backends.cluster:
        for node in cluster.nodes.values():
            follow_cluster_node(state, node)
    for job in state.running_jobs():
        for replica in job.attempts[-1].parts:
            with blaming(job.id):
                if place := state.foreign_attempts.get(replica.handle):
                    where = f"{place['host']} under DIBS_HOME={place['home']}"
                    cause = f"it was started on {where}, whose server is away"
                    mark(state, job, replica.node, cause)
                elif replica.place is Place.LOCAL:
                    unmark(state, job, replica.node)


def way_out(job: JobRecord) -> str:
    """Returns the sentence that tells how to give up a job that cannot be reached."""
    return f"once you know that it has stopped, `dibs requeue {job.id} --force` gives it up"


def _live_replicas(job: JobRecord, node: str) -> list[Replica]:
    return [each for each in job.attempts[-1].parts if each.node == node and not each.end]
