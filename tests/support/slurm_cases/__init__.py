"""Shell scripts that use Slurm's commands, and what runs them against a real Slurm or a real dibs.

In a case, `same COMMAND` must give the same output and exit code on both. `differs WORDS COMMAND`
must not, and those words must stand on the page that lists the differences. `answers.json` has what
Slurm gave in the quick cases, and `python -m tests.checks.real_slurm --record` renews it.
"""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from dibs.model.transaction import Changes
from dibs.store import Store
from tests.support.lab import DIBS
from tests.support.programs.slurm import DEFAULT_PARTITION, FIRST_JOB, NODES
from tests.support.workers import join

HERE = Path(__file__).parent
CASES = sorted(path.stem for path in HERE.glob("[a-z]*.sh"))
# The cases that the tests run too, against the recorded answers.
RECORDED = ("hostlists", "endings", "queue")
ANSWERS = HERE / "answers.json"
CPUS, MEMORY_MIB = 4, 8000

_JOB_NUMBER = re.compile(rf"(?<![0-9]){FIRST_JOB // 1000}[0-9]{{3}}(?![0-9])")
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}")
_DATE_LINE = re.compile(r"^[A-Z][a-z]{2} [A-Z][a-z]{2} [ 0-9]{2} [0-9:]{8} [0-9]{4}$", re.MULTILINE)


class Answer(NamedTuple):
    command: str
    difference: str  # the words that document it, if it is to differ
    output: str  # standard output, then standard error, then the exit code


def run_case(name, env, folder):
    """Returns the answers, with times, job numbers and the folder made comparable."""
    (folder := folder / name).mkdir()
    script = f'. "$0/_helpers.sh"; . "$0/{name}.sh"; finish'
    done = subprocess.run(
        ["bash", "-c", script, HERE],
        env=env | {"SBATCH_ACCOUNT": "root"},  # which Slurm gives root's jobs by itself
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{folder}: {done.stderr}\n{done.stdout[-2000:]}"
    answers = []
    for record in done.stdout.split("\0")[:-1]:
        difference, command, output = record.split("\x1f")
        output = output.replace(str(folder), "WORK").replace(DEFAULT_PARTITION, "default")
        output = _DATE_LINE.sub("DATE", _TIMESTAMP.sub("YYYY-MM-DDThh:mm:ss", output))
        answers.append(Answer(command, difference, _relabelled(output)))
    return answers


def _relabelled(output):
    """Returns the output with its job numbers counted in order of appearance, each as wide."""
    labels = {}
    return _JOB_NUMBER.sub(lambda m: labels.setdefault(m[0], f"JOB{len(labels) + 1:02}"), output)


def recorded(name):
    return json.loads(ANSWERS.read_text())[name]


def start_dibs(lab):
    """Makes a lab the likeness of the private Slurm, and returns the variables of its commands."""
    offer = ("--resources", f"cpu={CPUS},memory={MEMORY_MIB}Mi")
    named = ["unshare", "--uts", "sh", "-c", f'hostname {NODES[0]} && exec "$@"', "sh", *DIBS]
    lab.home.mkdir(mode=0o700)
    _skip_numbers(lab)
    lab.start(*offer, gpus="a100:2", program=named)
    lab.limits(cancel_settle_seconds=0)
    lab.dibs("queue", "create", "short", "--max-time-limit", "1h")
    join(lab, NODES[1], "--shared-fs", *offer)
    lab.dibs("slurm", "install", lab.folder / "bin")
    return lab.env | {"PATH": f"{lab.folder}/bin:{lab.env['PATH']}", "DEFAULT": "default"}


def _skip_numbers(lab):
    """Has dibs begin where Slurm does, so that numbers are as wide, and easy to find."""
    store, changes = Store.open(lab.db), Changes()
    changes.meta["last_job_number"] = FIRST_JOB - 1
    store.commit(changes)
    store.close()
