"""What a job keeps in its `annotations` for Slurm's commands, which the server does not read.

Values are text, and a key is absent where the job did not state it.
"""

from collections.abc import Mapping

from dibs.slurm.request import JobRequest
from dibs.slurm.size import JobSize

SUBMITTED_BY = "slurm.submitted_by"  # sbatch, srun or salloc
TASKS = "slurm.tasks"  # in the whole job; always present
SCRIPT_PATH = "slurm.script"  # where sbatch read the script
# These hold the option as it was written.
PARTITION = "slurm.partition"
ACCOUNT = "slurm.account"
QOS = "slurm.qos"
WCKEY = "slurm.wckey"
COMMENT = "slurm.comment"
CONSTRAINT = "slurm.constraint"
DEPENDENCY = "slurm.dependency"
NTASKS_PER_NODE = "slurm.ntasks-per-node"
CPUS_PER_TASK = "slurm.cpus-per-task"
NO_REQUEUE = "slurm.no-requeue"  # its value is empty
EXCLUSIVE = "slurm.exclusive"  # its value is mostly empty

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


def annotations_of(request: JobRequest, size: JobSize) -> Mapping[str, str]:
    written = {f"slurm.{name}": value for name, value in request.stated.items()}
    kept = {key: written[key] for key in _AS_WRITTEN if key in written}
    return {SUBMITTED_BY: request.command, TASKS: str(size.tasks), **kept}
