"""A Pod's result, which is its container's termination message."""

from msgspec.structs import replace

from dibs.backends.kubernetes.names import CONTAINER
from dibs.backends.kubernetes.objects import Pod
from dibs.backends.kubernetes.pods.endings import has_run
from dibs.model.backend_messages import AttemptEnded
from dibs.model.job_results import parse_result

RESULT_PATH = "/dev/termination-log"

_ORDINARY_REASONS = ("", "Completed", "Error", "OOMKilled")

# The kubelet keeps the last so many bytes of each container's message, and then the first of
# those up to an equal share of the Pod's.
_CONTAINER_BYTES, _POD_BYTES = 4096, 12 * 1024


def with_result(ended: AttemptEnded, pod: Pod) -> AttemptEnded:
    end = pod.state_of(CONTAINER).terminated
    # With any other reason, the message begins with the runtime's own words.
    if not (end and end.message and has_run(pod) and end.reason in _ORDINARY_REASONS):
        return ended
    written = end.message.encode()
    containers = len(pod.status.container_statuses) + len(pod.status.init_container_statuses)
    most = min(_CONTAINER_BYTES, _POD_BYTES // containers)
    if len(written) >= most and parse_result(written)[0] is None:
        cause = f"it was cut off, since Kubernetes keeps only {most:,} bytes of it"
        return replace(ended, result_error=cause)
    return replace(ended, result=written)
