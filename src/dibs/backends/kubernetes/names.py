"""What an attempt's objects are called and labelled."""

import hashlib

from dibs.model.backend_messages import AttemptRef

CONTAINER = "job"
INSTALLATION = "dibs/installation"
JOB, ATTEMPT, RANK, GANG = "dibs/job", "dibs/attempt", "dibs/rank", "dibs/gang"
RESTORE = "dibs/restore"  # tells the Pods of a restored database from those of its original
GPUS = "dibs/gpus"  # an annotation: dibs's own indices of the Pod's GPUs, for a later server
# An interactive job's Pod has these annotations. Its input is PIPE, or a terminal's "ROWS,COLUMNS".
INPUT, PIPE, IDLE_TIMEOUT = "dibs/input", "pipe", "dibs/idle-timeout"


def name_of(ref: AttemptRef) -> str:
    """Returns the name of a replica's Pod and Secret, and for rank 0 of its gang's Service.

    It includes a hash of the handle, since an attempt that never began gives its number to the
    next.
    """
    mark = hashlib.sha256(ref.handle.encode()).hexdigest()[:6]
    return f"dibs-{ref.job_id}-{ref.number}-{ref.rank}-{mark}"


def address_of(leader: AttemptRef, namespace: str) -> str:
    """Returns rank 0's DNS name, without the cluster's domain, which a Pod's search path adds."""
    return f"{name_of(leader)}.{name_of(leader)}.{namespace}.svc"
