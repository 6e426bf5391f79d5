"""`sbatch`, `dibs submit SCRIPT` and `dibs run SCRIPT`, against a real server."""

import json
import os
import re
from datetime import datetime

import pytest

from dibs.slurm.install import install
from tests.support.lab import eventually


@pytest.fixture(scope="module")
def lab(shared):
    install(str(shared.folder / "bin"))
    shared.limits(cancel_settle_seconds=0)
    shared.post("/api/v1/queues", {"manifest": json.dumps(QUEUE)})
    yield shared
    shared.post("/api/v1/cancel", {"all": True})


QUEUE = {
    "apiVersion": "scheduling.volcano.sh/v1beta1",
    "kind": "Queue",
    "metadata": {"name": "gpu"},
}


def sbatch(lab, *words, **options):
    return lab.dibs(*words, program=[lab.folder / "bin" / "sbatch"], **options)


def write(lab, name, *lines):
    (lab.work / name).write_text("\n".join(["#!/bin/bash", *lines, ""]))
    return name


def test_a_script_runs_as_it_was_submitted_with_what_it_asked_for(lab):
    lines = (
        "\ufeff#!/bin/bash",
        "#SBATCH --gres=gpu:v100:2 --mem=1G -t 0:30 --signal=USR1@5",
        "#SBATCH -p nowhere,GPU --mail-type=END",
        "#SBATCH --mail-type=FAIL",
        'echo "$SLURM_JOB_NAME $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES $# $1 $2"',
        "echo second >&2",
    )
    (lab.work / "dos.sh").write_bytes("\r\n".join(lines).encode())
    done = sbatch(lab, "--hold", "dos.sh", "a b", "{script}")
    number = done.stdout.removeprefix("Submitted batch job ").strip()
    assert done.stderr == "sbatch: --mail-type has no effect: `dibs notify` sends messages\n"
    job = lab.job(number)
    assert (job["held"], job["queue"], job["time_limit"]) == (True, "gpu", 60)
    assert job["request"]["resources"] == {"cpu": "1", "memory": "1Gi"}
    write(lab, "dos.sh", "exit 1")
    lab.post(f"/api/v1/jobs/{number}/release")
    printed = f"dos.sh {number} 2,3 2 a b {{script}}\nsecond\n"
    assert lab.output(number) == (lab.work / f"slurm-{number}.out").read_text() == printed


def test_an_array_on_standard_input_is_awaited_and_gives_its_highest_exit_code(lab):
    (lab.work / "in").mkdir()
    for index in (1, 3):
        (lab.work / "in" / f"{index:02}.txt").write_text(f"input {index} ")
    script = "#!/bin/sh\n#SBATCH -a 1-4:2%1 -D in -i %2a.txt -o %x_%A_%a.out -e %a.err\n"
    script += 'cat; echo "$1"; echo $SLURM_ARRAY_TASK_MAX >&2; exit $((5 - SLURM_ARRAY_TASK_ID))\n'
    done = sbatch(lab, "--wait", "--parsable", "/dev/stdin", "{index}", input=script, code=4)
    group = int(done.stdout)
    assert (lab.work / f"in/stdin_{group}_3.out").read_text() == "input 3 {index}\n"
    assert (lab.work / "in/1.err").read_text() == "3\n"
    first, second = (lab.job(f"{group}_{index}") for index in (1, 3))
    assert first["finished_at"] <= second["started_at"]


def test_a_jobs_script_and_commands_are_locked_against_the_cleaning_of_tmp(lab):
    script = 'for f in "${0%/*}" "$DIBS_RUNNER_FOLDER"; do flock -n "$f" true; echo $?; done'
    number = sbatch(lab, "--parsable", "--wrap", script).stdout.strip()
    assert lab.output(number) == "1\n1\n"


def test_a_job_that_a_signal_ends_gives_1(lab):
    done = sbatch(lab, "-QW", "-o", "/dev/null", input="#!/bin/sh\nkill -9 $$\n", code=1)
    assert (done.stdout, done.stderr) == ("", "")


def test_a_job_that_may_not_be_requeued_never_runs_twice(lab):
    wrap = "--wrap=echo ran >>once; exec sleep 600"
    number = int(sbatch(lab, "--parsable", "--no-requeue", wrap).stdout)
    eventually((lab.work / "once").exists)
    lab.post(f"/api/v1/jobs/{number}/requeue", {})
    assert lab.wait(number)["status"] == "failed"
    assert b"submitted with --no-requeue" in lab.log(number)
    assert (lab.work / "once").read_text() == "ran\n"


def test_a_script_with_a_snapshot_stays_in_it(lab):
    (tree := lab.work / "tree").mkdir()
    write(lab, "tree/job.sh", "#SBATCH -t 1", 'cd "$SLURM_SUBMIT_DIR" && touch made && ls')
    assert "job.sh\nmade\n" in lab.dibs("run", "--snapshot", "job.sh", cwd=tree).stdout
    assert not (tree / "made").exists()


