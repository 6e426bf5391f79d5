"""Servers on PostgreSQL, while they and it come and go."""

import os
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import psutil
import pytest

from dibs.client.connection import Connection
from dibs.client.endpoint import parse_urls
from tests.support.counted import counted, main_pid, runs
from tests.support.lab import eventually, is_alive
from tests.support.programs.postgres import PASSWORD
from tests.support.sql import end_lock_session, sql
from tests.support.workers import join

pytestmark = pytest.mark.postgres_only


def role(lab):
    with suppress(httpx.TransportError):
        reply = lab.http.get("/api/v1/server")
        return "active" if reply.status_code == 200 else reply.json()["code"]


def becomes(lab, wanted):
    eventually(lambda: role(lab) == wanted, f"the server to be {wanted}")


@contextmanager
def load(lab, *servers):
    """Submits as the command line does. Yields each acknowledged job's id by its name."""
    acknowledged, failures, done, token = {}, [], threading.Event(), lab.new_token()

    def submit(client):
        endpoints = parse_urls([server.url for server in (lab, *servers)], "the test")
        endpoints = [endpoint._replace(token=token) for endpoint in endpoints]
        connection = Connection(endpoints, lambda _: None, may_start=False)
        command = ["sh", "-c", 'echo "$DIBS_JOB_ID" >> runs']
        try:
            for name in (f"{client}-{nth}" for nth in count()):
                body = {"command": command, "cwd": str(lab.work), "name": name}
                acknowledged[name] = connection.call("POST", "/api/v1/jobs", body)["job_id"]
                if done.is_set():
                    return
        except Exception as error:
            failures.append(error)

    clients = [threading.Thread(target=submit, args=(client,)) for client in "abc"]
    for client in clients:
        client.start()
    try:
        yield acknowledged
    finally:
        done.set()
        for client in clients:
            client.join()
    assert failures == []


def more_of(acknowledged):
    enough = len(acknowledged) + 20
    eventually(lambda: len(acknowledged) >= enough, "more submissions")


def assert_each_ran_once(lab, acknowledged, others=()):
    unfinished = "SELECT id FROM jobs WHERE status IN ('pending', 'running')"
    eventually(lambda: not lab.sql(unfinished), "all jobs to end")
    stored = lab.sql("SELECT name, id, status FROM jobs WHERE name IS NOT NULL")
    assert sorted(stored) == sorted((*job, "completed") for job in acknowledged.items())
    assert runs(lab) == Counter([*acknowledged.values(), *others])


def test_a_second_server_is_a_standby_and_says_so_and_nothing_shows_the_password(lab):
    second = lab.beside()
    started = second.dibs("server", "start", "--db", lab.db, env={"DIBS_DB": None})
    assert "started as a standby" in started.stdout
    status = second.json("server", "status")
    assert (status["running"], status["standby"]) == (True, True)
    assert second.json("server", "start", "--db", lab.db) == status
    assert "is a standby" in second.dibs("list", code=1).stderr
    second.attach(status["url"])
    assert second.post("/api/v1/jobs", {"command": ["true"]}, expect=503)["code"] == "standby"
    both = {"DIBS_URL": f"{second.url}, {lab.url}"}
    assert second.dibs("run", "--", "echo", "hi", env=both).stdout == "hi\n"

    shown = [lab.dibs("server", word).stdout for word in ("status", "unit")]
    assert all(lab.db.replace(f":{PASSWORD}", "") in text for text in shown)
    refusal = lab.dibs("server", "backup", "copy", code=1).stderr
    assert "pg_dump" in refusal
    lab.stop()
    becomes(second, "active")
    log = (second.home / "server.log").read_text()
    assert ("is a standby" in log, "takes over" in log, "Traceback" in log) == (True, True, False)
    shown += [refusal, log, lab.server_output, *psutil.Process(status["pid"]).cmdline()]
    assert PASSWORD not in "".join(shown)

    lab.start()
    assert role(lab) == "standby"
    lab.stop()


def test_kill_9_of_the_active_server_under_load_loses_and_repeats_nothing(roomy):
    second = roomy.beside().start()
    with load(roomy, second) as acknowledged:
        more_of(acknowledged)
        roomy.kill()
        more_of(acknowledged)
        assert (role(second), role(roomy.start())) == ("active", "standby")
    # The results of the jobs that were running at the kill are in the first one's home.
    eventually(lambda: not roomy.sql("SELECT 1 FROM jobs WHERE status = 'pending'"))
    eventually(lambda: not list(second.home.glob("run/*/*")))
    second.stop()
    assert_each_ran_once(roomy, acknowledged)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_of_postgresql_under_load_loses_nothing_and_runs_nothing_twice(
    roomy, postgres, mode
):
    ends_meanwhile = counted(roomy, code=7, gpus=1)
    pid = main_pid(roomy, ends_meanwhile)
    follower = roomy.popen("logs", "-f", ends_meanwhile)
    with load(roomy) as acknowledged:
        more_of(acknowledged)
        postgres.stop(mode)
        roomy.open_gate()
        eventually(lambda: not is_alive(pid))
        submit = ("/api/v1/jobs", {"command": ["true"]})
        eventually(lambda: "refused" in roomy.post(*submit, expect=503)["detail"])
        postgres.start()
        more_of(acknowledged)
    assert_each_ran_once(roomy, acknowledged, [ends_meanwhile])
    assert [attempt["exit_code"] for attempt in roomy.job(ends_meanwhile)["attempts"]] == [7]
    assert follower.wait(60) is not None
    assert "Traceback" not in follower.stderr.read()


