"""`srun`, which runs tasks as a step of the job that it is in, or else in a job of their own."""

import os
import sys
from collections.abc import Sequence

from dibs.model.errors import Invalid
from dibs.model.runners import FOLDER_VARIABLE, SERVER_VARIABLE
from dibs.model.text import os_to_wire
from dibs.slurm import console
from dibs.slurm.inside import step_options, terminal
from dibs.slurm.inside.processes import original_environment
from dibs.slurm.inside.step_client import SIGNAL_WORD, AttendedStep, reach_runner, signal_own_job
from dibs.slurm.options import flags_of, help_or_version
from dibs.slurm.parser import Given, parse
from dibs.slurm.request import JobRequest, describe_ignored, read_request, refuse_unsupported

_USAGE = "srun [OPTION...] COMMAND [ARGUMENT...]"
# Of an `srun` that makes a job, these options are for its step. The job's variables carry the rest.
_OF_THE_STEP = (
    *("label", "output", "error", "input", "kill-on-bad-exit", "pty", "unbuffered", "wait"),
    *("preserve-env", "quiet"),
)


def main(arguments: list[str]) -> int:
    if arguments[:1] == [SIGNAL_WORD]:
        name, to_script, to_steps, step = arguments[1:]
        signal_own_job(name, bool(to_script), bool(to_steps), step)
        return 0
    given, command = parse(arguments, flags_of("srun"))
    stated = dict(given)
    if answer := help_or_version("srun", _USAGE, stated):
        print(answer)
        return 0
    if not command:
        console.say("fatal: No command given to execute.")
        return 1
    if command[0] == ":":
        raise Invalid("dibs has no heterogeneous jobs")
    refuse_unsupported(request := read_request("srun", given))
    own = os.environ.get("DIBS_JOB_NUMBER") if FOLDER_VARIABLE in os.environ else None
    named = stated.get("jobid") or (None if own else _job_in_variables())
    if named and named not in (own, _own_array_task()):
        return _in_other_job(named, request, given, command)
    return _in_this_job(request, given, command) if own else _in_own_job(request, given, command)


def _job_in_variables() -> str | None:
    """Returns the job that a user has named by exporting its id, as after `salloc --no-shell`."""
    if "SLURM_JOB_NODELIST" in os.environ:  # a real Slurm's job, whose number means nothing here
        return None
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")


def _own_array_task() -> str | None:
    env = os.environ
    return env.get("DIBS_INDEX") and f"{env.get('DIBS_GROUP_NUMBER')}_{env['DIBS_INDEX']}"


def _in_this_job(stated: JobRequest, given: Given, command: Sequence[str]) -> int:
    job, env = reach_runner(), original_environment()
    if SERVER_VARIABLE in env:  # the runner removes that, so this was started beside the job
        env = {**job.env, **job.variables} | {k: env[k] for k in ("TERM", "COLORTERM") if k in env}
    request = step_options.step_request(given, env)
    if not request.has("quiet"):
        ignored = stated.treated_as("harmless") | step_options.ignored_in(stated)
        console.say(*describe_ignored(ignored))
    return AttendedStep(job, request, command, env).run()


def _in_other_job(job: str, request: JobRequest, given: Given, command: Sequence[str]) -> int:
    from dibs.slurm.inside import from_outside

    options = [each for each in given if each[0] != "jobid"]
    arguments = [*_as_words(options), "--", *command]
    return from_outside.run_step(console.connect(), job, arguments, request.has("pty"))


def _in_own_job(request: JobRequest, given: Given, command: Sequence[str]) -> int:
    from dibs.client.streams import standard_streams
    from dibs.slurm.inside.own_job import AttendedJob, with_input
    from dibs.slurm.submission import translate

    step_options.limits_of(request)  # a bad value is refused before the job has waited
    connection = console.connect()
    made = translate(
        connection, request._replace(name=request.name or os.path.basename(command[0]))
    )
    options = [each for each in given if each[0] in _OF_THE_STEP]
    words = ["srun", *_as_words(options), "--", *command]
    body = made.fields | {"command": list(map(os_to_wire, words))}
    if request.has("test-only"):
        body["dry_run"] = True
    has_terminal = request.has("pty") and standard_streams.is_terminal(sys.stdout)
    if has_terminal or not request.has("input") or request.stated["input"].isdecimal():
        body = with_input(body, has_terminal)
    if not (has_terminal or os.path.sameopenfile(1, 2)):
        body["env"] = [*body.get("env", ()), f"{terminal.MARKS_ERRORS}=1"]
    job = AttendedJob(connection, request)
    job.remark(*made.remarks, *describe_ignored(step_options.ignored_in(request)))
    reply = job.submit(body)
    if reply["dry_run"]:
        console.say(
            f"Job 0 would wait: {reply['reason']}" if reply["waiting"] else "Job 0 to start now"
        )
        return 0
    job.await_start(reply)
    return job.attend()


def _as_words(options: Given) -> list[str]:
    needs_value = {flag.name for flag in flags_of("srun") if flag.argument == "required"}
    return [f"--{k}={value}" if value or k in needs_value else f"--{k}" for k, value in options]
