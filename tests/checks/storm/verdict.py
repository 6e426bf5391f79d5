"""Compares the ledger, and what the clients were told, with what dibs has after the storm."""

from collections import defaultdict

from tests.support.lab import ENDED

_PAGE = 200


def faults(client):
    lab, told = client.lab, client.told
    lines = [line.split() for line in (lab.work / "ledger").read_text().splitlines()]
    yield from overlaps(line for line in lines if line[0] != "released")
    yield from out_of_turn(lines, told.submissions)
    runs, names = defaultdict(dict), defaultdict(set)  # by job: each attempt's last word
    for word, name, job_id, attempt, _ in (line for line in lines if line[0] != "released"):
        runs[job_id][int(attempt)] = word
        names[job_id].add(name)
    stored = _ids_by_name(client)
    yield from miscounts(stored, told.submissions)
    for job_id in runs.keys() - {job_id for ids in stored.values() for job_id in ids}:
        yield f"{job_id} ran as {names[job_id]}, and is not stored"
    for name, submission in told.submissions.items():
        told.tally["submissions in doubt"] += submission.ids is None
        for job in map(lab.job, stored.get(name, ())):
            job_id, own_name = job["job_id"], f"{name}.{job['array_index'] or 0}"
            told.tally.update([f"{submission.kind} jobs", job["status"]])
            told.tally.update(f"attempts {each['outcome']}" for each in job["attempts"])
            if names[job_id] - {own_name}:
                yield f"{job_id} is {own_name}, and ran as {names[job_id]}"
            for fault in disagreements(job, runs[job_id], job_id in told.cancelled):
                yield f"{job_id} {fault}: it wrote {runs[job_id]}, and dibs has {job['attempts']}"
            if _had_no_room_for_its_tree(job):
                told.tally["snapshot jobs that had no room for their tree"] += 1
            elif job["status"] != "cancelled":
                found = [
                    *misreports(job, own_name, submission),
                    *_lost_files(client, job, submission),
                ]
                yield from (f"{job_id} ({own_name}) {fault}" for fault in found)
    yield from told.faults
    kinds = {each.kind for each in told.submissions.values()}
    for kind in sorted(
        kinds - {told.submissions[name].kind for name in stored.keys() & told.submissions.keys()}
    ):
        yield f"no {kind} job was ever stored, so the storm has not tried those"


def _ids_by_name(client):
    stored = defaultdict(list)
    for offset in range(0, client.count(), _PAGE):
        for job in client.get("/api/v1/jobs", order="oldest", limit=_PAGE, offset=offset)["jobs"]:
            stored[job["name"]].append(job["job_id"])
    return stored


def miscounts(stored, submissions):
    """A submission is stored as it was acknowledged. One in doubt is stored whole or not at all."""
    for name in stored.keys() - submissions.keys():
        yield f"{name} is stored, and was never submitted or has been deleted"
    for name, submission in submissions.items():
        ids = stored.get(name, [])
        if submission.ids not in (None, ids) or len(ids) not in (0, submission.size):
            yield f"{name} was acknowledged as {submission.ids}, and is stored as {ids}"


def overlaps(lines):
    holders, begun = {}, set()
    for word, _, job_id, attempt, gpus in lines:
        run = job_id, attempt
        if word != "began":
            holders = {what: holder for what, holder in holders.items() if holder != run}
            continue
        if run in begun:
            yield f"attempt {attempt} of {job_id} started twice"
        begun.add(run)
        for what in (f"job {job_id}", *(f"GPU {gpu}" for gpu in gpus.split(",") if gpu != "-")):
            if holders.setdefault(what, run) != run:
                yield f"{what} was in use by {holders[what]} when {run} began"


def out_of_turn(lines, submissions):
    """No job of a held sweep begins, and an array that runs one at a time keeps its order."""
    released, latest = set(), {}
    for word, job_name, *_ in lines:
        name, _, index = job_name.partition(".")
        if word == "released":
            released.add(name)
        elif word == "began" and (submission := submissions.get(name)):
            if submission.kind == "sweep" and name not in released:
                yield f"{job_name} began while it was held"
            if submission.in_order and int(index) - latest.get(name, 0) not in (0, 1):
                yield f"{job_name} began out of its order, after index {latest.get(name)}"
            latest[name] = int(index)


def disagreements(job, runs, was_cancelled):
    outcomes = {attempt["number"]: attempt["outcome"] for attempt in job["attempts"]}
    if job["status"] not in ENDED or (job["status"] == "cancelled") != was_cancelled:
        yield f"is {job['status']}, and was {'' if was_cancelled else 'not '}cancelled"
    if not runs.keys() <= outcomes.keys():
        yield "ran more often than dibs knows"
    if _had_no_room_for_its_tree(job):
        if len(outcomes) in runs:
            yield "ran, and is said to have had no room"
    elif job["status"] != "cancelled":
        last = runs.get(len(outcomes))
        if last != f"exit{job['exit_code']}" or (last == "exit0") != (job["status"] == "completed"):
            yield f"is {job['status']} with exit code {job['exit_code']}"
    # No keeper is killed here, so only an eviction is a reason to run again.
    if any(outcomes[number] != "evicted" for number in range(1, len(outcomes))):
        yield "ran again without cause"


def misreports(job, name, submission):
    """A job that ran to its end has the result and the error line that its last attempt gave."""
    written = {"by": name, "attempt": len(job["attempts"]), "word": submission.env_word}
    if job["result"] != written:
        yield f"wrote the result {written}, and has {job['result']} ({job['result_error']})"
    has_line = job["error_line"] == f"ValueError: in {name}"
    if job["status"] == "failed" and not (has_line or _has_lost_output(job)):
        yield f"has the error line {job['error_line']!r}"


def _had_no_room_for_its_tree(job):
    return (
        job["status"] == "failed" and "could not start: the snapshot needs" in job["error_message"]
    )


def _has_lost_output(job):
    """Whether its story owns up to output for which a full disk had no room."""
    return any(event["kind"] == "output_lost" for event in job["events"])


def _lost_files(client, job, submission):
    lab, name = client.lab, job["name"]
    if _has_lost_output(job):
        client.told.tally["jobs that lost output to a full disk, and say so"] += 1
    elif b"some output" not in lab.log(job["job_id"]):
        yield "ran to its end, and its log lacks its output"
    if submission.kind == "batch":
        output = (lab.work / f"{name}-{job['number']}.out").read_text().splitlines()
        for line in ("task 0", "task 1", "some output"):
            if not 0 < output.count(line) <= len(job["attempts"]):
                yield f"has {line!r} {output.count(line)} times in its output file: {output}"
    if submission.kind == "snapshot":
        fetched = lab.folder / "fetched" / name
        client.command("fetch", job["job_id"], "--to", fetched)
        written = (fetched / "written").read_text() if (fetched / "written").exists() else ""
        if not written or written.replace(name, ""):
            yield f"copied its snapshot's input, and a fetch brings {written!r}"
