"""`scontrol`: reads its command, and shows jobs, nodes, partitions and lists of hosts.

Scripts call `scontrol show hostnames` on every node, so that needs no server.
"""

import os
import sys
import time
from collections.abc import Iterable, Sequence

from dibs.model.errors import Invalid
from dibs.model.runners import FOLDER_VARIABLE, SCRIPT_LINK
from dibs.model.text import printable
from dibs.slurm import console
from dibs.slurm.hostlist import compress_hosts, expand_hosts, sorted_hosts
from dibs.slurm.queries.arguments import ONE_CLUSTER, Arguments, Syntax

_SYNTAX = Syntax(
    """Usage: scontrol [OPTIONS] COMMAND
Commands:
  show job|node|partition [NAME], show config
  show hostnames [LIST], show hostlist|hostlistsorted NAMES
  hold|release|requeue JOB...
  update JobId=JOB|NodeName=NODE|PartitionName=NAME KEY=VALUE...
  write batch_script JOB [FILE], in that job
  ping, version""",
    f"-a --all, -d --details, -h --help, --hide, -o --oneliner, -Q --quiet, {ONE_CLUSTER}",
    {
        "--json, --yaml": "dibs's own commands take `--format json`",
        "-F --future, --sibling, -u --uid=, -v --verbose": "leave it out",
    },
)
_CHANGES = ("hold", "holdu", "uhold", "release", "requeue", "update")
_NOT_SUPPORTED = {
    "requeuehold": "a job cannot be held while it runs",
    "suspend resume": "a suspended job would keep its GPUs' memory; requeue it",
    "top": "`dibs edit JOB --before OTHER` changes the order of your jobs",
    "create delete": "see `dibs queue`, `dibs node` and `dibs book`",
    """abort cancel_reboot cluster completing errnumstr listpids notify pidinfo reboot reconfigure
    setdebug setdebugflags shutdown takeover token wait_job""": "dibs has nothing like it",
}
_ENTITIES = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "config")
_HOST_ENTITIES = ("hostnames", "hostlist", "hostlistsorted")
_ALWAYS_EMPTY = {
    "reservations": "No reservations in the system",
    "licenses": "No licenses configured in Slurm.",
}


class Complaint(Exception):
    """What `scontrol` prints on standard error as it is, without its own name."""


def main(words: list[str]) -> int:
    arguments = Arguments(_SYNTAX, words)
    if not arguments.words:
        raise Invalid("give a command, since there is no interactive mode; --help lists them")
    try:
        return _run(arguments, *arguments.words)
    except Complaint as complaint:
        print(printable(str(complaint)), file=sys.stderr)
        return 1


def _run(arguments: Arguments, word: str, *words: str) -> int:
    refused = {name: why for names, why in _NOT_SUPPORTED.items() for name in names.split()}
    command = _meant(word, ("show", "write", "ping", "version", "help", *_CHANGES, *refused))
    if command is None:
        raise Complaint(f"invalid keyword: {word}")
    if command in refused:
        raise Invalid(f"{command} is not supported: {refused[command]}")
    if command in ("help", "version"):
        return main([f"--{command}"])
    if command == "ping":
        return _ping()
    if not words:
        raise Complaint(f"too few arguments for keyword:{word}")
    if command == "write":
        return _write(*words)
    if command == "show":
        entity, _, name = words[0].partition("=")
        return _show(arguments, entity, [name, *words[1:]] if name else words[1:])
    from dibs.slurm.queries import changes

    return changes.run(command, words)


def _meant(word: str, names: Sequence[str]) -> str | None:
    """Returns the name that is this word, or else the first that starts with it, in any case."""
    starting = [name for name in names if word and name.startswith(word.lower())]
    return word.lower() if word.lower() in starting else next(iter(starting), None)


