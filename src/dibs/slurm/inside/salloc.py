"""`salloc`, which makes a job and runs a shell or a command in it, on the job's first node."""

import os
import sys

from dibs.client.streams import standard_streams
from dibs.model.text import os_to_wire
from dibs.slurm import console
from dibs.slurm.hostlist import compress_hosts
from dibs.slurm.inside import step_options
from dibs.slurm.inside.own_job import AttendedJob, with_input
from dibs.slurm.options import flags_of, from_variables, help_or_version
from dibs.slurm.parser import parse
from dibs.slurm.request import read_request
from dibs.slurm.submission import translate

_USAGE = "salloc [OPTION...] [COMMAND [ARGUMENT...]]"
_HOLD = ("sleep", "2147483647")  # `infinity` is only GNU's


def main(arguments: list[str]) -> int:
    given, command = parse(arguments, flags_of("salloc"))
    stated = dict(given)
    if answer := help_or_version("salloc", _USAGE, stated):
        print(answer)
        return 0
    request = read_request("salloc", from_variables("salloc", os.environ), given)
    step_options.most_wait(request)  # a bad value is refused before there is a job
    only_holds = request.has("no-shell")
    unnamed = (
        "no-shell" if only_holds else os.path.basename(command[0]) if command else "interactive"
    )
    connection = console.connect()
    made = translate(connection, request._replace(name=request.name or unnamed))
    if only_holds:
        body = made.fields | {"command": _HOLD}
    else:
        words = list(map(os_to_wire, command)) or standard_streams.shell_command()
        body = with_input(
            made.fields | {"command": words}, standard_streams.is_terminal(sys.stdout)
        )
    job = AttendedJob(connection, request)
    job.remark(*made.remarks)
    if (reply := job.submit(body))["waiting"]:
        job.remark(f"Pending job allocation {job.number}")
    started = job.await_start(reply)
    job.remark(f"Granted job allocation {job.number}")
    if only_holds:
        job.remark(f"Nodes {compress_hosts(dict.fromkeys(started['nodes']))} are ready for job")
        return 0
    code = job.attend()
    job.remark(f"Relinquishing job allocation {job.number}")
    return code
