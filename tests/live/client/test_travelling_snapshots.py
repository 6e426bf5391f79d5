"""A laptop that shares no disk runs its tree on a root worker, and fetches what the job wrote."""

import os
import random
import shutil
import subprocess

import httpx
import pytest

import dibs
from dibs.home import shared_snapshots_of
from tests.support.lab import AS_DAEMON, DIBS, eventually
from tests.support.relay import Relay
from tests.support.team import team_lab
from tests.support.workers import Worker

MIB = 2**20
ODD_NAME = b"odd \n\xff name"


@pytest.fixture(scope="module")
def site(needs, new_shared_database):
    """A server that runs nothing itself. Its worker and its user each reach it through a relay."""
    needs(os.geteuid() == 0, "root")
    with team_lab(new_shared_database()) as lab:
        lab.start("--no-local-jobs")
        lab.ada, lab.bob = lab.add_user("ada"), lab.add_user("bob", unix_user="daemon")
        lab.near, lab.far = (Relay(httpx.URL(lab.url).port) for _ in range(2))
        lab.instances = []
        lab.worker = add_worker(lab, "w", "--persistent", url=f"http://127.0.0.1:{lab.far.port}")
        yield lab
        for instance in lab.instances:
            shutil.rmtree(shared_snapshots_of(instance), ignore_errors=True)
        for relay in (lab.near, lab.far):
            relay.close()


def add_worker(site, name, *flags, **options):
    """Starts a worker, and notes the name of its folder for other accounts' trees."""
    worker = Worker(site, name, *flags, **options).start()
    site.instances += [path.name for path in worker.home.glob("workers/*/run/*") if path.is_dir()]
    return worker


