"""What the clients do while the server is killed. Each function runs in a thread of its own."""

import shutil
import time
from itertools import count
from pathlib import Path

from tests.checks.storm.client import SLURM, Submission
from tests.support.disks import free_bytes
from tests.support.lab import eventually
from tests.support.terminals import UserTerminal

JOB = str(Path(__file__).with_name("job.sh"))
QUEUES = ("vision", "speech")
PARKED, MOVED = "parked", "moved"  # the queues of the large sweeps, which never start
MOST_WAITING, LARGE_SWEEP = 30, 1500
# Each fills the disk until it is cancelled. The second also takes whatever room comes free.
FILLERS = {"log": "yes", "file": 'while :; do cat /dev/zero >> "$0"; sleep 0.002; done 2>&-'}
DISK_BYTES = 352 * 2**20  # a snapshot must leave 256 MiB free
BATCH_SCRIPT = """#!/bin/sh
#SBATCH --job-name={name} --partition={queue} --gres=gpu:1 --ntasks=2 --output=%x-%j.out
{array}
exec {command} srun sh -c 'echo "task $SLURM_PROCID"'
"""
# It copies each line that is typed into a file, up to the line `end`.
READER = 'echo ready; while read -r line && [ "$line" != end ]; do echo "$line" >> "$0"; done'


def _command(client, name, seconds=(0, 0, 0.05, 0.3, 2)):
    return [JOB, name, str(client.chance.choice(seconds)), client.chance.choice("00037")]


def _names(client, prefix, shortest_rest, longest_rest):
    for number in count():
        if not client.rests(client.chance.uniform(shortest_rest, longest_rest)):
            return
        yield f"{prefix}-{number}"


def plain_jobs(client, queue):
    """In bursts, so that each queue in turn borrows, and is reclaimed from."""
    chance, ids = client.chance, []
    for name in _names(client, queue, 0.01, 0.01):
        if chance.random() < 0.04:
            client.rests(chance.uniform(1, 8))
        if client.unfinished(queue=queue) >= MOST_WAITING:
            continue
        size = chance.choice([1, 1, 1, 3])
        body = {"command": _command(client, name), "gpus": chance.choice([0, 1, 1, 2])}
        body |= {"array": f"1-{size}", "max_parallel": 2} if size > 1 else {}
        ids += client.submit(name, Submission("plain", size), body | {"queue": queue})["job_ids"]
        if chance.random() < 0.1:
            job_id = chance.choice(ids[-20:])
            job = client.insist("POST", f"/api/v1/jobs/{job_id}/cancel")
            if job["status"] not in ("completed", "failed"):
                client.told.cancelled.add(job_id)


def short_jobs(client):
    """Jobs that end at once, so that kills fall between one job and the next."""
    for name in _names(client, "short", 0.5, 4):
        most = client.chance.choice((1, 1, 2, None))
        body = {"command": _command(client, name, [0]), "array": "1-25", "max_parallel": most}
        body |= {"gpus": client.chance.choice((0, 1)), "queue": QUEUES[0], "priority": 50}
        reply = client.submit(name, Submission("short", 25, in_order=most == 1), body)
        _await_end(client, f"/api/v1/groups/{reply['group_id']}")


def batch_scripts(client):
    """`sbatch` has no key to repeat itself by, so a script whose answer is lost is in doubt."""
    for name in _names(client, "batch", 0.5, 3):
        queue, size = client.chance.choice(QUEUES), client.chance.choice((1, 1, 2))
        submission = client.told.submissions[name] = Submission("batch", size)
        array = f"#SBATCH --array=1-{size}" if size > 1 else ""
        command = " ".join(_command(client, name))
        script = BATCH_SCRIPT.format(name=name, queue=queue, array=array, command=command)
        if number := client.command("sbatch", "--parsable", program=SLURM, input=script):
            submission.ids = _ids_of(client, f"number:{number.strip()}")
            _await_end(client, f"/api/v1/jobs/{submission.ids[-1]}")