def test_a_server_whose_lock_was_taken_writes_nothing_and_becomes_a_standby(lab):
    second, waiting = lab.beside().start(), lab.submit("true", target="worker")
    # Stopped, it cannot take the lock back, and the request is there when it wakes.
    os.kill(lab.server.pid, signal.SIGSTOP)
    late = lab.popen("cancel", waiting)
    end_lock_session(lab.db)
    becomes(second, "active")
    os.kill(lab.server.pid, signal.SIGCONT)
    assert late.wait(60) == 1
    eventually(lambda: "is a standby, and takes over" in lab.server_output)
    assert role(lab) == "standby"
    assert lab.sql("SELECT kind FROM events") == [("submitted",)]

    second.kill()
    becomes(lab, "active")
    assert lab.dibs("run", "--", "echo", "again").stdout == "again\n"


def test_a_frozen_server_in_the_background_loses_its_lock_by_itself(idle):
    first = idle.json("server", "start")
    second = idle.beside().start()
    os.kill(first["pid"], signal.SIGSTOP)
    becomes(second, "active")
    os.kill(first["pid"], signal.SIGCONT)
    eventually(lambda: "is a standby, and" in (idle.home / "server.log").read_text())
    status = idle.json("server", "status")
    assert (status["standby"], status["url"]) == (True, first["url"])
    assert idle.json("server", "stop")["stopped"]


def test_a_submission_whose_commit_was_in_doubt_is_one_job_and_runs(idle, relay):
    lab = idle.start("--db", relay.url_for(idle.db))
    relay.cut_next_commit(made=True)
    assert lab.dibs("run", "--", "echo", "once").stdout == "once\n"
    assert "may or may not have been made" in lab.server_output
    assert lab.sql("SELECT count(*) FROM jobs, attempts") == [(1,)]


def test_jobs_of_another_home_are_never_started_again_and_are_settled_when_it_returns(idle):
    logs = ("--log-dir", idle.folder / "logs")
    lab, second = idle.start(*logs), idle.beside().start(*logs, gpus="v100:4")
    lab.limits(cancel_settle_seconds=0, preemption=True)
    earlier = lab.wait(lab.submit("echo", "shared"))["job_id"]
    kept, cancelled = counted(lab, code=7, gpus=1), counted(lab, "never", gpus=1)
    kept_pid, cancelled_pid = main_pid(lab, kept), main_pid(lab, cancelled)
    lab.kill()
    becomes(second, "active")
    assert second.log(earlier) == b"shared\n"
    assert second.wait(second.submit("true", gpus=2))["status"] == "completed"
    assert f"under DIBS_HOME={lab.home}" in second.job(kept)["events"][-1]["cause"]
    assert kept in second.dibs("list").stdout
    assert "2 running" in second.dibs("status").stdout

    second.limits(local_job_max_concurrent=2)
    urgent = second.submit("true", gpus=1, priority=50)
    assert [event["kind"] for event in second.job(kept)["events"]][-1] == "unwatched"
    assert "only the server on" in second.get(f"/api/v1/jobs/{kept}/why")["message"]
    assert second.status(urgent) == "pending"
    assert second.cancel(cancelled)["status"] == "running"
    second.dibs("requeue", cancelled, "--force")
    assert (second.status(cancelled), is_alive(cancelled_pid)) == ("cancelled", True)
    second.wait(urgent)
    lab.open_gate()
    eventually(lambda: not is_alive(kept_pid))
    assert second.status(kept) == "running"

    second.stop()
    lab.start(*logs)
    assert [attempt["exit_code"] for attempt in lab.wait(kept)["attempts"]] == [7]
    eventually(lambda: not is_alive(cancelled_pid), "the cancelled job to be stopped")
    assert runs(lab) == {kept: 1, cancelled: 1}
    assert sql(lab.db, "SELECT value FROM meta WHERE key = 'elsewhere'") == [("{}",)]


def test_a_worker_passes_over_a_standby_and_its_job_outlasts_a_failover(idle_team):
    flags = ("--no-local-jobs", "--log-dir", idle_team.folder / "logs")
    lab = idle_team.start(*flags, gpus=None)
    second = lab.beside().start(*flags, gpus=None, env={"DIBS_DEFAULT_UNIX_USER": "nobody"})
    join(lab, "box", "--shared-fs", url=f"{second.url},{lab.url}")
    job_id = counted(lab, code=7, gpus=1)
    main_pid(lab, job_id)
    lab.kill()
    lab.open_gate()
    eventually(lambda: lab.sql("SELECT exit_code FROM attempts") == [(7,)])
    assert runs(lab) == {job_id: 1}
    assert "ERROR" not in second.server_output


def test_a_login_to_several_servers_outlasts_a_failover(lab):
    token = lab.json("user", "add", "ada", "--role", "admin")["token"]
    second, laptop = lab.beside().start(), {"DIBS_HOME": lab.folder / "laptop"}
    lab.dibs("login", f"{lab.url},{second.url}", "--token", token, env=laptop)
    stranger = {"DIBS_HOME": lab.folder / "other", "DIBS_URL": f"{lab.url},{second.url}"}
    report = lab.dibs("doctor", env=stranger, code=1).stdout
    assert ("dibs login" in report, "standby" in report) == (True, False)
    lab.kill()
    assert second.url in lab.dibs("whoami", env=laptop).stdout
    assert lab.json("whoami", env=laptop | {"DIBS_URL": second.url})["name"] == "ada"
    second.kill()
    refusal = lab.dibs("server", "status", env=laptop, code=1).stderr
    assert all(part in refusal for part in ("no server is active", lab.url, second.url))
