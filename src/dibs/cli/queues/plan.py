"""`dibs plan`, which prints one scheduling decision."""

import gc
from typing import Any

import click

from dibs.cli.common import connect, examples, format_option, read_input
from dibs.cli.output import line, print_json, print_table
from dibs.cli.queues.table import amount
from dibs.model.units import format_duration

_NUMBERS = ("allocated", "deserved", "ceiling")


@click.command()
@click.argument("scenario", required=False)
@click.option("--live", is_flag=True, help="Plan the running server's state. It changes nothing.")
@click.option("--dump", is_flag=True, help="Print that state as a scenario, for a bug report.")
@format_option()
@examples("dibs plan examples/two-teams.scenario.yaml", "dibs plan --live --dump > state.json")
def plan(scenario: str | None, live: bool, dump: bool, as_json: bool) -> None:
    """Show one scheduling decision for a described cluster.

    SCENARIO is a YAML or JSON file, or - for standard input. It needs no server.
    """
    if (scenario is not None) == (live or dump):
        raise click.UsageError("give a scenario file, or --live (with --dump, redirect the output)")
    if dump:
        return print_json(connect().get("/api/v1/scenario"))
    if scenario is None:
        report = connect().get("/api/v1/plan")
    else:
        from dibs.sim.plan import plan_scenario

        gc.disable()  # the command ends soon, and collecting would take a sixth of its time
        report = plan_scenario(*read_input(scenario))
    return print_json(report) if as_json else print_plan(report)


def _places(start: dict[str, Any]) -> str:
    return ", ".join(
        f"{node} (GPU {','.join(map(str, gpus))})" if gpus else node
        for node, gpus in zip(start["nodes"], start["gpus"], strict=True)
    )


def _later_moves(
    effect: dict[str, Any], listed: set[tuple[str, str]]
) -> list[tuple[str, str, str]]:
    moves = [(each, "evict", f": {each['cause']}") for each in effect["evict"]]
    moves += [(each, "start", f", on {', '.join(each['nodes'])}") for each in effect["start"]]
    return [
        (each["job"], verb, f"in {format_duration(round(each['in_seconds']))}{detail}")
        for each, verb, detail in moves
        if (each["job"], verb) not in listed
    ]


def print_plan(report: dict[str, Any], effect: dict[str, Any] | None = None) -> None:
    """Prints a plan. Given a dry run's `effect`, it prints only the moves, later ones included."""
    rows = [(e["job"], "evict", f"for {e['for']}: {e['cause']}") for e in report["evict"]]
    rows += [(s["job"], "start", f"on {_places(s)}") for s in report["start"]]
    if effect:
        rows += _later_moves(effect, {(job, verb) for job, verb, _ in rows})
    if not rows:
        line("No job would start or be evicted.")
    if not effect:
        rows += [(w["job"], "wait", w["message"]) for w in report["waiting"]]
    if rows:
        print_table(("JOB", "WOULD", "DETAIL"), rows, wrapped="DETAIL")
    if effect:
        return
    line()
    numbers = [
        (
            name,
            resource,
            *(amount(resource, queue[key][resource]) for key in _NUMBERS),
            f"{queue['share']:.2f}",
        )
        for name, queue in report["queues"].items()
        for resource in queue["ceiling"]
        if queue["allocated"][resource] or queue["deserved"][resource]
    ]
    headings = ("QUEUE", "RESOURCE", *map(str.upper, _NUMBERS), "SHARE")
    print_table(headings, numbers, elastic=("QUEUE",))
