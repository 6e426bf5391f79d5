import { withQuery } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { moment } from "../../core/format.js";
import { link, linkWith } from "../../core/route.js";
import { card, empty, muted, pageOf, pager, table } from "../../parts/basics.js";
import { written } from "./setting-words.js";
import { adminPage } from "./tabs.js";

const ROWS = 50;

export const title = () => "Audit";

// One more than a page says whether there is another.
export function sources(route) {
  const { actor, action } = route.query;
  return { trail: withQuery("/api/v1/audit", { actor, action, limit: ROWS + 1, offset: (pageOf(route) - 1) * ROWS }) };
}

function target(entry) {
  const [, kind, id] = /^(job|group) (g?[0-9a-f]{8})$/.exec(entry.target) ?? [];
  if (!id || /delete|purge/.test(entry.action)) return entry.target;
  return [`${kind} `, h("a.id", { href: kind === "job" ? `#/jobs/${id}` : link("/jobs", { group: id }) }, id)];
}

/** The first release recorded a setting's values as bare numbers. */
function detail({ action, target: name, detail: text }) {
  const side = (value) => (action === "setting.set" && /^-?[\d.]+$/.test(value) ? written(name, Number(value)) : value);
  return text.split(" -> ").map(side).join(" → ");
}

export function view({ trail: { entries } }, route) {
  const narrow = (name) => (entry) => h("a", { href: linkWith({ [name]: entry[name], page: null }) }, entry[name]);
  const columns = [
    ["When", (entry) => moment(entry.at), "tight"],
    ["Who", narrow("actor")],
    ["Did", narrow("action")],
    ["To", target],
    ["Detail", detail],
  ];
  const narrowed = [route.query.actor, route.query.action].filter(Boolean).join(", ");
  const tools = narrowed && [muted(`Only ${narrowed}`), h("a.button", { href: link(route.path) }, "Show all")];
  const content = entries.length
    ? table(columns, entries.slice(0, ROWS))
    : empty("Nothing is recorded yet. Changes to limits, queues, users and jobs show here.");
  return adminPage(
    "Audit",
    card("Who changed what", tools, content),
    pager(pageOf(route), entries.length > ROWS, ["Newer", "Older"]),
  );
}
