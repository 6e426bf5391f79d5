"""Takes a job's environment out of the database, in the turn in which the job completes."""

from collections.abc import Mapping

from msgspec import json

from dibs.control.drafting.spec import digest_of
from dibs.control.state.live import State
from dibs.model.job import JobRecord, Payload
from dibs.model.states import Status


def erase_completed(state: State) -> None:
    """Erases the payloads of the jobs that have completed in this turn.

    Call it after the turn's notifications are made, since they need the jobs' URLs.
    """
    ended = [job for job in state.changes.changed_jobs.values() if job.ended]
    for job in ended:
        if job.status is Status.COMPLETED and job.payload_digest:
            kept = _keep_urls(state, job)
            if kept != job.payload_digest:
                state.changes.erased_payloads[job.number] = job.payload_digest, kept
                job.payload_digest = kept
    for group_id in {job.group_id for job in ended if job.group_id}:
        if group_id in state.kept_urls and state.has_ended(group_id):
            erase(state, state.kept_urls[group_id])
            state.kept_urls.remove(group_id)


def erase(state: State, digests: Mapping[int, str]) -> None:
    """Erases the payloads of ended jobs, given as each job's number and its payload's digest."""
    state.changes.erased_payloads |= {number: (digest, "") for number, digest in digests.items()}


def _keep_urls(state: State, job: JobRecord) -> str:
    """Returns the digest of a payload of only the job's URLs, or "" if none is needed.

    The summary of a group goes to the URLs of its newest job, even if that ends before others.
    """
    if not (job.spec.notify and (group_id := job.group_id)) or state.bulk.still_to_add(group_id):
        return ""
    newest = next(reversed(state.unfinished_ids(group_id)), None)
    if newest is None or state.jobs[newest].number > job.number:
        return ""
    urls = json.encode(Payload(notify=state.payload(job).notify))
    state.changes.payloads[digest := digest_of(urls)] = urls
    state.kept_urls.put(group_id, state.kept_urls.get(group_id, {}) | {job.number: digest})
    return digest
