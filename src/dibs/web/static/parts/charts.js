// Charts. Across, they are laid out in percentages, so they fit any width with their text unscaled.

import { h } from "../core/dom.js";
import { clock, day } from "../core/format.js";
import { isNarrow } from "../core/screen.js";
import { percent } from "./basics.js";

const MINUTE = 60000;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080, 43200].map(
  (minutes) => minutes * MINUTE,
);

/** Round times on the viewer's clock, as [position, label]. */
export function timeTicks(from, to, most = isNarrow() ? 4 : 8) {
  const step = STEPS.find((each) => (to - from) / each <= most) ?? STEPS.at(-1);
  const offset = new Date(from).getTimezoneOffset() * MINUTE;
  const ticks = [];
  for (let time = Math.ceil((from - offset) / step) * step + offset; time <= to; time += step) {
    const share = (time - from) / (to - from);
    const label = step >= 1440 * MINUTE || clock(time) === "00:00" ? day(time) : clock(time);
    if (share > 0.04 && share < 0.96) ticks.push([percent(share, 1), label]);
  }
  return ticks;
}

export const axis = (ticks) =>
  h(
    "div.axis",
    { "aria-hidden": true },
    ticks.map(([left, label]) => h("span", { style: { left } }, label)),
  );

function plot(label, levels, ticks, marks) {
  const lines = levels
    .map((_, index) => percent(index, levels.length - 1))
    .map((y) => h("line.grid", { x1: 0, x2: "100%", y1: y, y2: y }));
  return h(
    "div.chart",
    h(
      "div.levels",
      { "aria-hidden": true },
      levels.map((level) => h("span", level)),
    ),
    h("svg", { role: "img", "aria-label": label }, lines, marks),
    axis(ticks),
  );
}

/** Each series has `points`, as [time, share of the full height], and a `fill`. */
export function lineChart(label, series, levels) {
  const times = series[0].points.map(([time]) => time);
  const [from, to] = [times[0], times.at(-1)];
  const marks = series.map(({ points, fill, area }) => {
    // A lone sample is drawn as a level line.
    const across =
      from === to
        ? [0, 100].map((x) => [x, points[0][1]])
        : points.map(([time, y]) => [((time - from) / (to - from)) * 100, y]);
    const path = across.map(([x, y]) => `${x.toFixed(2)},${(100 - Math.min(1, y) * 100).toFixed(2)}`).join(" ");
    return h(
      "g",
      { style: { "--fill": fill } },
      area && h("polygon.area", { points: `0,100 ${path} 100,100` }),
      h("polyline.curve", { points: path }),
    );
  });
  return plot(
    label,
    levels,
    from === to ? [] : timeTicks(from, to, 5),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, marks),
  );
}

/** Each series has a `name`, a `fill`, and `values`, one for each of the labels. */
export function stackedBars(label, labels, series, format) {
  const highest = Math.max(
    ...labels.map((_, index) => series.reduce((sum, { values }) => sum + values[index], 0)),
    0.04,
  );
  const unit = 10 ** Math.floor(Math.log10(highest / 4));
  const top = 4 * unit * [1, 2, 3, 4, 5, 8, 10].find((factor) => 4 * unit * factor >= highest * 0.9999);
  const bars = labels.map((text, index) => {
    let below = 0;
    return series
      .filter(({ values }) => values[index] > 0)
      .map(({ name, fill, values }) => {
        below += values[index];
        const box = {
          x: percent(index + 0.12, labels.length),
          width: percent(0.76, labels.length),
          y: percent(top - below, top),
          height: percent(values[index], top),
        };
        return h(
          "rect.column",
          { ...box, style: { "--fill": fill } },
          h("title", `${text}, ${name}: ${format(values[index])}`),
        );
      });
  });
  const every = Math.ceil(labels.length / (isNarrow() ? 4 : 10));
  const ticks = labels
    .map((text, index) => [percent(index + 0.5, labels.length), text])
    .filter((_, index) => index % every === Math.floor(every / 2));
  return plot(
    label,
    [4, 3, 2, 1, 0].map((quarter) => format((top * quarter) / 4)),
    ticks,
    bars,
  );
}
