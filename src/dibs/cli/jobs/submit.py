"""`dibs submit`, `run` and `retry`, the commands that make jobs."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import click

from dibs.cli.common import JOB, TEXT, connect, examples, format_option
from dibs.cli.interrupts import holding_interrupts
from dibs.cli.jobs import batch_scripts
from dibs.cli.jobs.options import (
    group_options,
    job_options,
    snapshot_option,
    stated_options,
    sweep_options,
    working_directory,
)
from dibs.cli.jobs.submit_replies import as_reply, describe_start, print_id, print_reply
from dibs.cli.output import line, say
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.client.jobs import Follower
from dibs.client.origin import anew, commit_of, in_snapshot, with_environment
from dibs.client.scripts import default_name
from dibs.client.streams import standard_streams
from dibs.client.surroundings import check_cwd, follows_others, in_image, runs_here, surroundings
from dibs.model.errors import Invalid, NotFound, Rejected
from dibs.model.scripts import SCRIPT_PLACEHOLDER
from dibs.model.text import (
    did_you_mean,
    os_to_wire,
    quote,
    wire_to_bytes,
    wire_to_os,
)

_AFTER_DASHES, _SCRIPT = "dibs.command", "dibs.script"


class _TakesCommand(click.Command):
    """Keeps what follows `--` apart, since that is what tells a command from a config."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            args, ctx.meta[_SCRIPT] = batch_scripts.split_off_script(self, args)
        if "--" in args:
            dashes = args.index("--")
            args, ctx.meta[_AFTER_DASHES] = args[:dashes], args[dashes + 1 :]
        typed = list(args)  # the parser uses up `args`
        is_like_docker = not {"-it", "-ti"}.isdisjoint(args)
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            if is_like_docker and error.param and error.param.name == "target":
                ctx.fail("-i alone gives a terminal, and -t is --target; write: -i -- COMMAND")
            raise
        except click.NoSuchOption as error:
            if error.option_name in ("--sweep", "--array", "--max-parallel"):
                ctx.fail(f"`dibs run` follows one job; give {error.option_name} to `dibs submit`")
            if advice := batch_scripts.advice_on_option(error.option_name, typed):
                ctx.fail(advice)
            if _AFTER_DASHES in ctx.meta:
                raise
            hint = did_you_mean(error.option_name, set(error.possibilities or ()) - {"--help"})
            ctx.fail(f"a job's own options go after --, and dibs has no {error.option_name}{hint}")

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(-- COMMAND... | SCRIPT [ARG]... | CONFIG)"]


shell_option = click.option("--shell", is_flag=True, help="Run one line with a shell: 'a | b'.")


