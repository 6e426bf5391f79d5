"""Changes to an array that is still being added."""

import sys

from dibs.slurm.install import install
from tests.support.lab import eventually

# A server that adds two jobs in a turn, and goes on only while a second command waits for that.
# While the file `FULL` exists it has no room for them, and after that it goes on by itself.
STALLING_SERVER = """
import os
from dibs.cli.main import main
from dibs.control.jobs import roll_forward
from dibs.control.state.bulk import changes, steps
from dibs.model.errors import NoRoom

steps.SLICE_JOBS, awaited = 2, set()

def note(self, change_id, init=changes.Unsettled.__init__):
    awaited.add(change_id)
    init(self, change_id)

def advance(state, is_held_up, advance=roll_forward.advance):
    if os.path.exists(os.environ["FULL"]):
        return NoRoom("the disk is full")
    if is_held_up or awaited & state.bulk.underway.keys() or not is_adding(state):
        advance(state, is_held_up)

def is_adding(state):
    return any(each.is_admission for each in state.bulk.underway.values())

changes.Unsettled.__init__, roll_forward.advance = note, advance
main()
"""


def test_scancel_and_scontrol_miss_none_of_its_jobs(idle):
    idle.env["PATH"] = f"{install(str(idle.folder / 'bin')).folder}:{idle.env['PATH']}"
    idle.env["FULL"] = str(full := idle.folder / "full")
    lab = idle.start(program=[sys.executable, "-c", STALLING_SERVER])

    def jobs(name):
        return lab.get("/api/v1/briefs", name=name, ended_since=0)["jobs"]

    def after(name, command):
        """Returns the jobs of a held array, once a command has come in the middle of its adding."""
        submitting = lab.popen("-H", "-J", name, "--array=1-6", "--wrap=true", program=["sbatch"])
        number = eventually(lambda: jobs(name), "the first jobs")[0]["group_number"]
        program, *words = command.format(number).split()
        lab.dibs(*words, program=[program])
        assert len(jobs(name)) == 6
        assert submitting.wait(30) == 0
        return jobs(name)

    for name, command in {"a": "scancel {}", "b": "scancel -n b"}.items():
        assert {job["status"] for job in after(name, command)} == {"cancelled"}
    released = after("c", "scontrol release {}_[2-5]")
    assert [job["array_index"] for job in released if job.get("held")] == [1, 6]

    full.touch()
    refusal = lab.dibs("-H", "-J", "d", "--array=1-6", "--wrap=true", program=["sbatch"], code=1)
    assert "the change is stored" in refusal.stderr
    number = jobs("d")[0]["group_number"]
    lab.dibs(f"{number}_1", program=["scancel"])
    assert [job["status"] for job in jobs("d")] == ["cancelled", "pending"]
    lab.dibs(number, program=["scancel"])
    assert [job["status"] for job in jobs("d")] == ["cancelled"] * 2
    full.unlink()
    eventually(lambda: len(jobs("d")) == 6, "the rest of the array")
    assert {job["status"] for job in jobs("d")} == {"cancelled"}
