"""`wait --all` learns of many ends with each request."""

import math
from types import SimpleNamespace

import pytest

from dibs.client.jobs import ends_of

IDS = [f"{number:08x}" for number in range(1000)]


def server(unfinished=(), failed=(), foreign=()):
    def call(method, path, query, deadline):
        requests.append(asked := query["jobs"].split(","))
        own = [each for each in asked if each not in foreign]
        ended = [each for each in own if each not in unfinished]
        shown = {"others": [each for each in ended if each in failed], "ended": ended, "all": own}
        return {
            "completed": [each for each in ended if each not in failed],
            "unfinished": [each for each in own if each in unfinished],
            "others": [{"job_id": each, "status": "failed"} for each in ended if each in failed],
            "jobs": [{"job_id": each, "status": "shown"} for each in shown[query["show"]]],
        }

    return SimpleNamespace(call=call), (requests := [])


def statuses(connection, deadline, in_full=False):
    ends = list(ends_of(connection, IDS, deadline, in_full))
    assert [job_id for job_id, _ in ends] == IDS
    return [job and job.get("status", "unfinished") for _, job in ends]


@pytest.mark.parametrize(("in_full", "plain"), [(False, "completed"), (True, "shown")])
def test_a_thousand_ends_take_four_requests(in_full, plain):
    connection, requests = server(failed=IDS[1:500], foreign=IDS[:1])
    assert statuses(connection, math.inf, in_full) == [None] + ["shown"] * 499 + [plain] * 500
    assert len(requests) == 4


def test_at_the_deadline_the_jobs_behind_an_unfinished_one_are_still_told():
    connection, _ = server(unfinished=IDS[:1])
    assert statuses(connection, 0) == ["unfinished"] + ["completed"] * 999
    assert statuses(connection, 0, in_full=True) == ["shown"] * 1000