def test_dependencies_and_a_start_time_hold_a_job_back(lab):
    first = lab.job(lab.submit("true", hold=True))
    number = first["number"]
    conditions = f"--dependency=afterok:{number},afternotok:{number},{number},singleton"
    done = sbatch(
        lab, "--parsable", conditions, "-b", "2030-01-02T03:04", "--no-requeue", "--wrap=:"
    )
    job = lab.job(int(done.stdout))
    assert job["after"] == job["after_failed"] == job["after_any"] == [first["job_id"]]
    assert (job["name"], job["one_at_a_time"], job["preemptible"]) == ("wrap", True, False)
    assert datetime.fromisoformat(job["not_before"]) == datetime(2030, 1, 2, 3, 4).astimezone()


@pytest.mark.parametrize(
    ("export", "printed"),
    [("ALL,A=new,C='x,y'", "new b 'x,y' - 1"), ("B,C=c", "- b c login 1")],
)
def test_export_chooses_the_variables(lab, export, printed):
    (lab.work / ".profile").write_text("echo Welcome; export LOGIN=login")
    env = {"A": "a", "B": "b", "SLURM_OWN": "1", "HOME": lab.work, "SHELL": "/bin/sh"}
    wrap = "--wrap=echo ${A--} $B $C ${LOGIN--} $SLURM_OWN"
    number = int(sbatch(lab, "--parsable", f"--export={export}", wrap, env=env).stdout)
    assert lab.output(number) == printed + "\n"
    assert "y'" not in json.dumps(lab.job(number))


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("--test-only -c 9999 -p none --wrap=:", 0, "Job 0 "),
        ("--gres=gpu:3 --wrap=: x", 1, "error: Script arguments not permitted"),
        ("--gres=gpu:9 --wrap=:", 1, "error: Batch job submission failed: it can never run"),
        ("-D missing --wrap=:", 1, "is not a directory"),
        ("-d afterok:99999 --wrap=:", 1, "99999"),
        ("--container=/c --wrap=:", 1, "error: --container is not supported"),
        ("-n1 : -n2 job.sh", 1, "no heterogeneous jobs"),
        ("missing.sh", 1, "error: Unable to open file missing.sh"),
        ("-t soon --wrap=:", 255, "error: Invalid --time specification"),
        ("--gpu-count=1", 255, 'Try "sbatch --help"'),
    ],
)
def test_a_trial_or_a_refusal_leaves_no_job(lab, words, code, said):
    before = lab.get("/api/v1/jobs", limit=1)["jobs"]
    done = sbatch(lab, *words.split(), code=code)
    assert (done.stdout, said in done.stderr) == ("", True), done.stderr
    assert [job["id"] for job in lab.get("/api/v1/jobs", limit=1)["jobs"]] == [
        job["id"] for job in before
    ]


def test_dibs_run_reads_the_directives_and_its_own_flags_win(lab):
    name = write(
        lab,
        "flags.sh",
        "#SBATCH -J theirs -p nowhere --gres=gpu:h100:8 --mem=9T -o flags.out",
        'echo $SLURM_JOB_NAME $SLURM_GPUS_ON_NODE $SLURM_MEM_PER_NODE "$@"',
        "exit 3",
    )
    flags = ("-n", "mine", "-g1", "--memory=1Gi", "-q", "gpu")
    done = lab.dibs("run", *flags, name, "--lr", "1", "--gpus", "2", code=3)
    assert done.stdout == (lab.work / "flags.out").read_text() == "mine 1 1024 --lr 1 --gpus 2\n"
    assert "'--gpus' goes to the script" in done.stderr
    assert "nowhere" not in done.stderr


def test_dibs_submit_makes_an_array_and_dibs_run_refuses_one(lab):
    name = write(lab, "array.sh", "#SBATCH -a 0-9%2 --comment=kept", "true")
    flags = ("--hold", "--array", "4,5%1", "--annotation", "own=1", "--format", "json")
    reply = json.loads(lab.dibs("submit", *flags, name).stdout)
    notes = lab.job(reply["job_id"])["annotations"]
    assert (reply["count"], notes["own"], notes["slurm.comment"]) == (2, "1", "kept")
    assert "give an array to `dibs submit`" in lab.dibs("run", name, code=2).stderr


def test_only_a_script_that_speaks_slurm_and_is_submitted_as_one_gets_its_variables(lab):
    count = "env | grep -c ^SLURM; true"
    plain = lab.dibs("run", write(lab, "plain.sh", count))
    command = lab.dibs("run", "--", "bash", write(lab, "job.sh", "#SBATCH -G 1", count))
    assert plain.stdout == command.stdout == "0\n"
    assert "#SBATCH" not in plain.stderr
    assert "the #SBATCH lines of 'job.sh' are ignored" in command.stderr
    assert "`dibs run job.sh` reads them" in command.stderr


