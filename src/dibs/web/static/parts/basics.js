// The small pieces that every page is made of.

import { h } from "../core/dom.js";
import { linkWith } from "../core/route.js";
import { viewer } from "../core/session.js";

const COLOURS = 8;

export const colour = (index) => (index < 0 ? "var(--faint)" : `var(--colour-${index % COLOURS})`);
/** A queue's colour, which is the same on every page, and stays when other queues come and go. */
export const queueColour = (name) => colour(Object.hasOwn(viewer.queue_colours, name) ? viewer.queue_colours[name] : -1);
export const percent = (part, whole) => `${whole ? Math.min(100, Math.max(0, (part / whole) * 100)).toFixed(2) : 0}%`;

/** The second half of a double click would act again, or on the row that has moved up meanwhile. */
export const isSecondClick = (event) => event.detail > 1;

export function button(label, act, { kind, ...props } = {}) {
  const onclick = (event) => void (isSecondClick(event) || act(event));
  return h("button", { type: "button", class: kind, onclick, ...props }, label);
}

export function heading(title, ...tools) {
  return h("div.heading", h("h1", title), h("div.tools", tools));
}

export function card(title, tools, ...content) {
  return h("section.card", h("header", h("h2", title), h("div.tools", tools)), content);
}

export function empty(text, ...next) {
  return h("div.empty", h("p", text), next);
}

export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const muted = (...text) => h("span.muted", text);
export const swatch = (fill) => h("span.swatch", { style: { "--fill": fill } });
export const queueName = (name) => h("span.queue", swatch(queueColour(name)), name);
export const legend = (...items) =>
  h(
    "ul.legend",
    items
      .flat()
      .filter(Boolean)
      .map((item) => h("li", item.parts)),
  );
export const legendItem = (...parts) => ({ parts });

/** Links that set one value of the query. `options` maps values to labels. */
export function choice(label, name, current, options, alsoSet = {}) {
  return h(
    "nav.choice",
    { "aria-label": label },
    Object.entries(options).map(([value, text]) =>
      h(
        "a",
        { href: linkWith({ ...alsoSet, [name]: value }), "aria-current": value === current ? "true" : null },
        text,
      ),
    ),
  );
}

/** Columns are [title, cell(row), class]. On a phone, each row becomes a block. */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([title, , kind]) => h("th", { class: kind }, title || h("span.unseen", "Actions")));
  const cells = (row) => shown.map(([title, cell, kind]) => h("td", { class: kind, "data-label": title }, cell(row)));
  return h(
    "table.stacks",
    h("thead", h("tr", head)),
    h(
      "tbody",
      rows.map((row, index) => h("tr", { key: keyOf?.(row) ?? index }, cells(row))),
    ),
  );
}

export function facts(pairs) {
  const stated = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== "" && pair[1] !== false);
  return h(
    "dl.facts",
    stated.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

export function pager(page, more, labels = ["Previous", "Next"]) {
  const to = (number, label) => h("a.button", { href: linkWith({ page: number > 1 ? number : null }) }, label);
  return (
    (page > 1 || more) &&
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      page > 1 && to(page - 1, labels[0]),
      muted(`Page ${page}`),
      more && to(page + 1, labels[1]),
    )
  );
}

export const pageOf = (route) => Math.max(1, Number.parseInt(route.query.page, 10) || 1);