def snapshots(client):
    """The source changes after each submission. Half of the trees are the server's own."""
    source = client.lab.folder / "source"
    source.mkdir()
    for name in _names(client, "snapshot", 0.5, 3):
        (source / "input").write_text(name)
        root = client.lab.folder / "copies" / name
        submission = client.told.submissions[name] = Submission("snapshot")
        words = ("--snapshot", "--hold", "--parsable", "-n", name, "-q", QUEUES[1], "-g", 1)
        words += ("--pass-env", "LEDGER", "--")  # the environment stays behind with the copy
        command = [*_command(client, name), "sh", "-c", "cat input >> written"]
        env = {"DIBS_SNAPSHOT_ROOT": root}
        if said := client.command("submit", *words, *command, cwd=source, env=env):
            submission.ids = [said.strip()]
        (source / "input").write_text("changed")
        if not (found := client.insist("GET", f"/api/v1/jobs/{name}", refusals=[404])):
            continue
        if client.chance.random() < 0.5:
            shutil.rmtree(root)  # as if it had come from another machine
        path = f"/api/v1/jobs/{found['job_id']}"
        client.insist("POST", f"{path}/release", refusals=[400, 409])  # it may run by now
        _await_end(client, path)


def terminals(client):
    """Lines are typed at an attached terminal, whether or not there is a server."""
    for name in _names(client, "terminal", 0.5, 2):
        typed, command = client.lab.work / f"{name}.typed", _command(client, name, [0])
        body = {"command": [*command, "sh", "-c", READER, str(typed)], "interactive": True}
        job_id = client.submit(name, Submission("terminal"), body | {"terminal": [24, 100]})[
            "job_id"
        ]
        terminal = _attach(client, job_id)
        lines = [f"line-{number}" for number in range(client.chance.randint(10, 60))]
        for line in (*lines, "end"):
            terminal.type(f"{line}\n")
            time.sleep(0.2)
        eventually(lambda t=terminal: t.process.poll() is not None, f"{name} to end", timeout=600)
        if terminal.process.returncode != int(command[-1]):
            status = terminal.process.returncode
            client.told.faults.append(f"`attach {job_id}` exited {status}:\n{terminal.text}")
            client.insist("POST", f"/api/v1/jobs/{job_id}/cancel")
        elif (arrived := typed.read_text().split()) != lines:
            client.told.faults.append(f"{job_id} was typed {len(lines)} lines, and got {arrived}")
        terminal.ends(terminal.process.returncode)
        client.told.tally["lines typed"] += len(lines)


def _attach(client, job_id):
    """Returns a terminal that shows the job. A command that finds no server at first gives up."""
    while True:
        eventually(client.is_answered, "the server", timeout=600)
        terminal = UserTerminal(client.lab, "attach", job_id, env=client.env)
        eventually(
            lambda t=terminal: "ready" in t.text or t.process.poll() is not None, timeout=600
        )
        if "ready" in terminal.text:
            return terminal
        terminal.ends(terminal.process.returncode)


def small_sweeps(client):
    """Each is submitted held, and then edited, released, and perhaps cancelled, as a whole."""
    for name in _names(client, "sweep", 0.5, 3):
        body = {"command": _command(client, name), "array": "1-6", "gpus": 1, "hold": True}
        submission = Submission("sweep", 6, env_word=f"edit-of-{name}")
        body |= {"queue": client.chance.choice(QUEUES), "priority": 50}
        group = client.submit(name, submission, body)["group_id"]
        path = f"/api/v1/groups/{group}"
        client.rests(client.chance.uniform(0, 2))
        client.insist("PATCH", path, json={"env": {"WORD": submission.env_word}})
        with open(client.lab.env["LEDGER"], "a") as ledger:
            ledger.write(f"released {name} - - -\n")
        client.insist("POST", f"{path}/release", refusals=[400, 409])  # none may wait by now
        if client.chance.random() < 0.5:
            client.rests(client.chance.uniform(0, 2))
            client.insist("POST", "/api/v1/cancel", json={"jobs": [group]})
            jobs = client.get("/api/v1/jobs", group=group)["jobs"]
            ended = ("completed", "failed")
            client.told.cancelled |= {job["job_id"] for job in jobs if job["status"] not in ended}
        _await_end(client, path)


