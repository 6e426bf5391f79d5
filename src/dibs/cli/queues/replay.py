"""`dibs replay`, which runs past jobs through the scheduler."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import click

from dibs.cli.common import DURATION, connect, examples, format_option, read_input
from dibs.cli.output import line, print_json, print_table, say
from dibs.model.errors import Invalid
from dibs.model.text import os_to_wire, quote
from dibs.model.units import format_duration, parse_duration

_MOST_TRACE_BYTES = 2**30
_COLUMNS = {
    "JOBS": ("jobs", "{:,}".format),
    "REJECTED": ("rejected", "{:,}".format),
    "MEAN WAIT": ("mean_wait_seconds", format_duration),
    "P95 WAIT": ("p95_wait_seconds", format_duration),
    "GPU USE": ("gpu_utilization", "{:.1%}".format),
    "EVICTIONS": ("evictions", "{:,}".format),
    "LOST GPU-H": ("lost_gpu_hours", "{:,.1f}".format),
}


@click.command()
@click.argument("trace", required=False)
@click.option("--cluster", metavar="FILE", help="The nodes and queues: a scenario without jobs.")
@click.option("--history", is_flag=True, help="Take the server's finished jobs, nodes and queues.")
@click.option("--since", metavar="DATE", help="With --history: a date, or an age such as 90d.")
@click.option(
    "--queues",
    "manifests",
    metavar="MANIFEST",
    multiple=True,
    help="Use these queues instead. Given twice, the two are compared.",
)
@click.option("--no-borrow", is_flag=True, help="Cap each queue at what it deserves.")
@click.option(
    "--checkpoint-every",
    type=DURATION,
    default="30m",
    show_default=True,
    help="An evicted job loses what it did since the last one. 0 loses nothing.",
)
@click.option(
    "--column",
    "columns",
    metavar="FIELD=NAME",
    multiple=True,
    help="The column for submit, duration, gpus, queue, job, time_limit or priority; or none.",
)
@click.option(
    "--time-format",
    metavar="FORMAT",
    help="Of the trace's times: seconds, milliseconds, spreadsheet, or like '%d/%m/%Y %H:%M'.",
)
@click.option("--attempts", metavar="FILE", help="Write each replica of each attempt, as CSV.")
@click.option("--html", metavar="FILE", help="Write a page of charts.")
@format_option()
@examples(
    "dibs replay examples/lab-trace.csv --cluster examples/lab-cluster.yaml --html report.html",
    "dibs replay --history --since 90d --queues today.yaml --queues proposed.yaml",
)
def replay(
    trace: str | None,
    cluster: str | None,
    history: bool,
    since: str | None,
    manifests: tuple[str, ...],
    no_borrow: bool,
    checkpoint_every: str,
    columns: tuple[str, ...],
    time_format: str | None,
    attempts: str | None,
    html: str | None,
    as_json: bool,
) -> None:
    """Run past jobs through the scheduler in simulated time, under any quotas.

    TRACE is a CSV file or the output of `sacct --parsable2`, or - for standard input. It needs no
    server.
    """
    if (trace is not None) == history:
        raise click.UsageError("give a trace with --cluster, or --history")
    if history and (columns or time_format):
        raise click.UsageError("--column and --time-format are for a trace, not --history")
    if since and not history:
        raise click.UsageError("--since goes with --history")
    if len(manifests) > 2:
        raise click.UsageError("--queues compares two files at most")
    from dibs.configs import STANDARD_INPUT, read_text
    from dibs.sim.replay.study import Replay

    _check_outputs([attempts, html], [trace, cluster, *manifests])
    if trace is None:
        past = connect().get("/api/v1/history", since=since)
        study = Replay.of_history(past, read_input(cluster) if cluster else None, since)
    elif cluster is None:
        raise click.UsageError("a trace needs --cluster FILE, which describes the nodes")
    else:
        chosen, path = _chosen(columns), STANDARD_INPUT if trace == "-" else trace
        rows = read_text(path, _MOST_TRACE_BYTES), os_to_wire(path)
        study = Replay.of_trace(rows, read_input(cluster), chosen, time_format)
    jobs = study.prepare([read_input(path) for path in manifests], no_borrow)
    every = parse_duration(checkpoint_every)
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=jobs, label="Replaying", file=sys.stderr, hidden=hidden) as bar:
        study.run(every, bar.update)
    say(*study.notes)
    if attempts:
        with _created(attempts) as file:
            study.write_attempts(file)
    if html:
        with _created(html) as file:
            study.write_page(file, every)
    runs = study.summaries()
    if as_json:
        return print_json({"runs": runs} if len(runs) > 1 else runs[0])
    _print_runs(runs)
    return say(f"the report is in {html}") if html else None


def _chosen(columns: tuple[str, ...]) -> dict[str, str]:
    for column in columns:
        if not all(column.partition("=")):
            raise click.UsageError(
                f"--column takes FIELD=NAME, like gpus=cards, not {quote(column)}"
            )
    return {field.strip().lower(): name for field, _, name in (c.partition("=") for c in columns)}


def _check_outputs(outputs: list[str | None], inputs: list[str | None]) -> None:
    """Refuses output paths that cannot be written or are inputs too, before the long replay."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if path == "-":
            raise click.UsageError("--attempts and --html take a file's name, and not -")
        if (real := os.path.realpath(path)) in taken:
            raise click.UsageError(f"{quote(path)} is named twice, and would be overwritten")
        taken.add(real)
        if os.path.isdir(real):
            raise Invalid(f"cannot write {path}: it is a folder")
        if not os.path.exists(path) and not os.path.isdir(os.path.dirname(real)):
            raise Invalid(f"cannot write {path}: its folder does not exist")


@contextmanager
def _created(path: str) -> Iterator[TextIO]:
    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}") from None


def _print_runs(runs: list[dict[str, Any]]) -> None:
    def row(name: str, figures: list[dict[str, Any] | None]) -> list[str]:
        cells = [name]
        for key, write in _COLUMNS.values():
            shown = ["-" if not f or f[key] is None else write(f[key]) for f in figures]
            cells.append(" -> ".join(dict.fromkeys(shown)))
        return cells

    names = " -> ".join(run["name"] for run in runs)
    span = format_duration(max(run["span_seconds"] for run in runs))
    line(f"{runs[0]['gpus']:,} GPUs over {span}, under {names}")
    line()
    queues = sorted({queue for run in runs for queue in run["queues"]})
    rows = [row(queue, [run["queues"].get(queue) for run in runs]) for queue in queues]
    print_table(("QUEUE", *_COLUMNS), [*rows, row("(all)", [*runs])], elastic=("QUEUE",))
    for run in runs:
        if run["rejected"]:
            line()
            line(
                f"Under {run['name']}, the waits leave out {run['rejected']:,} rejected of "
                f"{run['jobs']:,} jobs, so a shorter wait is not a better one."
            )
