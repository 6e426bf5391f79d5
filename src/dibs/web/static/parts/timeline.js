// Who ran on which GPU, with evictions marked.

import { h, remembered } from "../core/dom.js";
import { duration, moment, number, plural, stretches } from "../core/format.js";
import { empty, legend, legendItem, muted, percent, queueColour, swatch } from "./basics.js";
import { axis, timeTicks } from "./charts.js";
import { cardsOf } from "./job-words.js";

const LEAST_SECONDS = 120;
const THINNEST = 1 / 500; // of the whole width

const queueItem = (name) => legendItem(swatch(queueColour(name)), name);

export const timeline = remembered(draw);

function draw({ since: asked, until, nodes, runs, left_out: leftOut }) {
  if (!runs.length) return empty("No job held a GPU in this time. Once one does, it shows here.");
  // On a young server, what there is fills the width.
  const since = Math.max(asked, Math.min(until - LEAST_SECONDS, ...runs.map((run) => run.started_at)));
  const [ticks, thinnest] = [timeTicks(since * 1000, until * 1000), (until - since) * THINNEST];
  const lanes = Object.values(nodes).flat().length;
  const height = lanes > 128 ? 5 : lanes > 16 ? 7 : 20;
  const onNodes = new Map(Object.keys(nodes).map((name) => [name, []]));
  for (const run of runs) for (const [name, gpus] of run.seats) onNodes.get(name).push([run, gpus]);

  function block(name, indices) {
    const x = (seconds) => percent(seconds - since, until - since);
    const offsets = offsetsOf(onNodes.get(name), until);
    const marks = onNodes.get(name).map((seat) => {
      const [run, gpus] = seat;
      const end = run.ended_at ?? until;
      const start = Math.max(since, Math.min(run.started_at, end - thinnest));
      const width = percent(end - start, until - since);
      const bands = stretches(gpus.map((gpu) => indices.indexOf(gpu))).map(([first, last]) => ({
        y: (first + (offsets.get(seat) ?? 0)) * height,
        height: Math.max(1, (last - first + run.gpu_fraction) * height - 1),
      }));
      return h(
        run.readable ? "a" : "g",
        {
          key: run.job_id ? `${run.job_id} ${run.attempt}` : `${run.started_at} ${gpus} ${offsets.get(seat)}`,
          href: run.readable ? `#/jobs/${run.job_id}` : null,
          tabindex: run.readable ? -1 : null,
        },
        h("title", describe(run, gpus, end)),
        bands.map((band) =>
          h("rect.run", { x: x(start), width, ...band, rx: 2, style: { "--fill": queueColour(run.queue) } }),
        ),
        run.evicted && bands.map((band) => h("rect.eviction", { x: x(end), width: 4, ...band })),
      );
    });
    const lines = ticks.map(([left]) => h("line.grid", { x1: left, x2: left, y1: 0, y2: "100%" }));
    const numbers =
      height >= 20 &&
      h(
        "span.lanes",
        { "aria-hidden": true },
        indices.map((index) => h("span", index)),
      );
    const svg = h("svg", { height: indices.length * height, "aria-hidden": true }, lines, marks);
    return h("div.track", { key: name }, h("div.name", h("strong", { title: name }, name), numbers), svg);
  }

  const names = Object.keys(nodes).sort(new Intl.Collator("en", { numeric: true }).compare);
  const evictions = runs.filter((run) => run.evicted);
  return [
    h(
      "div.timeline",
      names.map((name) => block(name, nodes[name])),
      axis(ticks),
    ),
    legend(
      [...new Set(runs.map((run) => run.queue).filter(Boolean))].sort().map(queueItem),
      runs.some((run) => !run.job_id) && legendItem(swatch(queueColour(null)), "someone else's job"),
      evictions.length > 0 && legendItem(h("span.swatch.eviction"), "evicted"),
      leftOut > 0 && legendItem(muted(`The ${number(leftOut)} shortest runs are left out.`)),
    ),
    evictions.length > 0 &&
      h("details.evictions", h("summary", plural(evictions.length, "eviction")), h("ul", evictions.map(eviction))),
  ];
}

/** Places each run with a part of a card within that card's lane, clear of those that ran beside it. */
function offsetsOf(seats, until) {
  const [offsets, onCards] = [new Map(), new Map()];
  const parts = seats.filter(([run]) => run.gpu_fraction < 1);
  for (const seat of parts.toSorted(([a], [b]) => a.started_at - b.started_at)) {
    const [run, [card]] = seat;
    const beside = (onCards.get(card) ?? []).filter((other) => other.end > run.started_at);
    let top = 0;
    for (const other of beside.toSorted((a, b) => a.top - b.top))
      if (other.top + 1e-9 < top + run.gpu_fraction) top = Math.max(top, other.bottom);
    // Where the free part lies in pieces, the run overlaps another rather than the next card's lane.
    top = Math.min(top, 1 - run.gpu_fraction);
    onCards.set(card, [...beside, { top, bottom: top + run.gpu_fraction, end: run.ended_at ?? until }]);
    offsets.set(seat, top);
  }
  return offsets;
}

function describe(run, gpus, end) {
  const ending = run.evicted ? ", then evicted" : run.ended_at ? "" : " so far";
  const time = `From ${moment(run.started_at * 1000)}, for ${duration(end - run.started_at)}${ending}`;
  const whose = run.user ? `${run.user}, queue ${run.queue}, ` : "";
  return `${run.title}\n${whose}${cardsOf(gpus, run.gpu_fraction)}\n${time}`;
}

function eviction(run) {
  const name = run.readable ? h("a", { href: `#/jobs/${run.job_id}` }, run.title) : run.title;
  return h(
    "li",
    name,
    muted(
      run.user && ` of ${run.user}, queue ${run.queue},`,
      ` at ${moment(run.ended_at * 1000)}, after ${duration(run.ended_at - run.started_at)}`,
    ),
  );
}
