"""What a Pod's status means for its attempt."""

import re
import signal
from typing import NamedTuple

from dibs.backends.kubernetes.names import CONTAINER, INPUT, PIPE
from dibs.backends.kubernetes.objects import Pod, Waiting, condition
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.model.text import printable

# The kubelet pulls again after these, and may yet succeed.
_PULL_TROUBLES = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "ImageInspectError")
_HOPELESS_PULLS = ("InvalidImageName", "ErrImageNeverPull")
_START_TROUBLES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_NEVER_RAN = ("StartError", "ContainerCannotRun")
_NO_STATUS = "ContainerStatusUnknown"
# The runtime's words for a node that cannot hand over its GPUs, as after a driver's upgrade.
_NODE_TROUBLE = re.compile(r"error running (\w+ )?hook|CDI device")
# A container's runtime reports a signal as a shell does.
_SIGNAL_OF = {128 + number: int(number) for number in (signal.SIGKILL, signal.SIGTERM)}
_LONGEST_CAUSE = 600


class Obstacle(NamedTuple):
    """What keeps a Pod from running. It ends the attempt if it lasts."""

    ending: Ending
    cause: str
    timeouts: int = 1  # how many times `pod_timeout` it may last


def obstacle_to(pod: Pod) -> Obstacle | None:
    if pod.spec.node_name is None:
        if (scheduled := condition(pod.status.conditions, "PodScheduled")) is None:
            # kube-scheduler binds 50 Pods a second by default, so a burst can take minutes.
            return Obstacle(Ending.LOST, "its Pod stayed unbound: kube-scheduler is silent", 10)
        # Most often someone else's Pod took the room first, which is not the job's fault.
        return Obstacle(Ending.LOST, f"its Pod stayed unbound: {_short(scheduled.message)}")
    if (waiting := pod.state_of(CONTAINER).waiting) is None:
        return None
    for status in pod.status.init_container_statuses:
        if found := status.state.waiting and _obstacle_in(status.state.waiting):
            return found._replace(cause=f"in its init container {status.name}, {found.cause}")
    return _obstacle_in(waiting)


def _obstacle_in(waiting: Waiting) -> Obstacle | None:
    why = _short(f"{waiting.reason}: {waiting.message}")
    if waiting.reason in (*_PULL_TROUBLES, *_HOPELESS_PULLS):
        cause = f"its image cannot be pulled: {why}"
        return Obstacle(Ending.LAUNCH_FAILED, cause, 0 if waiting.reason in _HOPELESS_PULLS else 1)
    if waiting.reason in _START_TROUBLES:
        return Obstacle(Ending.LAUNCH_FAILED, f"its container cannot be made: {why}")
    if waiting.reason == "CrashLoopBackOff":  # of a sidecar, which the job waits for
        return Obstacle(Ending.LAUNCH_FAILED, f"its command keeps failing: {why}")
    return None


def has_run(pod: Pod) -> bool:
    state = pod.state_of(CONTAINER)
    end = state.terminated
    return bool(state.running or (end and end.reason not in (*_NEVER_RAN, _NO_STATUS)))


def is_refused_by_node(pod: Pod) -> bool:
    """Whether the node is to blame for a Pod that never ran.

    A bad image or command does not count, or one misspelt sweep would close the whole cluster.
    """
    if has_run(pod):
        return False
    state = pod.state_of(CONTAINER)
    if pod.status.phase == "Failed" and pod.status.reason not in ("", "DeadlineExceeded"):
        return True
    said = state.terminated or state.waiting
    return bool(said and _NODE_TROUBLE.search(said.message))


def has_ended(pod: Pod) -> bool:
    """Whether the Pod has finished, or its job has while a sidecar keeps the Pod running."""
    return pod.finished or (
        pod.state_of(CONTAINER).terminated is not None
        and len(pod.status.container_statuses) > 1
        and not pod.metadata.deletion_timestamp
    )


def ending_of(ref: AttemptRef, pod: Pod, deleted_by_dibs: bool) -> AttemptEnded:
    """Returns an attempt's end, from its Pod as it was when it first ended or was deleted."""
    status, end = pod.status, pod.state_of(CONTAINER).terminated
    code, timed_out = end.exit_code if end else None, status.reason == "DeadlineExceeded"
    ended_at = end.finished_at.timestamp() if end and end.finished_at else None
    deleted = bool(pod.metadata.deletion_timestamp) or not has_ended(pod)
    if timed_out or (deleted and deleted_by_dibs):
        number = _SIGNAL_OF.get(code or 0)
        return AttemptEnded(
            ref=ref,
            ending=Ending.EXITED,
            exit_code=None if number else code,
            signal=number,
            timed_out=timed_out,
            ended_at=ended_at,
        )
    disruption = condition(status.conditions, "DisruptionTarget")
    if disruption and disruption.status == "True" and (deleted or code != 0):
        return lost(ref, f"its Pod was removed: {disruption.reason}: {disruption.message}")
    if deleted:  # the exit code is ignored, since a job that saves on a signal exits 0
        return lost(ref, "its Pod was deleted by someone else")
    if not (has_run(pod) or status.reason) and (cause := _failed_init_container(pod)):
        return AttemptEnded(ref=ref, ending=Ending.LAUNCH_FAILED, detail=cause)
    if end is None or status.reason or end.reason == _NO_STATUS:
        why = f"{status.reason}: {status.message}" if status.reason else end and end.message
        return lost(ref, f"its node ended its Pod: {why or 'it gave no reason'}")
    if end.reason in _NEVER_RAN:
        cause = end.message
        if pod.metadata.annotations.get(INPUT, PIPE) != PIPE and '"sh"' in cause:
            cause = f"a terminal in a Pod needs sh in its image: {cause}"
        return AttemptEnded(ref=ref, ending=Ending.LAUNCH_FAILED, detail=_short(cause))
    return AttemptEnded(
        ref=ref,
        ending=Ending.EXITED,
        exit_code=code,
        ended_by_itself=True,
        oom_killed=end.reason == "OOMKilled",
        ended_at=ended_at,
    )


def _failed_init_container(pod: Pod) -> str | None:
    sidecars = {c.name for c in pod.spec.init_containers if c.restart_policy == "Always"}
    for status in pod.status.init_container_statuses:
        end = status.state.terminated
        if end and end.exit_code and end.reason != _NO_STATUS and status.name not in sidecars:
            return _short(
                f"its init container {status.name} exited with {end.exit_code}: {end.message}"
            )
    return None


def lost(ref: AttemptRef, cause: str) -> AttemptEnded:
    return AttemptEnded(ref=ref, ending=Ending.LOST, detail=_short(cause))


def _short(text: str) -> str:
    return printable(text.strip(": \n")[:_LONGEST_CAUSE])
