"""A private real Slurm, with accounting. It needs root, and a network of its own."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.support.lab import eventually

NODES = ("node1", "node2")
FIRST_JOB = 71001
# Slurm takes no partition named `default`. This name is as long, so columns line up alike.
DEFAULT_PARTITION = "defaulx"

_PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "ip")
_PACKAGES = "slurmctld slurmd slurmdbd slurm-client munge mariadb-server iproute2"
_ISOLATED = "DIBS_CHECK_ISOLATED"


def isolate():
    """Starts this program again where its daemons' ports reach nobody, as the host `node1`."""
    if _ISOLATED in os.environ:
        return
    if os.geteuid() != 0 or not all(map(shutil.which, _PROGRAMS)):
        sys.exit(
            "run this as root, on a machine whose policy-rc.d keeps services from starting, after: "
            f"apt-get install --no-install-recommends {_PACKAGES}"
        )
    # Slurm's name lookups fail where the only address is 127.0.0.1.
    script = f"""set -e
    ip link set lo up; ip address add 192.0.2.1/32 dev lo; hostname {NODES[0]}
    hosts=$(mktemp); chmod 644 $hosts; echo 127.0.0.1 localhost {" ".join(NODES)} >$hosts
    mount --bind $hosts /etc/hosts; rm $hosts
    exec "$@" """
    again = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh", *sys.orig_argv]
    os.execvpe("unshare", again, os.environ | {_ISOLATED: "1"})


@contextmanager
def private_slurm(folder, cpus, memory_mib):
    """Yields the variables with which its commands reach it. Each node has two A100s."""
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    _configure(folder, cpus, memory_mib)
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "daemons.log", "ab"))
        options = {"env": os.environ | env, "stdin": subprocess.DEVNULL, "stderr": log}

        def daemon(*command):
            process = subprocess.Popen(command, stdout=log, **options)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        def answer(*command):
            done = subprocess.run(command, stdout=subprocess.PIPE, **options)
            return done.returncode == 0 and (done.stdout.decode() or "\n")

        def await_answer(*command):
            eventually(lambda: answer(*command), f"{command[0]}; see {log.name}", 120)

        database = ("--no-defaults", f"--datadir={folder}/db", "--user=root")
        await_answer("mungekey", "-c", "-k", folder / "m.key")
        files = [f"--{kind}-file={folder}/m.{kind}" for kind in ("key", "pid", "seed")]
        daemon("munged", "-F", "-f", "-S", folder / "m.sock", *files)
        await_answer("mariadb-install-db", *database, "--auth-root-authentication-method=normal")
        daemon("mariadbd", *database, f"--socket={folder}/db.sock", f"--pid-file={folder}/db.pid")
        await_answer("mariadb-admin", "--no-defaults", f"--socket={folder}/db.sock", "status")
        daemon("slurmdbd", "-D")
        await_answer("sacctmgr", "-n", "list", "cluster")
        daemon("slurmctld", "-D")
        for node in NODES:
            daemon("slurmd", "-D", "-N", node)
        idle = ("sinfo", "-hN", "-p", DEFAULT_PARTITION, "-o", "%t")
        eventually(lambda: answer(*idle) == "idle\n" * len(NODES), f"Slurm; see {log.name}", 120)
        try:
            yield env
        finally:
            answer("scancel", "--me")
            eventually(lambda: answer("squeue", "-h") == "\n", "Slurm's jobs to end", 120)


def _configure(folder, cpus, memory_mib):
    for name in ("state", *NODES):
        (folder / name).mkdir(parents=True)
    nodes = "\n".join(
        f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs={cpus} RealMemory={memory_mib} "
        "Gres=gpu:a100:2 Features=a100"
        for port, node in enumerate(NODES, 7001)
    )
    (folder / "slurm.conf").write_text(f"""
ClusterName=dibs
SlurmctldHost={NODES[0]}(127.0.0.1)
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/m.sock,cred_expire=15
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/c.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
DependencyParameters=kill_invalid_depend
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/m.sock
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
GresTypes=gpu
FirstJobId={FIRST_JOB}
{nodes}
PartitionName={DEFAULT_PARTITION} Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=60
""")
    (folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/full,/dev/zero\n")
    (folder / "slurmdbd.conf").touch(0o600)
    (folder / "slurmdbd.conf").write_text(f"""
AuthInfo=socket={folder}/m.sock
DbdHost=localhost
PidFile={folder}/dbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
""")
