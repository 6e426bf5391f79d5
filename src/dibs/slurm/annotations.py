"""What a job keeps in its `annotations` for Slurm's commands, which the server does not read.

Values are text, and a key is absent where the job did not state it.
"""

from dibs.model.text import os_to_wire
from dibs.slurm.request import JobRequest
from dibs.slurm.size import JobSize

SUBMITTED_BY = "slurm.submitted_by"  # sbatch, srun or salloc
TASKS = "slurm.tasks"  # in the whole job; always present
SCRIPT_PATH = "slurm.script"  # where sbatch read the script
# These hold the option as it was written, or "yes" if it had no argument.
PARTITION = "slurm.partition"
ACCOUNT = "slurm.account"
QOS = "slurm.qos"
WCKEY = "slurm.wckey"
COMMENT = "slurm.comment"
CONSTRAINT = "slurm.constraint"
DEPENDENCY = "slurm.dependency"
NTASKS_PER_NODE = "slurm.ntasks-per-node"
CPUS_PER_TASK = "slurm.cpus-per-task"
NO_REQUEUE = "slurm.no-requeue"
EXCLUSIVE = "slurm.exclusive"

_AS_WRITTEN = (
    PARTITION,
    ACCOUNT,
    QOS,
    WCKEY,
    COMMENT,
    CONSTRAINT,
    DEPENDENCY,
    NTASKS_PER_NODE,
    CPUS_PER_TASK,
    NO_REQUEUE,
    EXCLUSIVE,
)


def annotations_of(request: JobRequest, size: JobSize) -> dict[str, str]:
    written = {f"slurm.{name}": value for name, value in request.stated.items()}
    written |= {key: written[key] or "yes" for key in (NO_REQUEUE, EXCLUSIVE) if key in written}
    kept = {key: os_to_wire(written[key]) for key in _AS_WRITTEN if written.get(key)}
    return {SUBMITTED_BY: request.command, TASKS: str(size.tasks), **kept}
