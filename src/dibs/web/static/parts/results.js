// A sweep's values and results, as a table that sorts and as a plot; and one job's result.

import { DASHBOARD, download, segment, withQuery } from "../core/api.js";
import { h, remembered } from "../core/dom.js";
import { capital, duration, number, plural } from "../core/format.js";
import { go, linkWith } from "../core/route.js";
import { button, card, colour, facts, legend, legendItem, muted, swatch } from "./basics.js";
import { idLink, statusBadge } from "./job-words.js";
import { scatter } from "./scatter.js";
import { toast } from "./toast.js";

const ROWS = 15;

const pageIn = (query) => Math.max(1, Number.parseInt(query.results, 10) || 1);
// Sorting and paging a table are no steps of one's way, and must not move the page.
const set = (changes) => go(linkWith(changes), { replace: true });

/** Where the results come from. `row` is the sweep's, once that is known. */
export function resultsPath(row, query) {
  if (!row || row.job.redacted || row.group.group_id !== query.group) return null;
  const { sort, cause, x, y, colour: by } = query;
  const page = { limit: ROWS, offset: (pageIn(query) - 1) * ROWS };
  return withQuery(`${DASHBOARD}/groups/${segment(query.group)}/results`, { sort, cause, x, y, colour: by, ...page });
}

function sortable(name, title, query, kind) {
  const direction = { [name]: "ascending", [`-${name}`]: "descending" };
  const now = Object.hasOwn(direction, query.sort) ? direction[query.sort] : null;
  const sort = () => set({ sort: now === "ascending" ? `-${name}` : name, results: null });
  // A second click is meant here: it turns the order round.
  return h("th", { key: name, class: kind, "aria-sort": now }, h("button.sorter", { type: "button", onclick: sort }, title));
}

function resultsTable({ columns, rows }, query) {
  const kindOf = (column, index) =>
    [column.is_numeric && "number", column.kind !== columns[index - 1]?.kind && "first"].filter(Boolean).join(" ");
  const head = h(
    "tr",
    h("th", "Job"),
    sortable("status", "Status", query),
    columns.map((column, index) => sortable(column.name, column.name, query, kindOf(column, index))),
    sortable("duration_seconds", "Ran", query, "number first"),
    h("th", "Note"),
  );
  const line = (row) =>
    h(
      "tr",
      { key: row.job_id },
      h("td", idLink(row.job_id)),
      h("td", statusBadge(row)),
      columns.map((column, index) => h("td.cell", { class: kindOf(column, index), title: row.cells[index] }, row.cells[index] ?? muted("–"))),
      h("td.number.first", row.duration_seconds != null && duration(row.duration_seconds)),
      h(
        "td.remark",
        row.error_line && h("div.error-line", { title: row.error_line }, row.error_line),
        row.result_error && h("div.muted", { title: row.result_error }, `Result: ${row.result_error}`),
      ),
    );
  return h(
    "div.results",
    { tabindex: 0, role: "region", "aria-label": "Values and results" },
    h("table", h("thead", head), h("tbody", rows.map(line))),
  );
}

function steps({ total, rows }, query) {
  const [page, first] = [pageIn(query), (pageIn(query) - 1) * ROWS];
  const step = (text, to, possible) => button(text, () => set({ results: to > 1 ? to : null }), { disabled: !possible });
  return (
    (total > ROWS || page > 1) &&
    h(
      "div.pager",
      step("Earlier rows", Math.min(page - 1, Math.ceil(total / ROWS)), page > 1),
      rows.length > 0 && muted(`${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`),
      step("Later rows", page + 1, first + ROWS < total),
    )
  );
}

function chooser(name, text, current, choices) {
  const onchange = ({ target }) => set({ [name]: target.value });
  const options = choices.map((value) => h("option", { key: value, value }, value));
  return choices.length > 0 && h("label.chooser", text, h("select", { "aria-label": text, value: current, onchange }, options));
}

const plotCard = remembered((plot) => {
  const groups = plot.colour ? [...new Set(plot.points.map(({ values }) => values[plot.colour]))] : [];
  const points = plot.points.map(({ job_id: id, values, y }) => ({
    key: id,
    x: values[plot.x],
    y,
    fill: colour(Math.max(0, groups.indexOf(values[plot.colour]))),
    title: `${Object.entries(values).map((pair) => pair.join("=")).join(", ")}: ${plot.y} ${y}`,
    href: `#/jobs/${id}`,
  }));
  const thinned = points.length < plot.total;
  return card(
    "Plot",
    [
      chooser("y", "Result", plot.y, plot.y_choices),
      chooser("x", "Against", plot.x, plot.x_choices),
      chooser("colour", "Colour by", plot.colour, plot.colour_choices),
    ],
    scatter(points, plot.x, plot.y),
    groups.length > 0 && legend(groups.map((value, index) => legendItem(swatch(colour(index)), `${plot.colour}=${value}`))),
    thinned && h("p.aside", `${number(points.length)} of ${number(plot.total)} completed jobs: the lowest, the highest, and a sample of the rest.`),
  );
});

export function resultCards(results, query) {
  if (!results || !(results.has_results || query.cause)) return null;
  const path = withQuery(`/api/v1/groups/${segment(query.group)}/table`, { sort: query.sort, cause: query.cause });
  const save = () => download(path, `${query.group}.csv`).catch((error) => toast(error.message, { failed: true }));
  const all = query.cause && h("a", { href: linkWith({ cause: null, results: null }) }, "Show every job");
  return [
    card(
      query.cause ? `${plural(results.total, "job")} with this cause` : "Results",
      [all, button("Download CSV", save)],
      resultsTable(results, query),
      steps(results, query),
      results.bad_results > 0 && h("p.aside", `${plural(results.bad_results, "job")} wrote a bad result. The last column says what was wrong.`),
      results.hidden_columns > 0 && h("p.aside", `The CSV has ${plural(results.hidden_columns, "more column")}.`),
    ),
    !query.cause && results.plot && plotCard(results.plot),
  ];
}

/** `pairs` are the keys of the job's result, each with its value as text. */
export function resultCard(job, pairs) {
  if (!job.result && !job.result_error) return null;
  return card(
    "Result",
    null,
    job.result_error && h("p.note.warning", capital(job.result_error)),
    h("div.result", facts(pairs.map(([key, text]) => [key, h("code", text)]))),
  );
}
