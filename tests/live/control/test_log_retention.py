"""Logs that pass their limits, on a real server and a real worker."""

from tests.support.lab import GATED, eventually
from tests.support.workers import QUICK, join

DAY = 86400


def test_old_logs_go_from_the_server_and_a_worker_and_a_running_jobs_log_stays(roomy):
    lab, prints = roomy, "head -c 600000 /dev/zero"
    lab.limits(**QUICK)
    worker = join(lab, "w")
    remote, oldest, newest = (lab.shell(prints, target=at) for at in ("worker", "local", "local"))
    running = lab.submit("sh", "-c", f"echo still here; {GATED}", "gate", 0, target="worker")
    eventually(lambda: lab.log(running))
    for job, days in ((remote, 40), (oldest, 20), (newest, 10)):
        lab.wait(job)
        lab.sql(f"UPDATE jobs SET completed_at = completed_at - {days * DAY} WHERE id = '{job}'")
    (workers_logs,) = worker.home.glob("workers/*/logs")
    unsent = workers_logs / "boot-0badf00d.1.log"
    unsent.write_text("what the worker could not send")
    lab.dibs(
        "-d", "40 days ago", *lab.home.glob("logs/*"), *workers_logs.iterdir(), program=["touch"]
    )
    assert "1.7Mi in 4 files; kept until their jobs are deleted" in lab.dibs("status").stdout

    assert "such as 30d" in lab.dibs("limits", "set", "max_log_age=30", code=1).stderr
    lab.limits(max_log_age="30d", max_log_storage="1Mi")
    eventually(lambda: lab.get("/api/v1/status")["logs"]["files"] == 2)
    eventually(lambda: not unsent.exists())
    lab.kill()
    lab.start("--port", lab.url.rpartition(":")[2])
    assert "were removed, since max_log_age is 30d" in lab.dibs("logs", remote, code=1).stderr
    assert "removed, since max_log_storage is 1Mi" in lab.dibs("show", oldest).stdout
    assert (len(lab.log(newest)), lab.job(newest)["logs_removed"]) == (600_000, None)
    assert [path.read_text() for path in workers_logs.iterdir()] == ["still here\n"]
    assert lab.log(running) == b"still here\n"
