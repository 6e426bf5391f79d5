"""Restarts of the server and of the API server.

These come last by name, since kube-scheduler takes a while to find its API server again.
"""

import pytest

from tests.cluster.conftest import outcomes
from tests.live.server.test_failover import role
from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import eventually
from tests.support.programs.control_plane import PODS
from tests.support.sql import end_lock_session

COUNTS = "n=0; until [ -e gate ]; do echo $((n += 1)); sleep 0.005; done; echo end $n"


def assert_counted_once_each(output):
    *numbers, last = output.splitlines()
    assert numbers == [str(n + 1) for n in range(int(last.removeprefix("end ")))]


def await_more_output(kube, job):
    before = len(kube.log(job))
    eventually(lambda: len(kube.log(job)) > before, "more output")


def test_a_restart_adopts_pods_and_removes_only_its_own_orphans(kube):
    kube.kubelets.add_node("a")
    kube.start()
    counter = kube.shell(COUNTS, image=IMAGE, gpus=1, env={"A": "b"})
    ends = kube.shell("until [ -e go ]; do sleep 0.1; done; echo late; exit 4", image=IMAGE)
    vanishes = kube.gated(image=IMAGE, gpus=1, env={"A": "b"})
    pod, _, doomed = (kube.running_pod(job)["metadata"] for job in (counter, ends, vanishes))
    await_more_output(kube, counter)
    kube.kill()
    kube.open_gate("go")
    kube.plane.call("DELETE", f"{PODS}/{doomed['name']}")
    kube.add_pod("orphan", "a", labels={"dibs/installation": pod["labels"]["dibs/installation"]})
    kube.add_pod("neighbour", "a", labels={"dibs/installation": "another"})
    eventually(lambda: kube.pods(ends)[0]["status"]["phase"] == "Failed")
    eventually(lambda: not kube.pods(vanishes))

    kube.start()
    assert (kube.wait(ends)["exit_code"], kube.log(ends)) == (4, b"late\n")
    assert kube.running_pod(counter)["metadata"]["uid"] == pod["uid"]
    await_more_output(kube, counter)
    kube.open_gate()
    assert_counted_once_each(kube.output(counter))
    assert outcomes(kube.job(counter)) == ["completed"]
    assert outcomes(kube.wait(vanishes)) == ["lost", "completed"]
    eventually(lambda: kube.leftovers() == ["neighbour"])


@pytest.mark.sqlite_only
def test_a_server_on_an_older_copy_leaves_the_pods_of_later_jobs_and_removes_its_own(kube):
    kube.kubelets.add_node("a")
    kube.start().dibs("server", "backup", backup := kube.folder / "backup.db")
    later = kube.gated(image=IMAGE, gpus=1)
    pod = kube.running_pod(later)["metadata"]
    kube.stop()
    own = kube.start("--db", backup).gated("own", image=IMAGE)
    labels = kube.running_pod(own)["metadata"]["labels"]
    kube.kill()
    kube.add_pod("given-up", "a", labels=labels | {"dibs/job": "given-up"})
    kube.start().open_gate("own")
    assert kube.wait(own)["status"] == "completed"
    eventually(lambda: not kube.pods("given-up"), "its own orphan to be removed")
    (still,) = kube.pods(later)
    assert (still["metadata"]["uid"], still["metadata"].get("deletionTimestamp")) == (
        pod["uid"],
        None,
    )


@pytest.mark.postgres_only
def test_a_standby_adopts_pods_and_goes_on_with_their_logs(kube):
    kube.kubelets.add_node("a")
    shared = ("--no-local-jobs", "--log-dir", kube.folder / "logs")
    kube.start(*shared)
    standby = kube.beside().start(*kube.cluster_flags, *shared)
    counter = kube.shell(COUNTS, image=IMAGE, gpus=1)
    await_more_output(kube, counter)
    kube.kill()
    eventually(lambda: role(standby) == "active")
    await_more_output(standby, counter)
    kube.open_gate()
    assert_counted_once_each(standby.output(counter))
    assert outcomes(standby.job(counter)) == ["completed"]


@pytest.mark.postgres_only
def test_a_server_cut_off_from_its_database_leaves_its_successors_pods_and_logs_alone(kube, relay):
    kube.kubelets.add_node("a")
    shared = ("--no-local-jobs", "--log-dir", kube.folder / "logs")
    kube.start(*shared, "--db", relay.url_for(kube.db), "--pod-timeout", "1s")
    standby = kube.beside().start(*kube.cluster_flags, *shared)
    counter = kube.shell(COUNTS, image=IMAGE, gpus=1)
    await_more_output(kube, counter)
    relay.close()
    end_lock_session(kube.db)
    eventually(lambda: (role(kube), role(standby)) == ("database_away", "active"))
    unknown_to_the_first = standby.submit("sleep", 3, image=IMAGE, gpus=1)
    assert outcomes(standby.wait(unknown_to_the_first)) == ["completed"]
    kube.open_gate()
    assert_counted_once_each(standby.output(counter))


def test_jobs_outlast_the_api_server_and_synced_queues_are_unknown_meanwhile(kube):
    kube.kubelets.add_node("a")
    kube.add_queue("vision", weight=2)
    kube.start("--sync-queues").limits(cancel_settle_seconds=0)
    counter = kube.shell(COUNTS, image=IMAGE, gpus=2, queue="vision")
    unwanted = kube.submit("sleep", 600, image=IMAGE, gpus=2)
    waits = kube.submit("true", image=IMAGE, gpus=2)
    kube.running_pod(unwanted)
    await_more_output(kube, counter)

    kube.plane.kill_api()
    eventually(lambda: kube.get("/api/v1/queues/vision")["state"] == "Unknown")
    assert "is Unknown" in kube.dry_run(queue="vision")["error"]
    assert "API cannot be reached" in kube.cancel(unwanted)["unwatched"]
    kube.kill()
    kube.start("--sync-queues")  # which takes no API server
    assert kube.get("/api/v1/queues/vision")["state"] == "Unknown"
    assert [kube.status(job) for job in (counter, unwanted, waits)] == ["running"] * 2 + ["pending"]

    kube.plane.start_api()
    assert kube.wait(unwanted)["status"] == "cancelled"
    # Kubernetes' own scheduler may back off for a minute before it finds its API again.
    assert outcomes(kube.wait(waits, timeout=100)) == ["completed"]
    assert kube.get("/api/v1/queues/vision")["state"] == "Open"
    await_more_output(kube, counter)

    kube.plane.kill_api()  # and once more, under a server that stays
    eventually(lambda: kube.get("/api/v1/queues/vision")["state"] == "Unknown")
    kube.open_gate()
    kube.plane.start_api()
    assert_counted_once_each(kube.output(counter))
    assert outcomes(kube.job(counter)) == ["completed"]
