"""Someone who may not see everything of a job gets only the fields that are declared public."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from dibs.api.views import jobs
from dibs.control.permissions import JobAccess
from dibs.model.job import JobSpec

# What a released dibs shows in place of each field that it withholds.
WITHHELD = {
    **dict.fromkeys(("error_message", "stop_cause", "output_url", "exit_code", "signal", "image")),
    **dict.fromkeys(("command", "outputs", "output_files"), ()),
    "cwd": "",
    "values": {},
}
SHOWN = """id job_id name status user_id user team_id queue config_name request target time_limit
retries grace stop_signal preemptible fence notify booking priority priority_name priority_override
effective_priority rank position queue_position held stopping estimated_wait_seconds queued_at
created_at started_at completed_at finished_at duration_seconds attempt max_attempts retry_of
group_id after after_any not_before window timezone nodes away allocated_gpus num_processes
simulated gpu_use is_terminal is_active job_type provider hardware_type estimated_cost cost_usd
unwatched requires_approval approval_id"""


class GrownView(jobs.JobView, kw_only=True):
    note: str
    hosts: list[str]
    score: int | None


def seen(monkeypatch, sight):
    """A job whose every field holds `set`, as a view with three undeclared fields shows it."""
    fields = dict.fromkeys(GrownView.__struct_fields__, "set") | {"waiting": None}
    monkeypatch.setattr(jobs, "JobView", GrownView)
    monkeypatch.setattr(jobs, "_fields", lambda _call, _job: fields)
    call = SimpleNamespace(
        user=None,
        queries=SimpleNamespace(job_access=lambda _user, _job: sight),
        redactor=SimpleNamespace(visible=lambda ids: ids),
    )
    job = SimpleNamespace(spec=JobSpec(command=("x",), cwd="/"))
    return structs.asdict(jobs.job_view(call, job))


@pytest.mark.parametrize(
    "sight", [sight for sight in JobAccess if sight is not JobAccess.EVERYTHING]
)
def test_an_undeclared_field_is_withheld_and_the_released_ones_are_as_they_were(monkeypatch, sight):
    view = seen(monkeypatch, sight)
    assert (view["note"], view["hosts"], view["score"]) == ("", [], None)
    assert {name: view[name] for name in WITHHELD} == WITHHELD
    assert [name for name in SHOWN.split() if view[name] != "set"] == []
    assert (view["redacted"], view["metadata"].run_name) == (True, "(a command)")


def test_whoever_sees_everything_gets_the_undeclared_fields(monkeypatch):
    view = seen(monkeypatch, JobAccess.EVERYTHING)
    assert {view[name] for name in ("note", "hosts", "score", *WITHHELD)} == {"set"}


def test_the_request_is_public_as_a_whole_so_a_new_field_of_it_must_be_meant_to_be():
    of_gpus = ("gpus", "gpu_share", "gpu_model", "gpu_memory", "devices")
    assert jobs.RequestView.__struct_fields__ == (*of_gpus, "resources", "labels", "nodes")
