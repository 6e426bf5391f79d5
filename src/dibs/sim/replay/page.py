"""A replay as one HTML page, which has no script and fetches nothing."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.resources import files

from dibs.model.text import listing
from dibs.model.units import format_duration
from dibs.sim.replay import charts
from dibs.sim.replay.charts import Axis, Series, text
from dibs.sim.replay.engine import ReplayAttempt
from dibs.sim.replay.summary import Figures, ReplayRun

_COLOURS = 8
_FINE_STEPS, _COARSE_STEPS = 240, 60
_FIRST_DATE = 1e8  # smaller times count from the start of a trace, not from 1970
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_MEASURES: dict[str, tuple[str, charts.Label]] = {
    "mean_wait_seconds": ("Mean wait", format_duration),
    "p95_wait_seconds": ("95% waited at most", format_duration),
    "gpu_utilization": ("GPU use", "{:.1%}".format),
    "evictions": ("Evictions", "{:,}".format),
    "lost_gpu_hours": ("GPU-hours lost", "{:,.1f}".format),
    "rejected": ("Rejected", "{:,}".format),
}
_WAITS = ("mean_wait_seconds", "p95_wait_seconds")
_RUN_COLOURS = ("first", "second")


def write_page(title: str, runs: list[ReplayRun], checkpoint_every: float, notes: list[str]) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    first, span = runs[0].summary, max(run.summary.span_seconds for run in runs)
    axis = _axis(runs[0].began, span or 1.0)
    losing = (
        f"goes back to a checkpoint made every {format_duration(checkpoint_every)}"
        if checkpoint_every
        else "loses nothing"
    )
    names = [Series(r.summary.name, c, []) for r, c in zip(runs, _RUN_COLOURS, strict=False)]
    legend = charts.legend(names)
    remarks = "".join(f"<li>{text(note)}</li>" for note in notes)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dibs replay: {text(title)}</title><style>{style}</style></head>
<body><main>
<header><p class="brand">dibs replay</p><h1>{text(title)}</h1>
<p>{first.jobs:,} jobs on {first.gpus:,} GPUs, over {format_duration(span)}.
An evicted job {losing}.</p>{legend}</header>
{"".join(_rejections(runs))}
<dl class="tiles">{"".join(_tiles(runs))}</dl>
{f'<ul class="notes">{remarks}</ul>' if notes else ""}
<section><h2>Waits per team</h2>
<p>From submission to end, less the job's own duration. So lost work counts as waiting.</p>
{_table(runs, "mean_wait_seconds", "p95_wait_seconds", "gpu_utilization")}{legend}</section>
{"".join(_over_time(runs, axis))}
<section><h2>Evictions and lost work per team</h2>
<p>What borrowing cost those who borrowed.</p>
{_table(runs, "evictions", "lost_gpu_hours", "rejected")}{legend}</section>
</main></body></html>
"""


def _axis(began: float, span: float) -> Axis:
    def label(moment: float) -> str:
        if began < _FIRST_DATE or began + span > _FIRST_DATE * 1000:
            return format_duration(moment - began)
        form = "%b %d, %Y" if span > 300 * 86400 else "%b %d" if span > 5 * 86400 else "%b %d %H:%M"
        return datetime.fromtimestamp(moment, UTC).strftime(form)

    return Axis(began, span, _FINE_STEPS, label)


def _written(figures: Figures | None, key: str) -> str:
    value = getattr(figures, key, None)
    return "-" if value is None else _MEASURES[key][1](value)


def _rejections(runs: list[ReplayRun]) -> Iterator[str]:
    """Warns of each run that rejects jobs, whose waits look the shorter for it."""
    for summary in (run.summary for run in runs if run.summary.rejected):
        queues = sorted(summary.queues.items(), key=lambda each: -each[1].rejected)
        shares = [f"{q.rejected:,} of {name}'s {q.jobs:,}" for name, q in queues if q.rejected]
        yield (
            f'<p class="notes rejects"><strong>{text(summary.name)} rejects {summary.rejected:,} '
            f"of {summary.jobs:,} jobs</strong> ({text(listing(shares))}). Its waits leave those "
            "out, and the rest meet less competition, so a shorter wait is not a better one.</p>"
        )


def _cell(figures: Figures | None, key: str, most: float, colour: str) -> str:
    """Returns a figure with its bar. A wait that leaves out rejected jobs says so instead."""
    if figures and figures.rejected and key in _WAITS:
        return (
            f'<div class="bar"><b>{_written(figures, key)}</b><em><i class="{colour}"></i>'
            f"{figures.rejected:,} of {figures.jobs:,} rejected</em></div>"
        )
    return charts.bar(getattr(figures, key, 0) or 0, most, colour, _written(figures, key))