def _write(entity: str, *words: str) -> int:
    """Writes the script of the job that this runs in, from its node's copy."""
    if not _meant(entity, ("batch_script",)):
        raise Invalid(f"write {printable(entity)} is not supported: only batch_script is")
    if len(words) not in (1, 2):
        raise Complaint(f"too {'many' if words else 'few'} arguments for keyword:write")
    job, env = words[0], os.environ
    in_array = f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}"
    is_own = job in (env.get("SLURM_JOB_ID"), env.get("SLURM_ARRAY_JOB_ID"), in_array)
    copy = os.path.join(env.get(FOLDER_VARIABLE, os.devnull), SCRIPT_LINK)
    if not (is_own and os.path.exists(copy)):
        raise Invalid("dibs gives a batch script only to the job that runs it")
    with open(copy, "rb") as file:
        script = file.read()
    if (path := words[1] if words[1:] else f"slurm-{job}.sh") == "-":
        sys.stdout.buffer.write(script)
        return 0
    with open(path, "wb") as file:
        file.write(script)
    print(f"batch script for job {job} written to {printable(path)}")
    return 0


def _ping() -> int:
    from dibs.model.errors import Unavailable

    try:
        host = console.connect().get("/api/v1/status")["local"]["node"]
    except Unavailable as error:
        print("Slurmctld(primary) at dibs is DOWN")
        raise Invalid(str(error)) from None
    print(f"Slurmctld(primary) at {printable(host)} is UP")
    return 0


def _show(arguments: Arguments, word: str, names: Sequence[str]) -> int:
    entity = _meant(word, (*_ENTITIES, *_HOST_ENTITIES, *_ALWAYS_EMPTY))
    if entity is None:
        raise Complaint(f"invalid entity:{word} for keyword:show ")
    if names[1:]:
        raise Complaint("too many arguments for keyword:show")
    name = names[0] if names else None
    if entity in _HOST_ENTITIES:
        return _show_hosts(entity, name)
    if entity in _ALWAYS_EMPTY:
        print(_ALWAYS_EMPTY[entity])
        return 0
    if entity == "config":
        return _show_config()
    if entity.startswith("job"):
        return _show_jobs(arguments, name)
    return _show_cluster(arguments, entity.startswith("node"), name)


def _show_hosts(entity: str, text: str | None) -> int:
    if entity == "hostnames":
        text = text or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")
    elif text and text.startswith("/"):
        from dibs.configs import read_text

        text = read_text(text)
    if not text:
        raise Invalid("host list is empty")
    hosts = expand_hosts(text)
    if entity == "hostnames":
        print(*hosts, sep="\n")
    else:
        print(compress_hosts(hosts if entity == "hostlist" else sorted_hosts(hosts)))
    return 0


def _show_config() -> int:
    from dibs.slurm.queries import notation, records

    status = console.connect().get("/api/v1/status")
    print(f"Configuration data as of {notation.timestamp(time.time())}")
    for name, value in records.configuration(status["local"]["node"], status).items():
        print(f"{name:<23} = {value}")
    print()
    return _ping()


def _show_jobs(arguments: Arguments, name: str | None) -> int:
    from dibs.slurm.queries import fetching, jobs, records

    missing = Complaint("slurm_load_jobs error: Invalid job id specified")
    try:
        ids = fetching.read_ids([name or ""])
    except fetching.BadJobId:
        raise missing from None
    # A job that is asked for is shown for as long as dibs keeps it.
    since = 0 if ids else time.time() - fetching.RECENT_SECONDS
    found = fetching.fetch(console.connect(), ids, ended_since=since, details=True).jobs
    if ids and not found:
        raise missing
    if not found:
        print("No jobs in the system")
    shown = sorted(jobs.folded(found), key=lambda job: job.number)
    _print(arguments, (records.job_record(job, arguments.has("details")) for job in shown))
    return 0


def _show_cluster(arguments: Arguments, of_nodes: bool, name: str | None) -> int:
    from dibs.slurm.queries import cluster, records

    partitions, nodes = cluster.fetch_cluster(console.connect())
    if of_nodes:
        known = {node.name: records.node_record(node, partitions) for node in nodes}
    else:
        known = {each["name"]: records.partition_record(each, nodes) for each in partitions}
    wanted = expand_hosts(name) if name else list(known)
    _print(arguments, (known[each] for each in wanted if each in known))
    for each in (missing := [each for each in wanted if each not in known]):
        print(f"{'Node' if of_nodes else 'Partition'} {printable(each)} not found")
    return int(bool(missing))


def _print(arguments: Arguments, records: Iterable[Sequence[str]]) -> None:
    for lines in records:
        if arguments.has("oneliner"):
            print(*(printable(line.rstrip()) for line in lines))
        else:
            print(*map(printable, lines), sep="\n   ", end="\n\n")
