"""The report's charts. Shapes are SVG that stretches, and words are HTML, so they stay legible."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import accumulate
from typing import NamedTuple

from dibs.model.text import printable

Label = Callable[[float], str]

_TICKS = 4


class Axis(NamedTuple):
    """A chart's time axis, in equal steps."""

    began: float
    span: float
    steps: int
    label: Label

    def step_of(self, moment: float) -> int:
        return min(self.steps - 1, int((moment - self.began) / self.span * self.steps))

    def means(self, stretches: Iterable[tuple[float, float, float]]) -> list[float]:
        """Returns each step's mean height, of stretches that have a start, an end and a height."""
        width = self.span / self.steps
        rises, partial = [0.0] * (self.steps + 1), [0.0] * self.steps
        for start, end, height in stretches:
            for moment, change in ((start, height), (end, -height)):
                step = self.step_of(moment)
                partial[step] += change * (step + 1 - (moment - self.began) / width)
                rises[step + 1] += change
        levels = zip(accumulate(rises), partial, strict=False)
        return [max(0.0, level + part) for level, part in levels]

    def sums(self, events: Iterable[tuple[float, float]]) -> list[float]:
        sums = [0.0] * self.steps
        for moment, amount in events:
            sums[self.step_of(moment)] += amount
        return sums


class Series(NamedTuple):
    name: str
    colour: str  # a class of the style sheet
    values: list[float]


def text(words: str) -> str:
    return escape(printable(words))


def round_up(value: float) -> float:
    """Returns a top for a chart, at least `value`, whose quarters are whole and round."""
    quarter = max(1.0, value / _TICKS)
    power = 10 ** math.floor(math.log10(quarter))
    steps = (1, 2, 3, 4, 5, 6, 8, 10) if power == 1 else (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
    return float(_TICKS * next(step * power for step in steps if step * power >= quarter))


def legend(series: Iterable[Series]) -> str:
    keys = (f'<li><i class="{each.colour}"></i>{text(each.name)}</li>' for each in series)
    return f'<ul class="legend">{"".join(keys)}</ul>'


def stacked(title: str, axis: Axis, series: Sequence[Series], top: float, tall: bool) -> str:
    shapes, floor = [], [0.0] * axis.steps
    for each in series:
        roof = [below + value for below, value in zip(floor, each.values, strict=True)]
        outline = [*_steps(roof, top), *reversed(_steps(floor, top))]
        shapes.append(
            f'<polygon class="{each.colour}" points="{" ".join(outline)}">'
            f"<title>{text(each.name)}</title></polygon>"
        )
        floor = roof
    parts = [n / _TICKS for n in range(_TICKS + 1)]
    heights = "".join(f"<span>{top * part:,.10g}</span>" for part in reversed(parts))
    times = "".join(f"<span>{axis.label(axis.began + axis.span * part)}</span>" for part in parts)
    return (
        f'<div class="{"chart tall" if tall else "chart"}"><div class="heights">{heights}</div>'
        f'<svg viewBox="0 0 {axis.steps} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="{text(title)}">{"".join(shapes)}</svg><div class="times">{times}</div></div>'
    )


def bar(value: float, most: float, colour: str, label: str) -> str:
    width = 100 * value / most if most else 0
    return (
        f'<div class="bar"><b>{label}</b>'
        f'<span><i class="{colour}" style="width:{width:.1f}%"></i></span></div>'
    )


def _steps(heights: list[float], top: float) -> list[str]:
    return [
        f"{x},{100 - 100 * height / top:.1f}"
        for step, height in enumerate(heights)
        for x in (step, step + 1)
    ]