def _tiles(runs: list[ReplayRun]) -> Iterator[str]:
    marks = [f"<i class={colour}></i>" for colour in _RUN_COLOURS] if len(runs) > 1 else [""]
    for key, (name, _) in _MEASURES.items():
        pairs = zip(runs, marks, strict=True)
        values = []
        for run, mark in pairs:
            values.append(f"<dd>{mark}{_written(run.summary, key)}</dd>")
            if run.summary.rejected and key in _WAITS:
                values.append(f'<dd class="partial">without {run.summary.rejected:,} rejected</dd>')
        yield f"<div><dt>{name}</dt>{''.join(values)}</div>"


def _table(runs: list[ReplayRun], *keys: str) -> str:
    everyone = [figures for run in runs for figures in run.summary.queues.values()]
    most = {key: max(getattr(figures, key) or 0 for figures in everyone) for key in keys}
    rows = []
    for queue in sorted({queue for run in runs for queue in run.summary.queues}):
        figures = [run.summary.queues.get(queue) for run in runs]
        cells = (
            "".join(
                _cell(each, key, most[key], colour)
                for each, colour in zip(figures, _RUN_COLOURS, strict=False)
            )
            for key in keys
        )
        jobs = max(each.jobs for each in figures if each)
        rows.append(
            f'<tr><th scope="row">{text(queue)}</th><td class="count">{jobs:,}</td>'
            f"<td>{'</td><td>'.join(cells)}</td></tr>"
        )
    headings = "".join(f"<th>{_MEASURES[key][0]}</th>" for key in keys)
    return (
        '<div class="scrolls" tabindex="0"><table><thead><tr><th>Queue</th>'
        f'<th class="count">Jobs</th>{headings}</tr></thead><tbody>{"".join(rows)}</tbody>'
        "</table></div>"
    )


def _over_time(runs: list[ReplayRun], axis: Axis) -> Iterator[str]:
    coarse = axis._replace(steps=_COARSE_STEPS)
    each_bar = format_duration(coarse.span / coarse.steps)
    groups = _groups(runs)

    def by_queue(measure: Callable[[list[ReplayAttempt]], list[float]]) -> list[list[Series]]:
        return [[Series(*key, measure(some)) for key, some in run.items()] for run in groups]

    use = by_queue(lambda some: axis.means((s.start, s.end, s.gpus) for s in some))
    lost = by_queue(lambda some: coarse.sums((s.end, s.gpus * s.lost / 3600) for s in some))
    evicted = by_queue(lambda some: coarse.sums((s.end, s.evicted) for s in some))
    waiting = by_queue(lambda some: axis.means((s.queued, s.start, s.gpus) for s in some))
    gpus = runs[0].summary.gpus
    yield _section("GPU use over time", f"GPUs held, of {gpus:,}.", runs, axis, use, gpus)
    yield _section("Waiting over time", "GPUs that waiting jobs asked for.", runs, axis, waiting)
    meaning = f"In each {each_bar}, by the victim's queue."
    yield _section("Evictions", meaning, runs, coarse, evicted)
    yield _section("Lost work", f"GPU-hours lost in each {each_bar}.", runs, coarse, lost)


def _groups(runs: list[ReplayRun]) -> list[dict[tuple[str, str], list[ReplayAttempt]]]:
    """Returns each run's attempts by queue name and colour. The smallest queues share one."""
    hours = {name: each.gpu_hours for run in runs for name, each in run.summary.queues.items()}
    ranked = sorted(hours, key=lambda name: -hours[name])[:_COLOURS]
    keys = {name: (name, f"c{n}") for n, name in enumerate(ranked)}
    rest = f"{len(hours) - len(ranked)} more", "rest"
    groups = []
    for run in runs:
        group: dict[tuple[str, str], list[ReplayAttempt]] = {key: [] for key in keys.values()}
        for attempt in run.result.attempts:
            group.setdefault(keys.get(attempt.job.queue, rest), []).append(attempt)
        groups.append(group)
    return groups


def _section(
    title: str,
    meaning: str,
    runs: list[ReplayRun],
    axis: Axis,
    series: list[list[Series]],
    top: int = 0,
) -> str:
    """Returns a section with a chart for each run, all on one scale."""
    totals = [sum(step) for some in series for step in zip(*(s.values for s in some), strict=True)]
    if (peak := max(totals, default=0.0)) < 1e-9:
        return f'<section><h2>{title}</h2><p class="none">None in this replay.</p></section>'
    longest = max(series, key=len)
    figures = (
        f"<figure>{f'<figcaption>{text(run.summary.name)}</figcaption>' if len(runs) > 1 else ''}"
        f"{charts.stacked(title, axis, some, top or charts.round_up(peak), bool(top))}</figure>"
        for run, some in zip(runs, series, strict=True)
    )
    return (
        f'<section><h2>{title}</h2><p>{meaning}</p><div class="runs">{"".join(figures)}</div>'
        f"{charts.legend(longest)}</section>"
    )
