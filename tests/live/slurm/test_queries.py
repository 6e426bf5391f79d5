"""Slurm's queries among several people, and what they do where Slurm has no like case."""

import pytest

import dibs
from dibs.model.errors import Invalid
from dibs.slurm.install import install
from tests.support.lab import eventually
from tests.support.team import team_lab


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        lab.env["PATH"] = f"{install(str(lab.folder / 'bin')).folder}:{lab.env['PATH']}"
        lab.start()
        lab.dibs("queue", "create", "vision")
        lab.ada, lab.eve = lab.add_user("ada", team="vision"), lab.add_user("eve")
        yield lab


def run(person, command, *words, code=0):
    return person.dibs(*words, program=[command], code=code)


def held(person, **options):
    return person.job(person.submit("secret-program", hold=True, **options))


def test_others_see_only_what_the_settings_show_and_can_change_nothing(lab):
    job = held(lab.ada, annotations={"slurm.comment": "secret"})
    number, columns = job["number"], "%i %u %P %j %k %o %Z"
    own = run(lab.ada, "squeue", "--me", "-ho", columns).stdout
    assert own == f"{number} ada vision secret-program secret secret-program {lab.work}\n"
    outline = run(lab.eve, "squeue", "-u", "ada", "-ho", columns).stdout
    assert outline == f"{number} ada vision (a command) (null) (null) (null)\n"
    assert "permission denied" in run(lab.eve, "scancel", number, code=1).stderr
    assert "permission denied" in run(lab.eve, "scontrol", "release", number, code=1).stderr

    follower = held(lab.eve, after=[job["job_id"]])["number"]
    lab.limits(job_visibility="own")
    page = lab.eve.get("/api/v1/briefs", ended_since=0, details=True, user=["ada", "eve", "nobody"])
    assert [(each["number"], each.get("awaits")) for each in page["jobs"]] == [(follower, None)]
    assert page["unknown_users"] == []
    assert "Invalid job id" in run(lab.eve, "squeue", "-j", number, code=1).stderr
    assert lab.job(number)["held"]
    lab.cancel(number)
    assert lab.eve.get("/api/v1/briefs", ended_since=0, number=number)["jobs"] == []
    lab.limits(job_visibility="all")


def test_an_admins_scancel_spares_others_unless_it_names_them(lab):
    own, theirs = held(lab, name="same"), held(lab.ada, name="same")
    assert "--name is empty" in run(lab, "scancel", "-n", "", "-u", "ada", code=1).stderr
    run(lab, "scancel", "-n", "same")
    assert [lab.status(job["job_id"]) for job in (own, theirs)] == ["cancelled", "pending"]
    run(lab, "scancel", "-n", "same", "-u", "ada")
    assert lab.status(theirs["job_id"]) == "cancelled"


def test_a_number_is_never_taken_for_a_name(lab):
    numbered = held(lab)
    named = held(lab, name=str(number := numbered["number"]))
    assert f"number:{number}" in lab.dibs("cancel", number, code=1).stderr
    assert f"number:{number}" in lab.dibs("release", number, code=1).stderr
    follower = run(lab, "sbatch", "--parsable", "-d", f"afterok:{number}", "--wrap", "true").stdout
    assert lab.job(f"number:{follower.strip()}")["after"] == [numbered["job_id"]]
    run(lab, "scancel", number)
    assert [lab.status(job["job_id"]) for job in (numbered, named)] == ["cancelled", "pending"]

    client = dibs.Client(f"unix://{lab.home}/dibs.sock")
    assert (client.job(number).id, client.job(str(number)).id) == (
        numbered["job_id"],
        named["job_id"],
    )
    with pytest.raises(Invalid, match="give an id"):
        client.job(str(number)).cancel()
    lab.cancel(named["job_id"])


def test_the_default_partition_is_the_callers(lab):
    assert run(lab.ada, "sinfo", "-ho", "%P").stdout == "default\nvision*\n"


def test_a_requeue_of_an_arrays_failed_job_keeps_its_id(lab):
    first = lab.wait(lab.shell("test -e again", array="4"))
    label = f"{first['group_number']}_4"
    (lab.work / "again").touch()
    run(lab, "scontrol", "requeue", label)
    assert lab.wait(label)["retry_of"] == first["job_id"]
    states = run(lab, "sacct", "-nXP", "-j", first["group_number"], "-o", "jobid,state").stdout
    assert states == f"{label}|COMPLETED\n"


def test_a_signal_reaches_the_script_and_with_full_its_children(lab):
    loop = "while :; do sleep 0.2 & wait $!; done"
    script = f'trap "echo heard" USR1; (trap "echo child" USR1; echo up; {loop}) & {loop}'
    number = run(lab, "sbatch", "--parsable", "--wrap", script).stdout.strip()
    lab.wait(number, "running")
    eventually(lambda: b"up" in lab.log(number))
    run(lab, "scancel", "-b", "-s", "USR1", number)
    eventually(lambda: b"heard" in lab.log(number))
    assert b"child" not in lab.log(number)
    run(lab, "scancel", "--full", "-s", "USR1", number)
    eventually(lambda: b"child" in lab.log(number))
    run(lab, "scancel", number)


def test_a_job_that_reached_its_limit_is_a_timeout_whose_step_was_cancelled(lab):
    number = lab.wait(lab.submit("sleep", "600", time_limit="0.2s"))["number"]
    states = run(lab, "sacct", "-nP", "-j", number, "-o", "state,exitcode").stdout
    assert states == "TIMEOUT|0:0\nCANCELLED|0:15\n"
    chosen = [run(lab, "sacct", "-nX", "-j", number, "-s", s).stdout for s in ("pd,r", "pd,r,to")]
    assert [text.count("TIMEOUT") for text in chosen] == [0, 1]


def test_jobs_past_the_kinds_that_a_listing_explains_wait_for_their_priority(lab):
    job = {"command": ["sleep", "600"], "cwd": str(lab.work), "gpus": 4, "name": "kind"}
    kinds = [job | {"time_limit": f"{1000 + n}s"} for n in range(502)]
    ids = lab.post("/api/v1/batches", {"jobs": kinds})["job_ids"]
    lab.wait(ids[0], "running")
    reasons = run(lab, "squeue", "-h", "-n", "kind", "-S", "i", "-o", "%r").stdout.split()
    assert reasons == ["None", *["Resources"] * 500, "Priority"]
    assert run(lab, "squeue", "-ho", "%r", "-j", lab.job(ids[-1])["number"]).stdout == "Resources\n"
    run(lab, "scancel", "-n", "kind")


def test_a_listing_goes_on_over_pages_of_waiting_and_ended_jobs(lab):
    group = held(lab, array="1-5200")["group_number"]
    run(lab, "scancel", f"{group}_[2-9,5101]")
    rows = run(lab, "squeue", "-h", "-t", "all", "-j", group, "-o", "%i %t").stdout
    assert rows == f"{group}_[2-9,5101] CA\n{group}_[1,10-5100,5102-5200] PD\n"


def test_a_job_that_requeues_itself_runs_again_though_it_then_exits_well(lab):
    line = "trap '' TERM; [ $DIBS_ATTEMPT = 2 ] || scontrol requeue $DIBS_JOB_NUMBER"
    job = lab.wait(lab.shell(line, inherited_env=lab.env))
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["requeued", "completed"]
    assert job["attempts"][0]["detail"] == "requeued at its own request"
