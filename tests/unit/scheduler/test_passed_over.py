"""A reason names the idle node that does not take the job, and says why it does not."""

import pytest
from msgspec.structs import replace

from dibs.model.resources import Target
from tests.support.paper import Paper, box, node

ADA = {"authors": frozenset({"ada"})}


def why(request=None, gpus=1, **worker):
    paper = Paper(box(2), replace(node("w", "A100"), **worker))
    paper.run("first", gpus=2).add("second", gpus=gpus, request=request)
    assert paper.decide() == ("", "")
    return paper.why("second")


def test_a_worker_without_the_files_is_named_with_both_ways_out():
    reason = why(shared_fs=False)
    assert reason.message.endswith(
        "; w has room, but takes only jobs that are sent to it, since it was started without "
        "--shared-fs"
    )
    assert reason.remedy.startswith("--target worker sends it there")


def test_a_worker_that_does_not_trust_the_owner_is_named_with_its_flag():
    reason = why(ADA, account="svc", trusted=frozenset())
    assert "has room, but runs every job as svc, who has not chosen to trust ada" in reason.message
    assert reason.remedy.endswith("--trust ada")


@pytest.mark.parametrize(
    "case",
    [
        {"gpus": 2},
        {"closed": "draining"},
        {"request": {"target": Target.LOCAL}},
        {"request": {"only": frozenset({"n"})}},
    ],
)
def test_a_worker_that_would_not_help_is_not_named(case):
    assert "has room" not in why(shared_fs=False, **case).message
