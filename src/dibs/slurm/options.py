"""Every option of `sbatch`, `srun` and `salloc`, and what dibs does with it.

An option is honoured; or harmless, so that it is named and the job runs without it; or refused,
since the job would do something else without it.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Literal, NamedTuple

from dibs.slurm.console import ABOUT, VERSION_LINE
from dibs.slurm.parser import Flag, Given, flag

Treatment = Literal["honoured", "harmless", "refused"]


class SlurmOption(NamedTuple):
    flag: Flag
    commands: tuple[str, ...]
    treatment: Treatment
    why: str  # why it is harmless or refused, or what to use instead


_ALL, _BATCH, _RUN, _ALLOC = ("sbatch", "srun", "salloc"), ("sbatch",), ("srun",), ("salloc",)


def _rows(
    commands: tuple[str, ...],
    treatment: Treatment,
    why: str,
    spellings: str,
    in_release: bool = True,
) -> list[SlurmOption]:
    """Returns a row for each spelling between commas.

    Those of later releases and of plugins are not `in_release`, and must be written in full, so
    that an abbreviation which Slurm 22.05 accepts stays unique.
    """
    flags = [flag(each.strip())._replace(abbreviates=in_release) for each in spellings.split(",")]
    return [SlurmOption(each, commands, treatment, why) for each in flags]


_BY_QUEUES = "queues decide shares and limits"
_NO_BINDING = "dibs binds no process to cores or memory"
_NO_TOPOLOGY = "dibs does not place by sockets, cores or switches"
_NO_SUCH_PART = "dibs has nothing that it applies to"
_NO_CONTAINER = "the job would run outside the container; start that in the script"

# fmt: off
_TABLE = (
    *_rows(_ALL, "honoured", "", """
        -b --begin=, -D --chdir=, --comment=, --cpus-per-gpu=, -c --cpus-per-task=,
        -d --dependency=, -x --exclude=, --exclusive[=], -G --gpus=, --gpus-per-node=,
        --gpus-per-task=, --gres=, -h --help, -H --hold, -J --job-name=, --mem=, --mem-per-cpu=,
        --mem-per-gpu=, --mincpus=, -F --nodefile=, -w --nodelist=, -N --nodes=, -n --ntasks=,
        --ntasks-per-gpu --ntasks-per-tres=, --ntasks-per-node --tasks-per-node=, -O --overcommit,
        -p --partition=, -Q --quiet, --signal=, -t --time=, --usage, --use-min-nodes,
        -v --verbose, -V --version, -C --constraint=, -L --licenses=, --gpus-per-socket=,
        -m --distribution=, --gpu-bind="""),
    *_rows(_ALL, "honoured", "", "--tres-per-task=", in_release=False),
    *_rows(_BATCH + _RUN, "honoured", "", """
        -e --error=, --export=, -i --input=, --open-mode=, -o --output=, --propagate[=],
        --test-only"""),
    *_rows(_BATCH, "honoured", "", """
        -a --array=, --export-file=, --ignore-pbs, --no-requeue, --parsable, --requeue, -W --wait,
        --wrap=, --kill-on-invalid-dep="""),
    *_rows(_RUN, "honoured", "", """
        --exact, --jobid=, -K --kill-on-bad-exit[=], -l --label, --overlap, -E --preserve-env,
        --pty, -r --relative=, -u --unbuffered, -W --wait=, --whole, --mpi=,
        -X --disable-status, --quit-on-interrupt"""),
    *_rows(_RUN + _ALLOC, "honoured", "", "-I --immediate[=]"),
    *_rows(_ALLOC, "honoured", "", "--no-shell, --no-bell"),

    *_rows(_ALL, "harmless", _BY_QUEUES, "-A --account=, -q --qos=, --wckey="),
    *_rows(_ALL, "harmless", "`dibs notify` sends messages", "--mail-type=, --mail-user="),
    *_rows(_ALL, "harmless", "there is one cluster",
           "-M --clusters --cluster=, --cluster-constraint="),
    *_rows(_ALL, "harmless", "`dibs book` sets GPUs aside", "--reservation="),
    *_rows(_ALL, "harmless", "`dibs priority` changes the order", "--nice[=], --priority="),
    *_rows(_ALL, "harmless", "the job gets all of --time", "--time-min="),
    *_rows(_ALL, "harmless", "dibs does not count disk space", "--tmp="),
    *_rows(_ALL, "harmless", "the job may also start later than that allows", "--deadline="),
    *_rows(_ALL, "harmless", "a job that loses a node starts again", "-k --no-kill[=]"),
    *_rows(_ALL, "harmless", "the job gets what it asks for to itself", "-s --oversubscribe"),
    *_rows(_ALL, "harmless", _NO_BINDING, """
        --hint=, --mem-bind=, --gres-flags=, --ntasks-per-core=, --ntasks-per-socket=,
        --threads-per-core=, -S --core-spec=, --thread-spec="""),
    *_rows(_ALL, "harmless", _NO_TOPOLOGY, """
        --contiguous, --cores-per-socket=, -B --extra-node-info=, --sockets-per-node=,
        --spread-job, --switches=, --prefer=, --network="""),
    *_rows(_ALL, "harmless", "dibs leaves clocks and power as they are",
           "--cpu-freq=, --gpu-freq=, --power="),
    *_rows(_ALL, "harmless", _NO_SUCH_PART, """
        --acctg-freq=, --context=, --delay-boot=, --mcs-label=, --profile=, --reboot"""),
    *_rows(_ALL, "harmless", _NO_SUCH_PART, """
        --extra=, --oom-kill-step[=], --segment=, --stepmgr, --tres-bind=, --consolidate-segments,
        --spread-segments""", in_release=False),
    *_rows(_BATCH + _ALLOC, "harmless", "a job starts on all its nodes at once",
           "--wait-all-nodes="),
    *_rows(_BATCH + _ALLOC, "harmless", "`#!/bin/bash -l` reads your login files",
           "--get-user-env[=]"),
    *_rows(_BATCH, "harmless", "the script runs on the first node", "--batch="),
    *_rows(_RUN, "harmless", _NO_BINDING, "--accel-bind=, --cpu-bind --cpu_bind="),
    *_rows(_RUN, "harmless", _NO_SUCH_PART, """
        --bcast-exclude=, --compress[=], --msg-timeout=,
        --resv-ports[=], --send-libs[=], --slurmd-debug=, -T --threads=, --interactive"""),
    *_rows(_ALLOC, "harmless", _NO_SUCH_PART, "--bell, -K --kill-command[=]"),

    *_rows(_ALL, "refused", "dibs has no burst buffers; copy the files in the script",
           "--bb=, --bbf="),
    *_rows(_ALL, "refused", "a job runs as whoever submits it", "--uid=, --gid="),
    *_rows(_ALL, "refused", _NO_CONTAINER, "--container="),
    *_rows(_ALL, "refused", _NO_CONTAINER, """
        --container-id=, --container-image=, --container-mounts=, --container-name=,
        --container-workdir=, --container-env=, --container-mount-home, --no-container-mount-home,
        --container-remap-root, --container-writable, --image=, --module=, --volume=,
        --environment=, --uenv=""", in_release=False),
    *_rows(_RUN + _ALLOC, "refused", "dibs forwards no display; `dibs forward` reaches a port",
           "--x11[=]"),
    *_rows(_RUN, "refused", "dibs has no heterogeneous jobs", "--het-group --pack-group="),
    *_rows(_RUN, "refused", "run that in the task's own command",
           "--epilog=, --prolog=, --task-epilog=, --task-prolog=, --multi-prog"),
    *_rows(_RUN, "refused", "dibs copies no program to the nodes", "--bcast[=]"),
    *_rows(_RUN, "refused", "every task runs in a job", "-Z --no-allocate"),
)
# fmt: on

# The variables that stand for options of `sbatch` and `salloc`, after `SBATCH_` or `SALLOC_`.
# Most are the option's name in capitals.
_NAMED_ALIKE = """
    account acctg-freq batch clusters constraint container core-spec cpus-per-gpu delay-boot
    distribution error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-task gres gres-flags hint ignore-pbs immediate input job-name mem-bind mem-per-cpu
    mem-per-gpu network no-kill no-requeue open-mode output overcommit partition power profile qos
    requeue reservation signal spread-job thread-spec threads-per-core use-min-nodes wait
    wait-all-nodes wckey"""
_NAMED_OTHERWISE = {
    "ARRAY_INX": "array",
    "BURST_BUFFER": "bb",
    "MEM_PER_NODE": "mem",
    "REQ_SWITCH": "switches",
    "TIMELIMIT": "time",
}


@cache
def options_of(command: str) -> dict[str, SlurmOption]:
    """Returns the options of `sbatch`, `srun` or `salloc`, by their long names."""
    rows = sorted((row for row in _TABLE if command in row.commands), key=lambda row: row.flag.name)
    return {row.flag.name: row for row in rows}


def flags_of(command: str) -> list[Flag]:
    return [option.flag for option in options_of(command).values()]


def help_or_version(command: str, usage: str, stated: Collection[str]) -> str | None:
    """Returns what to print in place of running, if the stated options ask for that."""
    if "version" in stated:
        return VERSION_LINE
    return _help_of(command, usage) if "help" in stated or "usage" in stated else None


def _help_of(command: str, usage: str) -> str:
    """Returns the text of `--help`: the options, sorted by what dibs does with them."""
    from textwrap import fill

    titles = {"honoured": "Honoured", "harmless": "Accepted, with no effect", "refused": "Refused"}
    paragraphs = [f"Usage: {usage}", ABOUT]
    for treatment, title in titles.items():
        flags = [row.flag for row in options_of(command).values() if row.treatment == treatment]
        names = [f"-{f.short}/--{f.name}" if f.short else f"--{f.name}" for f in flags]
        wrapped = fill(" ".join(names), 98, break_on_hyphens=False).replace("\n", "\n  ")
        paragraphs.append(f"{title}:\n  {wrapped}")
    return "\n\n".join(paragraphs)


def from_variables(command: str, env: Mapping[str, str]) -> Given:
    """Returns the options that variables such as `SBATCH_PARTITION` give `sbatch` or `salloc`."""
    names = {name.upper().replace("-", "_"): name for name in _NAMED_ALIKE.split()}
    options, given = options_of(command), []
    for suffix, name in (names | _NAMED_OTHERWISE).items():
        value = env.get(f"{command.upper()}_{suffix}")
        if value is None or name not in options:
            continue
        if options[name].flag.argument != "none":
            given.append((name, value))
        elif value.lower() in ("", "yes") or (value.isdecimal() and value.strip("0")):
            given.append((name, ""))
    return given
