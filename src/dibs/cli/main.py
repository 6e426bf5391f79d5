"""The entry point. A command's module is imported only when that command is used."""

import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from dibs import __version__
from dibs.model.errors import DibsError
from dibs.model.text import did_you_mean, printable, quote

# The sections of `dibs --help`: each command, with the module and name of its function.
_SECTIONS = {
    "Start jobs": {
        "run": "jobs.submit:run",
        "submit": "jobs.submit:submit",
        "retry": "jobs.submit:retry",
        "book": "jobs.book:book",
        "slurm": "jobs.slurm:slurm",
    },
    "Work in a job": {
        "attach": "jobs.interactive.commands:attach",
        "exec": "jobs.interactive.commands:execute",
    },
    "Look": {
        "list": "jobs.listing:list_jobs",
        "status": "machines.status:status",
        "top": "top.command:top",
        "open": "open_dashboard:open_dashboard",
        "show": "jobs.show:show",
        "why": "jobs.show:why",
        "logs": "jobs.logs_wait:logs",
        "wait": "jobs.logs_wait:wait",
        "forward": "jobs.forward:forward",
        "fetch": "jobs.fetch:fetch",
        "files": "jobs.files:files",
    },
    "Change jobs": {
        "cancel": "jobs.actions:cancel",
        "requeue": "jobs.actions:requeue",
        "edit": "jobs.edit:edit",
        "hold": "jobs.actions:hold",
        "release": "jobs.actions:release",
        "priority": "jobs.actions:priority",
        "delete": "jobs.actions:delete",
        "discard": "jobs.files:discard",
        "purge": "jobs.actions:purge",
        "notify": "jobs.notify:notify",
    },
    "Share the GPUs": {
        "limits": "queues.limits:limits",
        "queue": "queues.queue:queue",
        "plan": "queues.plan:plan",
        "replay": "queues.replay:replay",
    },
    "People and accounts": {
        "login": "people.login:login",
        "logout": "people.login:logout",
        "whoami": "people.login:whoami",
        "user": "people.users:user",
        "team": "people.users:team",
        "token": "people.tokens:token",
        "approval": "people.approvals:approval",
        "budget": "people.budgets:budget",
        "usage": "people.usage_audit:usage",
        "audit": "people.usage_audit:audit",
    },
    "Machines": {
        "node": "machines.node:node",
        "worker": "machines.worker:worker",
        "server": "machines.server:server",
        "doctor": "machines.doctor:doctor",
        "completion": "completion:completion",
    },
}
_COMMANDS = {name: place for section in _SECTIONS.values() for name, place in section.items()}
_ALIASES = {"get": "show", "ls": "list"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, names in _SECTIONS.items():
            commands = {name.ljust(width): self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(n, c.get_short_help_str(200)) for n, c in commands.items() if c]
                )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "jobs":
            return _Commands("jobs", help="Another spelling: `dibs jobs X` is `dibs X`.")
        if place := _COMMANDS.get(_ALIASES.get(cmd_name, cmd_name)):
            module, _, function = place.partition(":")
            command: click.Command = getattr(import_module(f"dibs.cli.{module}"), function)
            return command
        if not ctx.resilient_parsing and not cmd_name.startswith("-"):
            ctx.fail(f"there is no command {quote(cmd_name)}{did_you_mean(cmd_name, _COMMANDS)}")
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dibs", message="%(prog)s %(version)s")
def dibs() -> None:
    """A job queue for people who share GPUs.

    \b
    Example:
      dibs run --gpus 2 -- python train.py
    """


def main() -> NoReturn:
    # Python gives None for a stream that the caller closed.
    sys.stdout, sys.stderr = (s or open(os.devnull, "w") for s in (sys.stdout, sys.stderr))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        status = _run()
        sys.stdout.flush()
    except BrokenPipeError:
        status = _discard_output(0)
    except OSError as error:
        status = _discard_output(_complain(str(error), 1))
    gc.freeze()  # or Python would look through every object as it exits
    sys.exit(status)


def _run() -> int:
    """Runs the command. click's own `main` has errors of four lines, and fails on a closed pipe."""
    if "_DIBS_COMPLETE" in os.environ:
        dibs.main(prog_name="dibs")
    try:
        arguments = [*sys.argv[2:], "--help"] if sys.argv[1:2] == ["help"] else sys.argv[1:]
        with dibs.make_context("dibs", arguments) as context:
            dibs.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as bare:
        bare.show()
        return 2
    except click.UsageError as error:
        _complain(" ".join(error.format_message().split()), 2)
        print(f"See `{error.ctx.command_path if error.ctx else 'dibs'} --help`.", file=sys.stderr)
        return 2
    except DibsError as error:
        return _complain(str(error), 1)
    except (KeyboardInterrupt, click.Abort):
        return 130
    except KeyError:  # a reply of an older server lacks the newer fields
        if advice := _release_advice():
            return _complain(advice, 1)
        raise
    return 0


def _release_advice() -> str | None:
    from dibs.cli.common import connect

    try:
        return connect(may_start=False).release_advice()
    except DibsError:
        return None


def _complain(message: str, status: int) -> int:
    print(f"dibs: {printable(message)}", file=sys.stderr)
    return status


def _discard_output(status: int) -> int:
    """Sends standard output to /dev/null, or Python would fail to flush it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
