"""`wait --all` learns of many ends with each request."""

import math
from types import SimpleNamespace

from dibs.client.jobs import ends_of

IDS = [f"{number:08x}" for number in range(1000)]


def server(unfinished=(), failed=()):
    def call(method, path, query, deadline):
        requests.append(asked := query["jobs"].split(","))
        return {
            "completed": [each for each in asked if each not in (*unfinished, *failed)],
            "unfinished": [each for each in asked if each in unfinished],
        }

    return SimpleNamespace(call=call), (requests := [])


def test_a_thousand_ends_take_four_requests():
    connection, requests = server(failed=IDS[7:8])
    ends = list(ends_of(connection, IDS, math.inf))
    assert ends == [(each, None if each == IDS[7] else "completed") for each in IDS]
    assert len(requests) == 4


def test_at_the_deadline_the_jobs_behind_an_unfinished_one_are_still_told():
    connection, _ = server(unfinished=IDS[:1])
    assert [end for _, end in ends_of(connection, IDS, 0)] == ["unfinished"] + ["completed"] * 999
