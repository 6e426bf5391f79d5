import sys

from tests.support.lab import eventually

SAVING = (
    "trap 'echo saved; exit 0' TERM; echo began; [ $DIBS_ATTEMPT = 3 ] || { sleep 600 & wait; }"
)


def test_the_command_and_the_sdk_stop_a_job_gracefully_and_it_runs_again(shared):
    job = shared.shell(SAVING, gpus=1)
    eventually(lambda: shared.log(job))
    assert shared.dibs("requeue", job).stdout.startswith(f"{job} is stopping: requeued by")
    eventually(lambda: shared.job(job)["attempt"] == 2 and shared.log(job) == b"began\n")
    shared.dibs(
        "-c", f"import dibs; dibs.Client().job('{job}').requeue()", program=[sys.executable]
    )
    outcomes = [attempt["outcome"] for attempt in shared.wait(job)["attempts"]]
    assert outcomes == ["requeued", "requeued", "completed"]
    assert b"saved" in shared.log(job, attempt=1)
    assert "only a running job" in shared.dibs("requeue", job, code=1).stderr
