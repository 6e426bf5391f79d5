"""What an attempt's objects are called and labelled."""

import hashlib

from dibs.model.backend_messages import AttemptRef

CONTAINER = "job"
INSTALLATION = "dibs/installation"
JOB, ATTEMPT, RANK, GANG = "dibs/job", "dibs/attempt", "dibs/rank", "dibs/gang"
RESTORE = "dibs/restore"  # tells the Pods of a restored database from those of its original
GPUS = "dibs/gpus"  # an annotation: the made-up indices, for a later server


def name_of(ref: AttemptRef) -> str:
    """Of a replica's Pod and Secret, and of a gang's Service if it is rank 0.

    An attempt that never began gives its number to the next one, but never its handle.
    """
    mark = hashlib.sha256(ref.handle.encode()).hexdigest()[:6]
    return f"dibs-{ref.job_id}-{ref.number}-{ref.rank}-{mark}"


def address_of(leader: AttemptRef, namespace: str) -> str:
    """Without the cluster's domain, which a Pod's search path supplies."""
    return f"{name_of(leader)}.{name_of(leader)}.{namespace}.svc"
