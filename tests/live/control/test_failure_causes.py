"""Error lines and results from workers and gangs, and who is told of them."""

import pytest

from tests.support.lab import eventually, read_pid
from tests.support.sweeps import CAUSES, run_sweep
from tests.support.team import team_lab
from tests.support.workers import join

pytestmark = pytest.mark.sqlite_only

# Rank 0 fails first, but only because rank 1 has, which takes longer to exit.
GANG = """
if [ $NODE_RANK = 1 ]; then
    trap 'exit 1' TERM; echo '{"rank": 1}' > $DIBS_RESULT
    printf 'Traceback (most recent call last):\\n  File "t", line 1, in <module>\\nKeyError: 7\\n'
    touch raised; while :; do sleep 0.1; done
fi
until [ -e raised ]; do sleep 0.1; done
printf 'Traceback (most recent call last):\\n  File "t", line 1, in <module>\\n'
echo 'RuntimeError: Connection closed by peer [10.0.0.2]:80'; exit 1
"""


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        join(lab.start(), "w", "--shared-fs")
        yield lab


def test_a_gangs_error_line_is_that_of_the_replica_at_fault(lab):
    job = lab.wait(lab.shell(GANG, nodes=2, gpus=1))
    assert (job["error_line"], job["result"]) == ("KeyError: 7", {"rank": 1})
    assert job["error_message"].startswith("rank 1 on ")


def test_results_and_error_lines_outlive_a_kill_of_the_server_here_and_on_a_worker(lab):
    script = """echo $$ > pid$0; until [ -e gate ]; do sleep 0.1; done
        echo "{\\"on\\": \\"$0\\"}" > $DIBS_RESULT; touch wrote$0; trian"""
    places = ("local", "worker")
    jobs = [lab.submit("sh", "-c", script, place, target=place, gpus=1) for place in places]
    for place in places:
        read_pid(lab.work / f"pid{place}")
    lab.kill()
    lab.open_gate()
    eventually(lambda: all((lab.work / f"wrote{place}").exists() for place in places))
    lab.start()
    for place, job in zip(places, map(lab.wait, jobs), strict=True):
        assert (job["result"], job["error_line"]) == (
            {"on": place},
            f"{place}: 2: trian: not found",
        )


def test_other_people_learn_nothing_of_causes_or_results_and_messages_hide_secrets(lab, hooks):
    group = run_sweep(lab, env={"API_KEY": "warmup"}, notify=[hooks.url("sweep")], target="local")
    message = hooks.one("sweep")["message"]
    assert CAUSES[0] in message
    assert "failed: exit code 1: KeyError: '<b>$API_KEY</b>'" in message
    assert "warmup" not in message
    lab.limits(job_visibility="all")
    bob = lab.add_user("bob")
    seen = [
        bob.get("/api/v1/jobs", group=group),
        bob.get("/api/v1/jobs-and-groups"),
        bob.get("/api/v1/dashboard/jobs", group=group),
        bob.get("/api/v1/dashboard/digest"),
    ]
    assert all(group in str(reply) for reply in seen)
    assert not any(word in str(seen) for word in ("Error:", "=1+1", "NaN"))
    bob.get("/api/v1/jobs", expect=403, group=group, sort="loss")
    bob.get("/api/v1/jobs", expect=403, group=group, cause="000000")
