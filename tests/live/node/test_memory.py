"""Memory and CPU time are measured, and a job's memory harms no other job."""

import os
import signal
import sys

import pytest

from dibs import Client
from tests.support.lab import Lab, eventually, is_alive, read_pid
from tests.support.memory_cap import WITHOUT_CGROUPS, can_cap, inside, memory_cap
from tests.support.workers import join

MIB = 2**20
CAP = 500 * MIB  # of which dibs takes a tenth as its reserve

PRELUDE = """
import mmap, os, signal, sys, time
def take(mib): return b"x" * (mib << 20)
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)
def tell(name): open(name, "w").write(str(os.getpid()))
def burn(seconds):
    while time.process_time() < seconds: pass
def leak_until_short(cap):
    '''Stops short of the cap, so that a keeper on a busy core still comes before the kernel.'''
    kept = []
    while True:
        stat = dict(line.split() for line in open(cap + "/memory.stat"))
        if int(stat["hierarchical_memory_limit"]) - int(stat["total_rss"]) > 20 << 20:
            kept.append(take(2))
        time.sleep(0.005)
"""
LEAK = "kept = [take(4) for _ in range(200)]"


def python(script):
    return sys.executable, "-S", "-c", PRELUDE + script


def holder(lab, name, mib, code=0, **options):
    """Starts a job that holds that much until the file `name` exists, and waits until it does."""
    script = f"kept = take({mib}); tell('{name}.pid'); wait_for('{name}'); sys.exit({code})"
    job_id = lab.submit(*python(script), **options)
    eventually(lambda: (lab.job(job_id)["peak_memory"] or 0) >= mib * MIB, f"{name} to be seen")
    return job_id


def start_capped(lab):
    return lab.start("--resources", "cpu=8", program=inside(lab.cap))


@pytest.fixture(scope="module")
def capped_server(tmp_path_factory, new_shared_database, needs):
    needs(can_cap(), "root, and the memory controller of cgroup v1")
    lab = Lab(tmp_path_factory.mktemp("capped"), db=new_shared_database())
    with memory_cap(CAP) as lab.cap:
        try:
            start_capped(lab).limits(cpu_job_max_concurrent=None)
            yield lab
        finally:
            lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


@pytest.fixture
def capped(capped_server):
    """A server in a cgroup with little memory."""
    capped_server.limits(enforce_memory=False)
    return capped_server


def test_children_add_up_and_shared_pages_count_once(capped):
    script = """
shared = take(60)
for _ in range(3):
    if not os.fork():
        own = take(20); wait_for("summed"); os._exit(0)
for _ in range(3): os.wait()
"""
    job_id = capped.submit(*python(script))
    eventually(lambda: (capped.job(job_id)["peak_memory"] or 0) >= 120 * MIB, "the sum")
    capped.open_gate("summed")
    job = capped.wait(job_id)
    assert 120 * MIB <= job["peak_memory"] < 145 * MIB
    assert job["attempts"][0]["peak_memory"] == job["peak_memory"]


def test_pages_that_a_fork_copies_count_again(capped):
    script = """
data = bytearray(take(50))
if not os.fork():
    time.sleep(0.1); data[::4096] = bytes(len(data) // 4096); wait_for("copied"); os._exit(0)
os.wait()
"""
    job_id = capped.submit(*python(script))
    eventually(lambda: (capped.job(job_id)["peak_memory"] or 0) >= 100 * MIB, "the copy")
    capped.open_gate("copied")
    assert capped.wait(job_id)["peak_memory"] < 125 * MIB


def test_a_brief_spike_counts_and_is_not_carried_over_to_the_next_job(capped):
    spike = capped.wait(capped.submit(*python("take(80); burn(0.2)")))
    assert 70 * MIB < spike["peak_memory"] < 100 * MIB
    assert spike["cpu_seconds"] >= 0.2
    after = capped.wait(capped.submit("true"))
    assert 0 < after["peak_memory"] < 15 * MIB
    assert after["cpu_seconds"] < 0.1


