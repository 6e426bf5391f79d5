"""`dibs attach` and `dibs exec`."""

import os
import sys
from collections.abc import Callable
from contextlib import closing

import click

from dibs.cli.common import JOB, TEXT, connect, examples
from dibs.cli.jobs.files import remark_on_results
from dibs.cli.jobs.interactive.following import take_part
from dibs.cli.jobs.interactive.keyboard import Detached, type_during
from dibs.cli.jobs.interactive.piped_input import failing_from_threads, read_into
from dibs.cli.jobs.logs_wait import describe_end, exit_with_job, remark
from dibs.cli.jobs.warnings import passing_on_warnings
from dibs.cli.output import say, saying_through, write_all
from dibs.cli.screen import Screen
from dibs.client.jobs import Follower
from dibs.client.streams import standard_streams
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.side_command import CommandEnd, run_beside
from dibs.client.streams.standard_streams import STDIN
from dibs.model.errors import Invalid, WrongState, not_interactive
from dibs.model.frames import Channel

Write = Callable[[Channel, bytes], None]
Run = Callable[[OutgoingInput | None, Write], CommandEnd]


@click.command()
@click.argument("job", type=JOB)
@examples("dibs attach a3f9")
def attach(job: str) -> None:
    """Return to the terminal of a job that was started with -i.

    Ctrl-\\ and then d detaches again. If the job ends, this exits with its code.
    """
    connection = connect()
    found = connection.get("/api/v1/lookup", job=job, to_change=True)
    job_id = found["job_id"]
    if not found.get("interactive"):
        raise not_interactive(job_id)
    if found["is_terminal"]:
        raise WrongState(f"{describe_end(found)}; `dibs logs {job_id}` has its output")
    if found["terminal"] and not standard_streams.is_terminal(sys.stdout):
        raise Invalid(f"job {job_id} has a terminal, so standard input and output must be one too")
    if not found["terminal"] and (os.isatty(STDIN) or _reads_nothing()):
        raise Invalid(
            f"job {job_id} reads piped input, and has no terminal; `dibs logs -f {job_id}` follows "
            f"it, and `dibs attach {job_id} < FILE` feeds one that has had none"
        )
    if found["wants_port"]:
        say(f"`dibs forward {job_id}`, in another terminal, reaches its port")
    follower = Follower(connection, job_id, attempt=1)
    with passing_on_warnings(connection, job_id, remark):
        take_part(connection, job_id, bool(found["terminal"]), follower, sys.stdout, is_own=False)
    remark_on_results(connection, job_id)
    exit_with_job(connection, job_id)


def _reads_nothing() -> bool:
    return os.path.samestat(os.fstat(STDIN), os.stat(os.devnull))


class _RunsCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = set(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name == "-t" and given & {"-it", "-ti"}:
                ctx.fail("-i alone gives a terminal, and dibs exec has no -t")
            if "--" in given:
                raise
            ctx.fail(
                f"dibs exec has no {error.option_name}; put -- before a command with options of "
                "its own, as in: dibs exec JOB -- ls -l"
            )


@click.command("exec", cls=_RunsCommand, options_metavar="[OPTIONS]")
@click.argument("job", type=JOB)
@click.argument("command", nargs=-1, type=TEXT, metavar="[-- COMMAND...]")
@click.option("-i", "--interactive", is_flag=True, help="Connect its standard input.")
@click.option(
    "--rank", type=click.IntRange(0), default=0, metavar="N", help="Of a job on several nodes."
)
@click.option("--env", multiple=True, type=TEXT, metavar="NAME=VALUE", help="On top of the job's.")
@click.option("--shell", is_flag=True, help="Run one line with a shell: 'a | b'.")
@examples("dibs exec a3f9 -- nvidia-smi", "dibs exec -i a3f9", "dibs exec a3f9 --rank 1 -- ps x")
def execute(
    job: str,
    command: tuple[str, ...],
    interactive: bool,
    rank: int,
    env: tuple[str, ...],
    shell: bool,
) -> None:
    """Run a command beside a running job, and exit with its code.

    It has the job's account, directory, environment and GPUs, and ends with the job or with this
    command. With -i and no command, it is your shell.
    """
    if not (command or interactive):
        raise click.UsageError("give a command after --, or -i for a shell")
    if shell and len(command) != 1:
        raise click.UsageError("a shell takes one line; put it in quotes, as in --shell 'a | b'")
    if any("=" not in entry for entry in env):
        raise click.UsageError("write --env as NAME=VALUE")
    has_terminal = interactive and standard_streams.is_terminal(sys.stdout)
    variables = standard_streams.terminal_variables() if has_terminal else {}
    words = ["sh", "-c", *command] if shell else list(command) or standard_streams.shell_command()
    stated = dict(entry.split("=", 1) for entry in env)
    request = {"command": words, "shell": shell, "env": variables | stated}
    connection = connect()

    def run(outgoing: OutgoingInput | None, write: Write) -> CommandEnd:
        return run_beside(connection, job, rank, request, outgoing, write)

    end = _at_terminal(run) if has_terminal else _through_pipes(run, interactive)
    if end.error:
        say(end.error)
    if not interactive and standard_streams.has_piped_input():
        say("the command did not get what is piped in; -i passes that on")
    raise click.exceptions.Exit(128 + end.signal if end.signal else end.exit_code or 0)


def _at_terminal(run: Run) -> CommandEnd:
    outgoing = OutgoingInput(standard_streams.terminal_size())
    with closing(Screen(sys.stdout.fileno())) as screen, saying_through(screen.remark):
        try:
            return type_during(lambda: run(outgoing, lambda _, data: screen.show(data)), outgoing)
        except Detached:
            return CommandEnd(None, 1, "you left the command, which ends it")


def _through_pipes(run: Run, has_input: bool) -> CommandEnd:
    def write(channel: Channel, data: bytes) -> None:
        write_all((sys.stdout if channel is Channel.OUTPUT else sys.stderr).fileno(), data)

    outgoing = OutgoingInput() if has_input else None
    with failing_from_threads() as fail:
        if outgoing:
            read_into(outgoing, fail)
        return run(outgoing, write)
