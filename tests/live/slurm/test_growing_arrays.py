"""Changes to an array that is still being added."""

import sys

from dibs.slurm.install import install
from tests.support.lab import eventually

# A server that adds two jobs in a turn, and goes on only while a second command waits for that.
STALLING_SERVER = """
from dibs.cli.main import main
from dibs.control.jobs import roll_forward
from dibs.control.state.bulk import changes, steps

steps.SLICE_JOBS, awaited = 2, set()

def note(self, change_id, init=changes.Unsettled.__init__):
    awaited.add(change_id)
    init(self, change_id)

def advance(state, is_held_up, advance=roll_forward.advance):
    if not state.bulk.underway or awaited & state.bulk.underway.keys() or not is_adding(state):
        advance(state, is_held_up)

def is_adding(state):
    return any(each.is_admission for each in state.bulk.underway.values())

changes.Unsettled.__init__, roll_forward.advance = note, advance
main()
"""


def test_scancel_and_scontrol_miss_none_of_its_jobs(idle):
    idle.env["PATH"] = f"{install(str(idle.folder / 'bin')).folder}:{idle.env['PATH']}"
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
