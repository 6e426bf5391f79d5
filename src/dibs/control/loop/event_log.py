"""Logs each job's events and the audit trail, once they are committed, for structured logs."""

import logging

from dibs.model.job import JobRecord
from dibs.model.states import ENDED
from dibs.model.transaction import Changes

log = logging.getLogger("dibs.events")


def log_committed(changes: Changes) -> None:
    """Logs a commit's events without their causes, which may quote a secret in a command."""
    if not log.isEnabledFor(logging.INFO):
        return
    for number, event in changes.events:
        job = changes.job_numbered(number)
        fields: dict[str, object] = {"event": event.kind, "actor": event.actor}
        fields |= {"job_id": job.id, "user": job.user, "queue": job.spec.queue}
        fields |= _of_its_attempt(job, event.kind)
        log.info("job %s: %s", job.id, event.kind, extra={"fields": fields})
    for entry in changes.audit:
        fields = {"event": entry.action, "actor": entry.actor, "target": entry.target}
        log.info("%s: %s", entry.action, entry.target, extra={"fields": fields})


def _of_its_attempt(job: JobRecord, kind: str) -> dict[str, object]:
    """Returns an event's log fields. The job's next attempt may have begun already."""
    if kind in ("started", "evicted", "stopping") and job.attempts:
        last = job.attempts[-1]
        return {"attempt": last.number, "nodes": last.nodes, "gpus": last.gpus}
    if kind in (*ENDED, "requeued") and (ended := [a for a in job.attempts if a.outcome]):
        last = ended[-1]
        how = {"outcome": last.outcome, "exit_code": last.exit_code, "signal": last.signal}
        return {"attempt": last.number, **how}
    return {}