@click.command(cls=_TakesCommand)
@click.argument("words", nargs=-1)
@job_options
@sweep_options
@shell_option
@snapshot_option
@click.option("--parsable", is_flag=True, help="Print only the id of the job, or of the sweep.")
@format_option()
@examples(
    "dibs submit --gpus 2 --time-limit 8h -- python train.py --lr 3e-4",
    "dibs submit --shell 'python eval.py | tee results.txt'",
    "dibs submit job.sh --lr 3e-4",
    "dibs submit flux-lora --any-gpu",
    "dibs submit -n scan --sweep lr=1e-3,3e-4 -- python train.py --lr {lr}",
    "dibs submit --after scan --window 22:00-07:00 -- python eval.py",
)
def submit(
    words: tuple[str, ...],
    shell: bool,
    snapshot: bool,
    parsable: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Queue a command, a batch script or a training config."""
    if options["interactive"] and standard_streams.has_piped_input():
        raise click.UsageError("piped input needs `dibs run -i`, which stays to send it")
    if parsable and (as_json or options["dry_run"]):
        raise click.UsageError("--parsable goes with neither --format json nor --dry-run")
    connection = connect()
    body = _submission(connection, words, shell, options)
    if "sweep" in body or "array" in body:
        from dibs.client.hydra_folders import kept_apart

        body = kept_apart(body, say)
    with _with_origin(connection, body, snapshot) as source:
        reply = _send(connection, *source)
    number = batch_scripts.number_of(body, reply)
    if parsable:
        print_id(reply, number)
    else:
        print_reply(connection, reply, as_json)
        if number and not (as_json or reply["dry_run"]):
            line(f"Its number, for squeue and scancel, is {number}.")
    if not body.get("interactive"):
        _remark_on_ignored_input()
    elif reply["job_id"]:
        say(f"`dibs attach {reply['job_id']}` gives you its terminal")
    made_by_another = follows_others(body)
    if runs_here(connection, body) and "command" in body and not (shell or made_by_another):
        _warn_if_missing(body)


@click.command(cls=_TakesCommand)
@click.argument("words", nargs=-1)
@job_options
@shell_option
@snapshot_option
@format_option()
@examples("dibs run --gpus 2 -- python train.py", "dibs run -i -g 1")
def run(words: tuple[str, ...], shell: bool, snapshot: bool, as_json: bool, **options: Any) -> None:
    """Queue a command, stream its output, and exit with its code.

    Ctrl-C cancels the job. If the terminal is lost, the job goes on. With --format json the
    output goes to standard error, and the ended job to standard output.

    With -i the job gets your terminal, Ctrl-C included, or what you pipe in. With -i and no
    command, it is your shell.
    """
    connection = connect()
    body = _submission(connection, words, shell, options)
    if "array" in body:
        raise click.UsageError("`dibs run` follows one job; give an array to `dibs submit`")
    out = sys.stderr if as_json else sys.stdout
    if not standard_streams.is_terminal(out):
        body.pop("terminal", None)
    connection.get("/api/v1/server")
    # Ctrl-C ends an upload at once, since there is no job yet.
    with _with_origin(connection, body, snapshot) as source, holding_interrupts() as interrupts:
        reply = _send(connection, *source)
        # Imported only now, so that the job does not wait for them.
        from dibs.cli.jobs.files import remark_on_results
        from dibs.cli.jobs.logs_wait import Narrator, copy_out, exit_with_job, remark
        from dibs.cli.jobs.warnings import passing_on_warnings
    if not reply["success"] or reply["dry_run"]:
        return print_reply(connection, reply, as_json)
    job_id = reply["job_id"]
    narrator = Narrator()
    follower = Follower(connection, job_id, attempt=1)
    is_told = not body.get("interactive") and _remark_on_ignored_input()
    try:
        if interrupts:
            raise KeyboardInterrupt
        say(*reply["warnings"])
        if reply["waiting"] is None and reply["status"] != "cancelled":
            say(describe_start(reply))
        with (
            passing_on_warnings(connection, job_id, remark, reply["warnings"]),
            _forwarding(connection, job_id, body, remark),
        ):
            if body.get("interactive"):
                from dibs.cli.jobs.interactive.following import take_part

                take_part(connection, job_id, "terminal" in body, follower, out)
            else:
                copy_out(follower.to_the_end(narrator), out)
    except KeyboardInterrupt:
        remark(f"cancelling {job_id}; Ctrl-C again leaves without waiting for it")
        with holding_interrupts():
            connection.call("POST", f"/api/v1/jobs/{job_id}/cancel")
        copy_out(follower.to_the_end(narrator), out)
        raise
    except BrokenPipeError:
        say(f"{job_id} goes on; `dibs logs -f {job_id}` follows it")
        raise
    if not (is_told or body.get("interactive")):
        _remark_on_ignored_input()  # a slow pipe may have had none at the start
    if snapshot:
        remark_on_results(connection, job_id)
    return exit_with_job(connection, job_id, as_json)


@click.command()
@click.argument("job", type=JOB)
@click.option("--failed", is_flag=True, help="Of a group: leave out the cancelled jobs.")
@click.option("--cause", type=TEXT, metavar="ID", help="Of a group: only failures of this cause.")
@job_options
@group_options
@snapshot_option
@format_option()
@examples("dibs retry a3f9 --gpu-memory 80GB", "dibs retry scan --failed")
def retry(
    job: str, failed: bool, cause: str | None, snapshot: bool, as_json: bool, **options: Any
) -> None:
    """Submit an ended job again, as a new job.

    It keeps its command, directory, environment and options, except those given here. A completed
    job's environment has been erased, so it gets yours. Of a sweep or an array, the failed and
    cancelled jobs are retried.
    """
    connection = connect()
    body = stated_options(options)
    found = groups.find(connection, job, to_change=True)
    body = with_environment(connection, body, found)
    if cause is not None and not groups.is_group(found):
        raise click.UsageError(f"--cause is for a group, and {quote(job)} is one job")
    query = {"failed": failed, "cause": cause} if groups.is_group(found) else None
    try:
        with anew(connection, body, found, snapshot, say) as sent:
            reply = connection.call("POST", groups.path_of(found) + "/retry", sent, query=query)
    except Rejected as refusal:
        reply = {"success": False, "job_id": None, "status": "rejected", "error": str(refusal)}
    print_reply(connection, reply, as_json)


def _submission(
    connection: Connection, words: tuple[str, ...], shell: bool, options: dict[str, Any]
) -> dict[str, Any]:
    context = click.get_current_context()
    batch_scripts.remark_on_percent_signs(options)
    if script := context.meta[_SCRIPT]:
        portable = bool(context.params["snapshot"] or options["label"] or options["target"])
        own = stated_options(options)
        body = batch_scripts.script_submission(connection, script, own, portable)
        check_cwd(connection, body)
        return body if "cwd" in body else body | {"cwd": os_to_wire(working_directory())}
    command = context.meta.get(_AFTER_DASHES)
    if shell and command is None and len(words) == 1:
        command, words = list(words), ()
    if options.get("port") and words and words[0].isdigit():
        raise click.UsageError(
            "--port takes no number: dibs chooses a free one, and fills in {port}"
        )
    if command and words:
        raise click.UsageError(f"{quote(words[0])} stands before --, where only options may")
    if words:
        batch_scripts.refuse_missing_script(words[0])
    if len(words) > 1:
        raise click.UsageError(f"put -- before a command, as in: -- {words[0]} {words[1]} ...")
    if options["script"] is not None and not words:
        command = command or [SCRIPT_PLACEHOLDER]
        options = options | {"name": options["name"] or default_name(options["script"], command)}
    if options["interactive"] and not (command or words or shell):
        command = standard_streams.shell_command()
        options = options | {"name": options["name"] or "shell"}
    if not command and not words:
        raise click.UsageError("give a command after --, or the name of a config")
    body = stated_options(options)
    check_cwd(connection, body)
    spelt = command[0].split() if shell and command else command or ()
    batch_scripts.remark_on_unread_directives(spelt, options["script"])
    body |= surroundings()
    if command:
        body |= {"command": [os_to_wire(word) for word in command], "shell": shell}
    elif path := _find_config(words[0]):
        from dibs import configs

        elsewhere = "cwd" in body and not in_image(body)
        start = wire_to_os(body["cwd"]) if elsewhere else working_directory()
        body |= {"config_name": os_to_wire(_config_name(configs.name_of(path), words[0]))}
        stated = dict(entry.split("=", 1) for entry in body.get("env", ()))
        known = {**os.environ, "PWD": start, **stated}
        body |= {"config_files": configs.take_snapshot(path, start, known)}
    else:
        # The server's own config, whose relative paths start in the server's config_cwd.
        return body | {"config_name": os_to_wire(words[0])}
    if "cwd" not in body and not in_image(body):
        body["cwd"] = os_to_wire(working_directory())
    return body


def _forwarding(
    connection: Connection, job_id: str, body: dict[str, Any], tell: Callable[[str], None]
) -> AbstractContextManager[None]:
    if not body.get("port"):
        return nullcontext()
    from dibs.cli.jobs.forward import forwarding_own_port

    return forwarding_own_port(connection, job_id, tell)


def _remark_on_ignored_input() -> bool:
    """Remarks on piped input that the job does not get, and returns whether there is any."""
    if is_piped := standard_streams.has_piped_input():
        from dibs.cli.jobs.logs_wait import remark

        remark("the job does not get what is piped in; `dibs run -i` passes that on")
    return is_piped


def _warn_if_missing(body: dict[str, Any]) -> None:
    """Warns if the program does not exist, which a long queue would hide for hours."""
    program, env = body["command"][0], [f"PATH={os.environ.get('PATH', '')}", *body.get("env", [])]
    path = [entry for entry in env if entry.startswith("PATH=")][-1].removeprefix("PATH=")
    folders = [""] if "/" in program else path.split(":")
    places = (wire_to_bytes(os.path.join(body["cwd"], folder, program)) for folder in folders)
    if "{" not in program and not any(map(os.path.isfile, places)):
        say(f"there is no program {quote(program)} now; without it, the job will fail")


def _find_config(word: str) -> str | None:
    """Returns the path of a config on this machine, or None to leave the name to the server."""
    from dibs import configs

    if not word:
        raise click.UsageError("the config's name is empty")
    suffix = configs.suffix_of(word)
    is_path = word.startswith(("/", "./", "../")) or suffix is not None
    if os.path.isfile(word) and (is_path or "/" in word):
        if suffix is None and os.access(word, os.X_OK):
            raise click.UsageError(f"put -- before a command, as in: -- {word}")
        return word
    if not is_path and (path := configs.find_at(os.path.join("config", word))):
        return path
    if os.path.isdir(word) and (path := configs.find_at(word.rstrip("/"))):
        return path
    if is_path:
        raise NotFound(f"there is no config at {quote(word)}; to run a command, put -- before it")
    return None


def _config_name(name: str, word: str) -> str:
    return word if name == f"config/{word}" else os.path.basename(os.path.abspath(name))


def _with_origin(
    connection: Connection, body: dict[str, Any], snapshot: bool
) -> AbstractContextManager[tuple[dict[str, Any], Callable[[], None] | None]]:
    """Gives the submission with its commit and any snapshot, and a way to discard that."""
    body = body | commit_of(body)
    return in_snapshot(connection, body, say) if snapshot else nullcontext((body, None))


def _send(
    connection: Connection, body: dict[str, Any], discard: Callable[[], None] | None
) -> dict[str, Any]:
    try:
        reply: dict[str, Any] = connection.call("POST", "/api/v1/jobs", body)
    except (Invalid, NotFound, Rejected) as refusal:
        if discard:
            discard()
        reply = as_reply(refusal)
        if "config_name" in body and str(refusal).startswith("there is no config"):
            reply["error"] += "; to run a command, put -- before it"
    return reply