def test_explain_needs_no_server_and_fails_for_what_would_be_refused(idle):
    name = write(idle, "job.sh", "#SBATCH -N2 -G a100:4 --mem=0 -A lab", "#SBATCH --bb=x")
    report = idle.json("slurm", "explain", name, code=1)
    assert (report["gpus_per_node"], report["ignored"]) == (2, ["--account"])
    done = idle.dibs("slurm", "explain", name, code=1)
    assert "2 a100 on each node" in done.stdout
    assert "--bb is not supported" in done.stderr
    assert not idle.home.exists()


def test_install_says_what_is_left_to_do(idle):
    (real := idle.work / "real").mkdir()
    (real / "sbatch").touch(0o755)
    done = idle.dibs("slurm", "install", "bin", env={"PATH": f"{real}:{idle.work}/bin"})
    assert f"your PATH finds {real}/sbatch first" in done.stderr
    assert os.access(idle.work / "bin/squeue", os.X_OK)


def test_the_file_of_a_script_that_was_stopped_ends_with_the_cause(lab):
    saves = "trap 'echo saved; exit' TERM; touch saves.on; sleep 600 & wait"
    cancelled = int(sbatch(lab, "--parsable", "-o", "cancelled", f"--wrap={saves}").stdout)
    eventually((lab.work / "saves.on").exists)
    lab.cancel(cancelled)
    lab.wait(cancelled)
    stopped = "dibs: the job was stopped at [-0-9T:]+"
    assert re.search(f"saved\n{stopped}; .*\n$", (lab.work / "cancelled").read_text())
    name = write(lab, "late.sh", "#SBATCH -o late", "sleep 600")
    lab.dibs("run", "--time-limit", "0.5s", name, code=None)
    assert re.search(f"{stopped} due to time limit\n$", (lab.work / "late").read_text())


def test_a_job_reads_its_own_script_and_which_gpus_it_has(lab):
    name = write(
        lab,
        "keeps.sh",
        "#SBATCH --gres=gpu:v100:2",
        "scontrol write batch_script $SLURM_JOB_ID kept.sh",
        "scontrol write batch_script $SLURM_JOB_ID - | cmp - keeps.sh",
        "scontrol write batch_script 99999 2>&1",
        "scontrol show job $SLURM_JOB_ID | grep -c IDX",
        "scontrol show job -d $SLURM_JOB_ID | grep -o ' GRES=.*'",
    )
    number = lab.dibs("submit", "--parsable", name).stdout.strip()
    assert lab.output(number).splitlines() == [
        f"batch script for job {number} written to kept.sh",
        "scontrol: error: dibs gives a batch script only to the job that runs it",
        "0",
        " GRES=gpu:v100:2(IDX:2-3)",
    ]
    assert (lab.work / "kept.sh").read_text() == (lab.work / name).read_text()


def test_dibs_submit_gives_a_script_a_number_that_sbatch_takes(lab):
    name = write(lab, "first.sh", "#SBATCH -H -a 1-2", "true")
    number = int(lab.dibs("submit", "--parsable", name).stdout)
    follower = int(sbatch(lab, "--parsable", f"-dafterok:{number}", "--wrap=:").stdout)
    assert lab.job(follower)["after"] == [lab.job(f"{number}_1")["group_id"]]
    done = lab.dibs("submit", "-o", "%x-%j.out", name)
    assert f"Its number, for squeue and scancel, is {follower + 1}." in done.stdout
    assert "takes %x as it is, since only sbatch fills that in; write {name}" in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("--gres=gpu:1 job.sh", 2, "--gres is an option of sbatch: use that, or write --gpus"),
        ("-n mine -p gpu -- true", 2, "-p is an option of sbatch: use that, or write --queue"),
        ("--qos high job.sh", 2, "use that, or an #SBATCH line"),
        ("python train.py --time 5", 2, "a job's own options go after --"),
        ("missing.sh argument", 1, "missing.sh: No such file"),
    ],
)
def test_dibs_submit_names_a_slurm_users_slip(lab, words, code, said):
    assert said in lab.dibs("submit", *words.split(), code=code).stderr


@pytest.mark.parametrize("whom", ["--batch", "--full"])
def test_a_signal_that_ends_the_job_is_no_failure_of_scancel(lab, whom):
    number = sbatch(lab, "--parsable", f"--wrap=touch on{whom}; exec sleep 600").stdout.strip()
    eventually((lab.work / f"on{whom}").exists)
    done = lab.dibs(whom, "-s", "TERM", number, program=[lab.folder / "bin" / "scancel"])
    assert (done.stderr, lab.wait(number)["signal"]) == ("", 15)
