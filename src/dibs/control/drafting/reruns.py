"""Retries a job whose environment has been erased, as a completed job's is, with a new one."""

from msgspec.structs import replace

from dibs.control.drafting.resources import as_pairs
from dibs.control.drafting.spec import Context, JobDraft, draft_retry
from dibs.model.errors import Forbidden, WrongState
from dibs.model.job import JobRecord, Payload
from dibs.model.people import User
from dibs.model.size_limits import ENVIRONMENT_KEPT_DAYS
from dibs.model.states import Status
from dibs.model.submission import JobOptions
from dibs.model.text import listing, quote


def check(caller: User, job: JobRecord, options: JobOptions) -> None:
    """Refuses a retry that does not bring again all that decides what the job does."""
    spec, when = job.spec, f"{ENVIRONMENT_KEPT_DAYS} days after it ended"
    if job.status is Status.COMPLETED:
        when = "when it completed"
    erased = f"job {job.id} cannot run as it did, since its environment was erased {when}"
    # The owner could read whatever an admin's own environment holds.
    if caller.id != job.user_id:
        raise Forbidden(f"{erased}; only {job.user} can retry it, with their own")
    if spec.config:
        raise WrongState(f"{erased}, with its config; submit {quote(spec.config.name)} anew")
    if options.inherited_env is None:
        raise WrongState(f"{erased}; `dibs retry {job.id}` gives it yours, as inherited_env does")
    stated = as_pairs("env", options.env)
    missing = [f"--env {name}=VALUE" for name in spec.env_names if name not in stated]
    if spec.script_bytes and options.script is None:
        missing.append("--script FILE")
    if spec.snapshot_of and options.cwd in (None, spec.cwd):
        missing.append("--snapshot")
    if missing:
        raise WrongState(f"{erased}; give these again: {listing(missing, most=10)}")


def draft(job: JobRecord, options: JobOptions, context: Context, refused: bool) -> JobDraft:
    given = "your present" if options.inherited_env else "a plain"
    notes = [f"it runs with {given} environment, since its own has been erased"]
    if job.spec.notify and options.notify is None:
        notes.append("its --notify URLs were erased too; give them again to get its messages")
    bare = replace(job, spec=replace(job.spec, notify=()))
    made = draft_retry(bare, Payload(), options, context, refused)
    return replace(made, warnings=(*notes, *made.warnings))
