"""Hands each report from a back end to whatever deals with it."""

from dibs.control.execution import attempts, gpu_misuse, silence, source_check
from dibs.control.nodes import lost_workers, worker_reports
from dibs.control.queues import cluster_sync
from dibs.control.state.effects import ReleaseReplica
from dibs.control.state.live import State
from dibs.model.backend_messages import (
    AttemptEnded,
    FilesErased,
    GpuFinding,
    NodeChanged,
    NodeGone,
    Progressed,
    QueuesChanged,
    Report,
    StraySettled,
    SuccessorsWanted,
    TreeChecked,
)
from dibs.model.node import Place


def take(state: State, report: Report) -> None:
    match report:
        case AttemptEnded():
            # Only here: an attempt that is given up may yet be adopted back, even in this turn.
            state.effects.append(ReleaseReplica(report.ref))
            nodes = attempts.end(state, report)
            if nodes and report.ref.place is Place.WORKER:
                worker_reports.replica_ended(state, report)
            for name in nodes:
                lost_workers.retire_if_done(state, name)
        case NodeChanged(node):
            state.fleet.set_node(node)
            silence.follow_cluster_node(state, node)
        case GpuFinding():
            gpu_misuse.take(state, report)
        case NodeGone(name):
            state.fleet.remove_from_cluster(name)
        case QueuesChanged():
            cluster_sync.follow(state)
        case SuccessorsWanted():
            pass  # every turn adds successors
        case FilesErased(job_ids):
            state.note_erased(job_ids)
        case TreeChecked():
            source_check.note(state, report)
        case Progressed():
            attempts.progress(state, report)
        case StraySettled():
            attempts.settle_stray(state, report)
        case _:
            worker_reports.take(state, report)
