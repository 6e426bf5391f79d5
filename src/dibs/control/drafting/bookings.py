"""Drafts a booking: a job that prints which GPUs it has, and holds them until its time limit.

An interactive booking is a shell on those GPUs instead.
"""

from msgspec.structs import replace

from dibs.control.drafting.launch_checks import check_command
from dibs.model.errors import Invalid, Malformed
from dibs.model.job import JobSpec
from dibs.model.reasons import Reason
from dibs.model.resources import Request, Target
from dibs.model.submission import JobOptions, Submission
from dibs.model.text import check_name

# The empty line tells the client that it has read every variable.
_SCRIPT = (
    'echo "host=$(uname -n)"; env | grep -E "^(CUDA_DEVICE_ORDER|(CUDA|ROCR)_VISIBLE_DEVICES)="; '
    '[ "$DIBS_GPU_FRACTION" = 1 ] || env | grep -E "^(DIBS_GPU|XLA|TF)_"; '
    "echo; exec sleep 2147483647"
)


def spec_for(submission: Submission, queue: str) -> JobSpec:
    command = submission.command if submission.interactive else None
    if (
        (submission.command and not command)
        or submission.shell
        or submission.config_name
        or submission.makes_group
    ):
        raise Malformed("a booking runs nothing, so it takes no command, config or sweep")
    node = submission.preferred_node
    return JobSpec(
        request=Request(preferred_node=node and check_name("preferred_node", node)),
        command=check_command(command) if command else ("sh", "-c", _SCRIPT),
        cwd="/",
        name="booking",
        queue=queue,
        preemptible=False,
        booking=True,
    )


def reworded(spec: JobSpec, reason: Reason | None) -> Reason | None:
    """Returns why a job waits, with a remedy that `dibs book` has if the job is a booking."""
    if not (spec.booking and reason and reason.remedy):
        return reason
    if "--no-preempt" in reason.remedy or "may be evicted" in reason.remedy:
        return replace(reason, remedy="book fewer GPUs, or in a queue that deserves them (--queue)")
    return replace(reason, remedy=reason.remedy.replace("--time-limit", "--for"))


def check(spec: JobSpec, options: JobOptions) -> None:
    if not (spec.request.gpus and spec.time_limit):
        raise Invalid("a booking needs gpus and a time_limit")
    if spec.preemptible:
        raise Invalid("a booking cannot be preempted, since dibs cannot stop what runs on its GPUs")
    out_of_reach = spec.request.target in (Target.CLOUD, Target.KUBERNETES) or options.image
    if out_of_reach or spec.replicas > 1:
        raise Invalid("a booking is on one machine that you can log in to: this one, or a worker")
