// A scatter plot. An axis is logarithmic where its numbers span orders of magnitude, and is a list where they are words.

import { h } from "../core/dom.js";
import { isNarrow } from "../core/screen.js";
import { percent } from "./basics.js";

const MARGIN = 0.05; // of an axis, left free at each end
const LOGARITHMIC_FROM = 50; // times the least value
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

const inset = (share) => MARGIN + share * (1 - 2 * MARGIN);
const everyNth = (items, most) => items.filter((_, index) => index % Math.ceil(items.length / most) === 0);

function label(value) {
  const size = Math.abs(value);
  const tidy = Number(value.toPrecision(12));
  return size && (size >= 1e6 || size < 1e-3) ? tidy.toExponential().replace("e+", "e") : String(tidy);
}

function roundSteps(least, most, count) {
  const rough = most / count - least / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.ceil(least / step);
  const steps = Array.from({ length: count + 1 }, (_, index) => (first + index) * step);
  return [...new Set(steps.filter((value) => value <= most + step / 1e6))];
}

/** `place` gives a value's share of the axis, and `ticks` are values with their labels. */
export function numberScale(values, mostTicks) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  // Halves, since the difference of the largest numbers is no number.
  const between = (value, from, to) => inset((value / 2 - from / 2) / (to / 2 - from / 2));
  if (!(most / 2 > least / 2)) return { place: () => 0.5, ticks: [[least, label(least)]] };
  const spread = [...new Set(values)].sort((a, b) => a - b);
  const median = spread[Math.floor((spread.length - 1) / 2)];
  if (least > 0 && most >= least * LOGARITHMIC_FROM && median < most / 4) {
    const [from, to] = [Math.log10(least), Math.log10(most)];
    const powers = Array.from({ length: Math.floor(to) - Math.ceil(from) + 1 }, (_, index) => Number(`1e${Math.ceil(from) + index}`));
    const marks = powers.length > 1 ? powers : [least, ...powers.filter((p) => p > 2 * least && p < most / 2), most];
    return {
      isLogarithmic: true,
      place: (value) => between(Math.log10(value), from, to),
      ticks: everyNth(marks, mostTicks).map((value) => [value, label(Number(value.toPrecision(3)))]),
    };
  }
  const ticks = roundSteps(least, most, mostTicks).map((value) => [value, label(value)]);
  return { place: (value) => between(value, least, most), ticks };
}

/** The scale of swept values, which are text even where they spell numbers. */
function valueScale(texts, mostTicks) {
  const distinct = [...new Set(texts)];
  if (!distinct.every((text) => NUMBER.test(text) && Number.isFinite(Number(text)))) {
    const places = new Map(distinct.map((text, index) => [text, (index + 0.5) / distinct.length]));
    return { place: (text) => places.get(text), ticks: everyNth(distinct, mostTicks).map((text) => [text, text]) };
  }
  const scale = numberScale(distinct.map(Number), mostTicks);
  const places = distinct.map((text) => scale.place(Number(text))).sort((a, b) => a - b);
  // The values that were tried make the best labels, if they have room.
  const haveRoom = places.every((place, index) => !index || place - places[index - 1] > 0.7 / mostTicks);
  const ticks = haveRoom ? distinct.map((text) => [text, text]) : scale.ticks;
  return { ...scale, place: (text) => scale.place(Number(text)), ticks };
}

/** Each point has a `key`, text `x`, a number `y`, a `fill`, a `title` and an `href`. */
export function scatter(points, xName, yName) {
  const mostTicks = isNarrow() ? 4 : 8;
  const across = valueScale(points.map(({ x }) => x), mostTicks);
  const up = numberScale(points.map(({ y }) => y), 8);
  const [left, top] = [(x) => percent(across.place(x), 1), (y) => percent(1 - up.place(y), 1)];
  const named = (name, scale) => (scale.isLogarithmic ? `${name} (log scale)` : name);
  const dot = ({ key, x, y, fill, title, href }) =>
    h("a", { key, href, tabindex: -1 }, h("circle.point", { cx: left(x), cy: top(y), r: points.length > 200 ? 3 : 5, style: { "--fill": fill } }, h("title", title)));
  const widest = Math.max(...up.ticks.map(([, text]) => text.length));
  return h(
    "figure.scatter",
    { role: "group", "aria-label": `${yName} against ${xName}, for ${points.length} jobs. The table has the figures.` },
    h("div.y-name", named(yName, up)),
    h("div.marks", { style: { width: `${widest}ch` } }, up.ticks.map(([y, text]) => h("span", { style: { top: top(y) } }, text))),
    h(
      "svg",
      { "aria-hidden": true },
      up.ticks.map(([y]) => h("line.grid", { x1: 0, x2: "100%", y1: top(y), y2: top(y) })),
      across.ticks.map(([x]) => h("line.grid", { x1: left(x), x2: left(x), y1: 0, y2: "100%" })),
      points.map(dot),
    ),
    h("div.axis", across.ticks.map(([x, text]) => h("span", { style: { left: left(x), "max-width": percent(1, Math.max(4, across.ticks.length)) } }, text))),
    h("div.x-name", named(xName, across)),
  );
}