def large_sweeps(client):
    """Each change of a sweep is stored whole or not at all, wherever the server is killed."""
    for name in _names(client, "large", 1, 6):
        body = {"command": ["false"], "array": f"1-{LARGE_SWEEP}", "queue": PARKED, "at": "+9d"}
        is_whole = _all_or_none(
            client, f"the submission of {name}", lambda: client.count(queue=PARKED)
        )
        group = client.post_job(name, body, after_a_cut=is_whole)["group_id"]
        is_whole(is_acknowledged=True)
        _change_whole(client, group)
        client.told.tally["large sweeps"] += 1


def _change_whole(client, group):
    path = f"/api/v1/groups/{group}"

    def held():
        return client.get(path)["held"]

    def counter(**query):
        return lambda: client.count(group=group, **query)

    for method, route, body, changed in [
        ("POST", f"{path}/hold", None, held),
        ("PATCH", path, {"queue": MOVED}, counter(queue=MOVED)),
        ("POST", f"{path}/release", None, lambda: LARGE_SWEEP - held()),
        ("POST", "/api/v1/cancel", {"jobs": [group]}, counter(status="cancelled")),
    ]:
        is_whole = _all_or_none(client, f"{method} {route}", changed)
        client.insist(method, route, json=body, after_a_cut=is_whole)
        is_whole(is_acknowledged=True)
    client.delete(path)


def _all_or_none(client, what, count_changed):
    """Returns a check that a change has reached every job or, if it was cut off, all or none.

    One that was stored before the kill goes on by itself, so that check waits for it.
    """

    def check(is_acknowledged=False):
        client.told.tally["changes of a large sweep that were cut off"] += not is_acknowledged
        deadline = time.monotonic() + (0 if is_acknowledged else 600)
        allowed = [LARGE_SWEEP] if is_acknowledged else [0, LARGE_SWEEP]
        while (changed := count_changed()) not in allowed and time.monotonic() < deadline:
            time.sleep(0.2)
        if changed not in allowed:
            how = "was acknowledged" if is_acknowledged else "was cut off"
            client.told.faults.append(f"{what} {how}, and reached {changed} of {LARGE_SWEEP} jobs")

    return check


def full_disks(client):
    disk = client.lab.home.parent
    for name in _names(client, "filler", 5, 25):
        kind, script = client.chance.choice([*FILLERS.items()])
        body = {"command": ["sh", "-c", script, str(disk / "ballast")], "cpus": "0.1", "grace": 1}
        path = f"/api/v1/jobs/{client.post_job(name, body | {'priority': 50})['job_id']}"
        eventually(lambda: free_bytes(disk) <= DISK_BYTES // 8, timeout=300)
        client.told.tally[f"disks filled by a {kind}"] += 1
        time.sleep(client.chance.uniform(1, 6))
        client.insist("POST", f"{path}/cancel")
        _await_end(client, path)
        client.delete(path)
        (disk / "ballast").unlink(missing_ok=True)


def _ids_of(client, reference):
    found = client.get("/api/v1/find", name=reference)
    if job := found.get("job"):
        return [job["job_id"]]
    jobs = client.get("/api/v1/jobs", group=found["group"]["group_id"], order="oldest")["jobs"]
    return [job["job_id"] for job in jobs]


def _await_end(client, path):
    while not client.get(f"{path}/wait", timeout=5)["is_terminal"]:
        pass