def test_the_cache_of_a_mapped_file_does_not_count(capped):
    script = """
with open("data", "w+b") as file:
    for _ in range(100): file.write(take(1))
    mapped = mmap.mmap(file.fileno(), 0); mapped[::4096]
os.unlink("data"); time.sleep(1)
"""
    assert capped.wait(capped.submit(*python(script)))["peak_memory"] < 50 * MIB


def test_the_time_of_orphans_and_of_brief_children_counts_everywhere(capped):
    script = """
if not os.fork():
    if not os.fork(): burn(0.2); tell("orphan")
    os._exit(0)
for _ in range(10):
    if not os.fork(): burn(0.02); os._exit(0)
    os.wait()
wait_for("orphan"); sys.exit(os.environ["DIBS_ATTEMPT"] == "1" and (os.unlink("orphan") or 1))
"""
    job = capped.wait(job_id := capped.submit(*python(script), retries=1))
    seconds = [attempt["cpu_seconds"] for attempt in job["attempts"]]
    assert [0.4 <= each < 0.8 for each in seconds] == [True, True]
    assert job["cpu_seconds"] == pytest.approx(sum(seconds))
    shown = capped.dibs("show", job_id).stdout
    assert "Peak memory" in shown
    assert "CPU time" in shown
    handle = Client(capped.url, token=capped.new_token()).job(job_id)
    assert (handle.peak_memory, handle.cpu_seconds) == (job["peak_memory"], job["cpu_seconds"])


def test_a_node_offers_no_more_than_its_cgroup_allows(capped):
    refusal = capped.dibs("submit", "--memory", "501Mi", "--", "true", code=1).stderr
    assert "500Mi" in refusal


@pytest.mark.parametrize("asked", [None, "50Mi"])
def test_a_leaking_job_is_stopped_and_its_larger_neighbour_finishes(capped, asked):
    neighbour = holder(capped, f"beside-{asked}", 210)
    saves = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
    leak = python(f"{saves}leak_until_short({str(capped.cap)!r})")
    job = capped.wait(capped.submit(*leak, **({"memory": asked} if asked else {})))
    assert (job["status"], job["attempts"][0]["outcome"]) == ("failed", "stopped")
    for part in ("memory ran short", f"asked for {asked or 'none'}", "of the 500Mi"):
        assert part in job["error_message"]
    capped.open_gate(f"beside-{asked}")
    assert capped.wait(neighbour)["status"] == "completed"


def test_a_leak_that_ignores_its_stop_is_killed_early_with_no_server_there(capped):
    neighbour = holder(capped, "unwatched", 200, memory="250Mi")
    deaf = "signal.signal(signal.SIGTERM, signal.SIG_IGN); tell('deaf'); wait_for('go')\n"
    more = "\nkept = []\nwhile True: kept.append(take(2)); time.sleep(0.01)"
    leaker = capped.submit(*python(deaf + more), memory="20Mi", grace="10m")
    pid = read_pid(capped.work / "deaf")
    capped.kill()
    capped.open_gate("go")
    eventually(lambda: not is_alive(pid), "the leak to end")
    start_capped(capped)
    job = capped.wait(leaker)
    assert job["signal"] == signal.SIGKILL
    assert "memory" in job["error_message"]
    capped.open_gate("unwatched")
    assert capped.wait(neighbour)["status"] == "completed"


def test_no_job_is_blamed_for_what_an_outside_program_does(capped):
    jobs = [holder(capped, "calm", 40), holder(capped, "calm", 40, memory="60Mi")]
    failing = holder(capped, "calm", 30, code=137)
    outsider = capped.spawn(inside(capped.cap, python("kept = []\nwhile True: kept += [take(2)]")))
    assert outsider.wait() == -signal.SIGKILL
    capped.open_gate("calm")
    assert [capped.wait(job_id)["status"] for job_id in jobs] == ["completed"] * 2
    assert capped.wait(failing)["error_message"] == "exit code 137"


