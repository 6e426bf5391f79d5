"""Sweeps of short jobs, in which real keepers go from one to the next without the server."""

import os
import signal

import psutil
import pytest

from dibs.node.keeper.hand_over import SLOT_BYTES, JournalEntry
from tests.support.lab import eventually, is_alive

pytestmark = pytest.mark.sqlite_only

SIZE, ODD = 40, 25


@pytest.fixture
def one_slot(lab):
    lab.limits(cpu_job_max_concurrent=1, cancel_settle_seconds=0)
    return lab


def sweep(lab, odd=":", name="ran", **options):
    """Each job notes its index in a file, and one of them then does something `odd`."""
    script = f"echo ${{NOTE:-$DIBS_INDEX}} >>{name}; [ $DIBS_INDEX != {ODD} ] || {{ {odd}; }}"
    body = {"command": ["sh", "-c", script], "cwd": str(lab.work), "array": f"1-{SIZE}"}
    return lab.post("/api/v1/jobs", body | {"gpus": 0} | options)["job_ids"]


def ran(lab, name="ran"):
    return (lab.work / name).read_text().split()


def indices():
    return [str(index) for index in range(1, SIZE + 1)]


def claimed(lab):
    """The handles of the attempts that keepers started by themselves."""
    (journal,) = (path.read_bytes() for path in lab.home.glob("run/*.journal"))
    slots = (journal[at : at + SLOT_BYTES] for at in range(0, len(journal), SLOT_BYTES))
    return {entry.successor for entry in map(JournalEntry.read, slots) if entry}


def sweep_that_kills_the_server(lab):
    (spawner,) = psutil.Process(lab.server.pid).children()
    ids = sweep(lab, f"kill -9 {lab.server.pid}")
    assert lab.server.wait() == -signal.SIGKILL
    eventually(lambda: not is_alive(spawner.pid), "the keepers to go")
    assert claimed(lab)
    return ids


def outcomes(lab):
    return [row[0] for row in lab.sql("SELECT outcome FROM attempts ORDER BY job_number, number")]


def test_people_have_their_way_while_successors_are_out(one_slot):
    lab = one_slot
    os.mkfifo(gate := lab.work / "gate")

    ids = sweep(lab, "echo hello; read line <gate")
    with gate.open("w") as opened:
        assert claimed(lab)
        assert [lab.status(each) for each in ids[ODD - 2 : ODD + 1]] == [
            *("completed", "running", "pending")
        ]
        assert lab.cancel(ids[ODD])["status"] == "cancelled"
        lab.post(f"/api/v1/jobs/{ids[ODD + 1]}/hold")
        lab.call("PATCH", f"/api/v1/jobs/{ids[ODD + 2]}", {"env": {"NOTE": "edited"}})
        lab.shell("echo urgent >>ran", gpus=0, priority=lab.job(ids[0])["priority"] + 1)
        print(file=opened)
    lab.wait(ids[-1])
    assert ran(lab) == [*indices()[:ODD], "urgent", "edited", *indices()[ODD + 3 :]]
    assert lab.log(ids[ODD - 1]) == b"hello\n"

    # A failure has its error line, and its retry goes before the successors.
    lab.cancel(ids[ODD + 1])
    ids = sweep(lab, "echo 'ValueError: odd' >&2; false", "again", retries=1)
    lab.wait(ids[-1])
    assert ran(lab, "again") == [*indices()[:ODD], *indices()[ODD - 1 :]]
    assert lab.job(ids[ODD - 1])["error_line"] == "ValueError: odd"
    assert lab.sql("SELECT count(*) FROM attempts WHERE parts LIKE '%ValueError%'") == [(2,)]

    lab.limits(cpu_job_max_concurrent=3)
    before = claimed(lab)
    ids = sweep(lab, """echo '{"loss": 1}' >$DIBS_RESULT""", "last", max_parallel=1)
    lab.wait(ids[-1])
    assert lab.job(ids[ODD - 1])["result"] == {"loss": 1}
    assert ran(lab, "last") == indices()
    assert claimed(lab) - before
    eventually(lambda: not list(lab.home.glob("run/*/*")), "the records to go")
    assert not list(lab.home.glob("run/*.permits"))

    # Where no FIFO can be made, the server starts each job, and says so once.
    next(lab.home.glob("run/*.journal")).with_suffix(".permits").touch()
    lab.wait(sweep(lab, name="plain", max_parallel=1)[-1])
    assert ran(lab, "plain") == indices()
    assert lab.server_output.count("cannot line up the next jobs") == 1


def test_no_job_runs_twice_or_is_lost_when_the_server_or_a_keeper_is_killed(one_slot):
    lab = one_slot
    ids = sweep_that_kills_the_server(lab)
    lab.start().wait(ids[-1])
    assert ran(lab) == indices()
    assert outcomes(lab) == ["completed"] * SIZE

    ids = sweep(lab, '[ "$DIBS_ATTEMPT" = 2 ] || kill -9 $PPID', "again")
    lab.wait(ids[-1])
    assert ran(lab, "again") == [*indices()[:ODD], *indices()[ODD - 1 :]]
    assert [outcome for outcome in outcomes(lab) if outcome != "completed"] == ["lost"]


def test_successors_are_held_if_nothing_is_left_to_tell_whether_they_ran(one_slot):
    lab = one_slot
    sweep_that_kills_the_server(lab)
    next(lab.home.glob("run/*.journal")).unlink()
    lab.start()
    assert "the journal of starts has gone, so dibs holds" in lab.server_output
    eventually(lambda: not lab.sql("SELECT 1 FROM jobs WHERE completed_at IS NULL AND NOT held"))
    assert len(ran(lab)) == len(set(ran(lab)))
