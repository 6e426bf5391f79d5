"""Turns native handlers and replies into SimpleTuner's.

The replies about jobs name their fields here, so a field that `/api/v1` gains stays out of them.
"""

import math
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, defstruct, structs

from dibs.api.views.jobs import JobView, RequestView
from dibs.api.views.submissions import SubmitReply

S = TypeVar("S", bound=Struct)

_REQUEST_FIELDS = "gpus gpu_model gpu_memory devices resources labels nodes"
_JOB_FIELDS = """
id job_id name status user_id user team_id queue command cwd image config_name request target
time_limit retries grace stop_signal preemptible fence notify booking priority priority_name
priority_override effective_priority rank position queue_position held stopping stop_cause waiting
estimated_wait_seconds queued_at created_at started_at completed_at finished_at duration_seconds
attempt max_attempts exit_code signal error_message retry_of group_id values after after_any
not_before window timezone nodes away allocated_gpus num_processes simulated gpu_use is_terminal
is_active metadata job_type provider hardware_type estimated_cost cost_usd output_url outputs
output_files unwatched requires_approval approval_id redacted
"""
_SUBMITTED_FIELDS = """
success job_id group_id job_ids count status allocated_gpus allocated_worker_id nodes
queue_position requires_approval approval_id estimated_cost error reason waiting simulated dry_run
warnings
"""


def _subset(name: str, native: type[Struct], fields: str, **own_types: type) -> type[Struct]:
    types = {field.name: field.type for field in structs.fields(native)} | own_types
    return defstruct(name, [(field, types[field]) for field in fields.split()], module=__name__)


if TYPE_CHECKING:  # mypy cannot see a generated class
    EntryRequest = RequestView
    QueueEntry = JobView
    QueueSubmitted = SubmitReply
else:
    EntryRequest = _subset("EntryRequest", RequestView, _REQUEST_FIELDS, gpus=int)
    QueueEntry = _subset("QueueEntry", JobView, _JOB_FIELDS, request=EntryRequest)
    QueueSubmitted = _subset("QueueSubmitted", SubmitReply, _SUBMITTED_FIELDS)


def narrow(native: Struct, kind: type[S], **changed: Any) -> S:
    """Builds a `kind` from the same fields of a native reply, but for those in `changed`."""
    copied = {name: getattr(native, name) for name in kind.__struct_fields__ if name not in changed}
    return kind(**copied, **changed)


def queue_entry(view: JobView, **changed: Any) -> QueueEntry:
    request = narrow(view.request, EntryRequest, gpus=math.ceil(view.request.gpus))  # cards
    return narrow(view, QueueEntry, request=request, **changed)
