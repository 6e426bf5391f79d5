"""What a request with a job's own token may do: see the queue, and submit and steer jobs."""

import re

from msgspec import DecodeError, json
from msgspec.structs import replace

from dibs.control.people.job_tokens import CallingJob
from dibs.model.errors import Forbidden
from dibs.model.options import OPTIONS
from dibs.model.submission import Submission
from dibs.model.text import listing

_ONE = r"(jobs|groups)/[^/]+"
_ALLOWED = {
    "GET": re.compile(
        r"/api/v1/(server|status|nodes|queues|queue-choices|jobs|briefs|lookup|find|outcome|me"
        rf"|{_ONE}(/wait|/why)?)"
    ),
    "POST": re.compile(rf"/api/v1/(jobs|cancel|{_ONE}/(cancel|requeue|hold|release|retry))"),
    "PATCH": re.compile(rf"/api/v1/{_ONE}"),
}
# A confined token may change only when and with how much another job runs, never what or where.
# Even a name would change what runs, since scripts and output files build paths from it.
_MAY_CHANGE = frozenset(
    {"annotations", "time_limit", "retries", "hold", "max_parallel", "cpus", "memory"}
    | {"after", "after_any", "after_failed", "one_at_a_time", "at", "timezone"}
)
# These would have the server, or a machine other than the job's, read or send something.
_REACH_FURTHER = ("config_name", "config_files", "image", "notify", "snapshot_of", "booking")


def check_request(job: CallingJob, method: str, path: str, body: bytes) -> None:
    """Refuses a request that a job's token is not for."""
    if not (method in _ALLOWED and _ALLOWED[method].fullmatch(path)):
        raise Forbidden(
            "a job's own token is only for seeing the queue, and submitting and steering its "
            "owner's jobs; for more, give the job a DIBS_TOKEN"
        )
    if job.confined_to and body and (method == "PATCH" or path.endswith("/retry")):
        try:
            stated = json.decode(body, type=dict[str, object])
        except (DecodeError, UnicodeError):
            raise Forbidden("the request's body is no JSON object") from None
        if beyond := sorted(stated.keys() - _MAY_CHANGE):
            raise Forbidden(f"it cannot change {listing(beyond)}: {_why(job)}")


def confined(job: CallingJob, submission: Submission) -> tuple[Submission, str]:
    """Returns a submission that can run only on the calling job's nodes, and a warning of that."""
    if beyond := [name for name in _REACH_FURTHER if getattr(submission, name)]:
        raise Forbidden(f"it cannot submit with {listing(beyond)}: {_why(job)}")
    named = OPTIONS["node"].read(submission.node or [])
    nodes = [name for name in job.confined_to if name in named or not named]
    where = f"it can run only on {listing(job.confined_to)}: {_why(job)}"
    if not nodes:
        raise Forbidden(where)
    return replace(submission, node=nodes, git_root=None, git_commit=None), where


def _why(job: CallingJob) -> str:
    nodes = listing(job.untrusted)
    return f"it comes from a job on {nodes}, which the setting trusted_workers does not name"