class Laptop:
    """A git tree that only its own commands can see, since they run in a mount namespace."""

    def __init__(self, site, folder):
        self.person, self.disk, self.mount = site.ada, folder / "disk", folder / "mnt"
        self.tree, self.url = self.disk / "my project", f"http://127.0.0.1:{site.near.port}"
        self.mount.mkdir(parents=True)
        self.write({".gitignore": "data/\nout/\n", "data/set": "big", "out/old": "", "a.txt": "a"})
        for words in (["init", "-q"], ["add", "."]):
            subprocess.run(["git", "-C", self.tree, *words], check=True)

    def write(self, files):
        for name, content in files.items():
            (path := self.tree / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def dibs(self, *args, **options):
        enter = 'mount --bind "$0" "$1" && cd "$1/my project" && shift && exec "$@"'
        program = ["unshare", "--mount", "sh", "-c", enter, self.disk, self.mount, *DIBS]
        env = {"DIBS_URL": self.url, "DIBS_HOME": self.mount / "home", "OF_THE_LAPTOP": "1"}
        return self.person.dibs(*args, program=program, env=env, **options)

    def submit(self, line, *flags):
        self.said = self.dibs("submit", "--snapshot", *flags, "--shell", line)
        return self.person.get("/api/v1/jobs", mine=True, limit=1)["jobs"][0]["job_id"]

    def trees(self, job):
        return self.person.job(job)["trees"]

    def settled(self, job):
        """Waits until the job has ended and its tree has been looked at, and returns the tree."""
        self.person.wait(job)
        return eventually(lambda: next((t for t in self.trees(job) if t["bytes"]), None))


@pytest.fixture
def laptop(site, tmp_path):
    return Laptop(site, tmp_path)


def test_a_tree_runs_on_a_worker_that_never_saw_it_and_its_results_come_back(site, laptop):
    weights = random.Random(1).randbytes(6 * MIB)
    laptop.write({"weights": weights, "bin/go": "#!/bin/sh\necho go", os.fsdecode(ODD_NAME): "odd"})
    (laptop.tree / "bin/go").chmod(0o755)
    (laptop.tree / "empty").mkdir()
    (laptop.tree / "link").symlink_to("bin/go")
    (laptop.tree / "secret").symlink_to("/etc/shadow")
    top = f"'{laptop.mount}/my project'"
    line = f"""
        ./link; cat odd* {top}/a.txt; ls -d empty; ls data; test -L secret || echo no link
        echo "$(id -un)$OF_THE_LAPTOP"; cat weights weights > {top}/out/ckpt; ln -s ckpt out/last
        echo changed > a.txt; cp odd* empty; cp bin/go out; ln -s /etc/shadow out/planted
    """
    for relay in (site.near, site.far):
        relay.cut_after(4 * MIB)
    before = site.near.carried, site.far.carried
    job = laptop.submit(line)
    assert "not sent" in laptop.said.stderr
    assert "data/, out/, secret" in laptop.said.stderr
    assert "the transfer goes on" in laptop.said.stderr
    assert site.ada.output(job) == "go\noddaempty\nno link\nnobody\n"
    assert "never began" in str(site.ada.job(job)["events"])
    # Each cut came after 4 of the 6 MiB, so starting afresh would have taken 10.
    assert site.near.carried - before[0] < 9 * MIB > site.far.carried - before[1]

    tree = laptop.settled(job)
    assert (tree["state"], tree["node"], tree["written_files"]) == ("unfetched", "w", 6)
    assert site.ada.job(job)["commands"] == {"fetch": f"dibs fetch {job}"}
    assert "has not been fetched" in laptop.dibs("delete", job, code=1).stderr
    assert site.ada.post("/api/v1/purge", {})["deleted"] == 0
    assert job in site.call("DELETE", f"/api/v1/workers/{site.worker.id}", expect=400)["detail"]
    refused = site.bob.dibs("fetch", job, code=1)
    assert (refused.stdout, "only its owner or an admin" in refused.stderr) == ("", True)

    before = site.near.carried
    site.near.cut_after(5 * MIB)
    site.far.cut_after(10 * MIB)
    fetched = laptop.dibs("fetch", job)
    assert site.near.carried - before < 15 * MIB
    assert (laptop.tree / "out/ckpt").read_bytes() == weights * 2
    assert (laptop.tree / "a.txt").read_text() == "changed\n"
    assert os.listdir(os.fsencode(laptop.tree / "empty")) == [ODD_NAME]
    assert sorted(os.listdir(laptop.tree / "out")) == ["ckpt", "go", "last", "old"]
    assert os.readlink(laptop.tree / "out/last") == "ckpt"
    assert [os.access(laptop.tree / "out" / name, os.X_OK) for name in ("go", "ckpt")] == [1, 0]
    assert "'out/planted' leaves the snapshot" in fetched.stderr
    assert laptop.trees(job)[0]["state"] == "fetched"
    assert "job.fetch" in str(site.get("/api/v1/audit"))

    laptop.write({"out/go": "mine"})
    refused = laptop.dibs("fetch", job, code=1)
    assert ("'out/go' is here already" in refused.stderr, refused.stdout) == (True, "")
    assert (laptop.tree / "out/go").read_text() == "mine"
    assert laptop.dibs("fetch", job, "out/g*", "--overwrite").stdout == "out/go\n"
    site.ada.call("DELETE", f"/api/v1/jobs/{job}")
    eventually(lambda: not os.path.exists(os.path.dirname(tree["path"])), "the tree to go")


def test_run_tells_of_results_only_if_there_are_any_and_of_those_that_no_fetch_brings(site, laptop):
    missing = laptop.dibs("run", "--snapshot", "--", "nonesuch", code=127).stderr
    assert ("venv stayed behind" in missing, "dibs fetch" in missing) == (True, False)
    ran = laptop.dibs("run", "--snapshot", "-n", "repo", "--", "mkdir", "-p", "dep/.git")
    assert "dibs fetch" in ran.stderr
    job = site.ada.job("repo")
    laptop.settled(job["job_id"])
    assert job["directory"] == f"{laptop.mount}/my project"
    for command in ("fetch", "delete"):
        assert "only `dibs discard" in laptop.dibs(command, "repo", code=1).stderr
    site.ada.post("/api/v1/files/release", {"discard": job["job_id"]})


def test_only_what_changed_is_sent_and_a_sweeps_jobs_keep_apart(site, laptop, tmp_path):
    laptop.write({"weights": random.Random(2).randbytes(2 * MIB)})
    before = site.near.carried, site.far.carried
    first = laptop.submit("echo {index} >> a.txt; echo spoilt > weights", "--array", "0-2")
    group = site.ada.job(first)["group_id"]
    jobs = dibs.Client(site.url, token=site.ada.token).group(group).wait()
    laptop.write({"new.txt": "new"})
    second = laptop.submit("cat a.txt new.txt; wc -c < weights")
    assert site.ada.output(second) == f"anew{2 * MIB}\n"
    assert site.near.carried - before[0] < 3 * MIB > site.far.carried - before[1]
    eventually(lambda: not laptop.trees(second), "the tree in which nothing was written to go")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIBS_SNAPSHOT_ROOT", str(tmp_path / "notes"))
        got = jobs.fetch("a.txt", to=tmp_path / "got")
        with pytest.raises(dibs.Invalid, match="leaves the snapshot"):
            jobs.fetch("../../manifest", to=tmp_path / "got")
    wanted = {job.id: f"a{job.values['index']}\n" for job in jobs.jobs()}
    assert {path.parent.name: path.read_text() for path in got} == wanted
    eventually(lambda: laptop.dibs("files").stdout.count("not fetched") == 3)
    laptop.dibs("discard", group, "--force")
    eventually(lambda: not site.ada.get("/api/v1/files")["trees"], "the trees to go")

    before = site.near.carried
    laptop.person = site.bob
    site.bob.wait(laptop.submit("true"))
    assert site.near.carried - before > 2 * MIB, "bob was spared what another user had sent"


def test_later_attempts_and_steps_find_the_files_or_wait_for_their_worker(site, laptop):
    other = add_worker(site, "other", "--persistent")
    line = "echo x >> out/n; cat out/n; test $(wc -l < out/n) = 3"
    job = laptop.submit(line, "--retries", "1")
    node = laptop.settled(job)["node"]
    assert site.ada.log(job) == b"x\nx\n"
    holder = other if node == "other" else site.worker
    holder.kill()
    holder.until("offline")
    assert f"is on {node}, which is away" in laptop.dibs("fetch", job, code=None).stderr
    again = site.ada.post(f"/api/v1/jobs/{job}/retry", {})["job_id"]
    step = laptop.submit("wc -l < out/n", "--after", again)
    why = site.ada.job(again)["waiting"]
    assert (why["code"], node in why["message"]) == ("files_elsewhere", True)
    site.restart("--no-local-jobs")
    holder.start()
    assert (site.ada.output(again), site.ada.output(step)) == ("x\nx\nx\n", "3\n")

    failed = laptop.submit("test -e out/n || { touch out/n; exit 1; }")
    holder = other if laptop.settled(failed)["node"] == "other" else site.worker
    site.post("/api/v1/nodes/drain", {"node": holder.name})
    again = site.ada.post(f"/api/v1/jobs/{failed}/retry", {})["job_id"]
    assert site.ada.job(again)["waiting"]["remedy"].startswith(f"`dibs discard {failed}`")
    site.ada.post("/api/v1/files/release", {"discard": failed})
    afresh = site.ada.wait(again)
    assert (afresh["exit_code"], holder.name in afresh["nodes"]) == (1, False)
    site.post("/api/v1/nodes/resume", {"node": holder.name})

    kept = [t["path"] for t in site.ada.get("/api/v1/files")["trees"] if t["node"] == "other"]
    site.dibs("node", "remove", "other", "--force")
    assert other.agent.wait() == 0
    eventually(lambda: "other" not in str(site.ada.get("/api/v1/files")["trees"]))
    assert all(os.path.exists(f"{path}/out/n") for path in kept if path)


def test_links_lead_neither_a_fetch_nor_a_resumed_attempt_out_of_their_tree(site, laptop, tmp_path):
    (private := tmp_path / "private").mkdir(0o700)
    (private / "key").write_text("root's")
    job = laptop.submit(f"rmdir data; ln -s {private} data; echo made > out/made; exit 1")
    tree = laptop.settled(job)["path"]
    assert "written nothing at" in laptop.dibs("fetch", job, "data/key", code=1).stderr
    shutil.rmtree(laptop.tree / "out")
    (laptop.tree / "out").symlink_to(private)
    assert "a link or a file here" in laptop.dibs("fetch", job, "--overwrite", code=1).stderr
    assert os.listdir(private) == ["key"]

    os.rename(tree, f"{tree}.old")
    os.symlink(private, tree)
    laptop.dibs("fetch", job, "--to", "got", code=1)
    again = site.ada.wait(site.ada.post(f"/api/v1/jobs/{job}/retry", {})["job_id"])
    assert "replaced by a link" in again["error_message"]
    assert (os.listdir(private), (laptop.tree / "got").exists()) == (["key"], False)


def test_an_ephemeral_worker_stays_until_its_jobs_results_are_fetched(site, laptop):
    once = add_worker(site, "once", "--label", "kind=once")
    line = "echo x >> out/n; test $(wc -l < out/n) = 2"
    job = laptop.submit(line, "--retries", "1", "--target", "worker", "--label", "kind=once")
    assert laptop.settled(job)["state"] == "unfetched"
    assert (site.ada.status(job), once.agent.poll()) == ("completed", None)
    laptop.dibs("fetch", job)
    assert (once.agent.wait(), (laptop.tree / "out/n").read_text()) == (0, "x\nx\n")


def test_a_gangs_ranks_keep_their_folders_when_one_of_its_trees_has_gone(site, laptop):
    pair = [add_worker(site, name, "--label", "kind=pair", gpus="a100:1") for name in ("p", "q")]
    job = laptop.submit("echo $NODE_RANK > r", "--nodes", "2", "-g", "1", "--label", "kind=pair")
    site.ada.wait(job)
    laptop.write({"rank-1/r": "mine"})
    laptop.dibs("fetch", job, code=1)
    eventually(lambda: len(laptop.trees(job)) == 1, "the tree that was fetched to go")
    assert laptop.dibs("fetch", job, "--overwrite").stdout == "rank-1/r\n"
    assert [(laptop.tree / name).read_text() for name in ("r", "rank-1/r")] == ["0\n", "1\n"]
    assert [worker.agent.wait() for worker in pair] == [0, 0]


def test_anothers_job_chooses_neither_where_an_admins_fetch_writes_nor_what_it_replaces(
    site, laptop
):
    site.ada.wait(job := laptop.submit("echo hers > a.txt"))
    laptop.person = site.add_user("cy", "admin")
    assert laptop.dibs("fetch", job).stdout == f"{job}/a.txt\n"
    laptop.dibs("fetch", job, "--to", ".", code=1)
    assert (laptop.tree / "a.txt").read_text() == "a"


def test_a_root_worker_fills_a_shared_copy_with_the_submitters_rights(site):
    (tree := site.work / "bobs").mkdir()
    for name, text in {".gitignore": "data", "data": "ignored"}.items():
        (tree / name).write_text(text)
    subprocess.run(["git", "init", "-q", tree], check=True)
    subprocess.run(["chown", "-R", "daemon", tree], check=True)
    env = {"DIBS_SNAPSHOT_ROOT": site.work / "copies", "HOME": site.work}
    line = "cat data; stat -c ' %U' . .git .gitignore | uniq"
    words = ("run", "--snapshot", "--target", "worker", "--shell", line)
    ran = site.bob.dibs(*words, cwd=tree, env=env, program=AS_DAEMON)
    assert ran.stdout == "ignored daemon\n"
    # The submitter names that copy, so whoever has lost the account must not get its files.
    job = site.bob.get("/api/v1/jobs", mine=True, limit=1)["jobs"][0]["job_id"]
    site.call("PATCH", "/api/v1/users/bob", {"unix_user": None})
    try:
        assert "no longer your Unix account" in site.bob.dibs("fetch", job, code=1).stderr
    finally:
        site.call("PATCH", "/api/v1/users/bob", {"unix_user": "daemon"})


def test_input_awaits_the_tree_and_a_running_gangs_files_are_fetched_as_they_grow(site, laptop):
    piped = laptop.dibs("run", "-i", "--snapshot", "--", "cat", "a.txt", "-", input=" and more")
    assert piped.stdout == "a and more"
    job = laptop.submit("while :; do echo line >> log$NODE_RANK; sleep 0.05; done", "--nodes", "2")
    sizes = []

    def has_grown():
        laptop.dibs("fetch", job, code=None)
        sizes.extend(path.stat().st_size for path in laptop.tree.glob("log1"))
        return len(set(sizes)) > 1

    eventually(has_grown)
    site.ada.cancel(job)
    assert laptop.settled(job)["state"] == "unfetched"