@pytest.mark.parametrize(
    ("shell", "said"),
    [
        ('exec "$@"', "the kernel killed it: signal 9 (SIGKILL)"),
        ('"$@"; exit $?', "the kernel killed it: exit code 137"),
        ('"$@"; exit 3', "the kernel killed one of its processes: exit code 3"),
    ],
)
def test_a_lone_job_may_fill_the_machine_and_a_kill_by_the_kernel_is_named(capped, shell, said):
    job = capped.wait(capped.submit("sh", "-c", shell, "sh", *python(LEAK)))
    assert job["error_message"].startswith(f"it ran out of memory, and {said}; it held ")
    assert job["peak_memory"] > CAP / 2


def test_a_job_that_someone_killed_does_not_claim_a_lack_of_memory(capped):
    job_id = holder(capped, "never", 40)
    os.kill(read_pid(capped.work / "never.pid"), signal.SIGKILL)
    assert capped.wait(job_id)["error_message"] == "killed by signal 9 (SIGKILL)"


def test_a_request_is_a_limit_only_with_enforce_memory_and_a_cgroup_holds_it(capped):
    over = python("print(open('/proc/self/cgroup').read()); kept = take(120); time.sleep(0.1)")
    assert capped.wait(capped.submit(*over, memory="60Mi"))["status"] == "completed"
    capped.limits(enforce_memory=True)
    assert f"{capped.cap.name}/dibs-keeper-" in capped.output(capped.submit(*over, memory="150Mi"))
    assert capped.wait(capped.submit(*over))["status"] == "completed"
    script = '"$@"; exec sleep 1000'  # the job goes, though only a child was killed
    job = capped.wait(capped.submit("sh", "-c", script, "sh", *python(LEAK), memory="60Mi"))
    assert job["attempts"][0]["outcome"] == "stopped"
    assert "its memory limit of 60Mi" in job["error_message"]
    assert not [path for path in capped.cap.iterdir() if path.is_dir()]


@pytest.fixture
def cap(needs):
    needs(can_cap(), "root, and the memory controller of cgroup v1")
    with memory_cap(CAP) as folder:
        yield folder


def test_a_worker_without_a_cgroup_measures_enforces_and_names_the_kernel(cap, team):
    team.limits(enforce_memory=True, worker_heartbeat_seconds=0.2)
    join(team, "w", program=inside(cap, WITHOUT_CGROUPS))
    within = holder(team, "within", 40, memory="60Mi", target="worker")
    over = python("kept = take(20 if os.environ['NODE_RANK'] == '0' else 80); time.sleep(1000)")
    job = team.wait(team.submit(*over, memory="60Mi", target="worker", nodes=2))
    assert job["error_message"].startswith("rank 1 on w: stopped as it held ")
    assert "over its memory limit of 60Mi" in job["error_message"]
    peaks = [replica["peak_memory"] for replica in job["attempts"][0]["replicas"]]
    assert peaks[0] < 60 * MIB < peaks[1] == job["peak_memory"]
    leak = python(f"time.sleep(0.1); {LEAK}")
    killed = team.wait(team.submit("sh", "-c", '"$@"; exit 3', "sh", *leak, target="worker"))
    assert "the kernel killed one of its processes: exit code 3" in killed["error_message"]
    assert killed["error_line"] == killed["error_message"]  # and not the shell's "Killed"
    team.open_gate("within")
    assert team.wait(within)["status"] == "completed"


def test_ranks_share_their_jobs_threads_and_a_scripts_own_number_wins(capped):
    show = "import os; print(os.getenv('OMP_NUM_THREADS'), os.getenv('MKL_NUM_THREADS'))"
    nested = f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {show!r}])"
    script = '"$0" -c "$1"; LOCAL_WORLD_SIZE=2 "$0" -c "$2"; OMP_NUM_THREADS=5 "$0" -c "$1"'
    job_id = capped.submit("sh", "-c", script, sys.executable, show, nested, cpus=8)
    assert capped.output(job_id).splitlines() == ["8 8", "4 4", "5 None"]
