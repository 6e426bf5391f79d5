import { DASHBOARD, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, duration, moment, number, plural, secondsSince } from "../core/format.js";
import { go, link, linkWith } from "../core/route.js";
import { redraw } from "../core/screen.js";
import { viewer } from "../core/session.js";
import { button, choice, empty, heading, muted, pageOf, pager, queueName } from "../parts/basics.js";
import { causeLines, causesCard } from "../parts/causes.js";
import { submitButton } from "../parts/frame.js";
import { actionButtons, bulkButtons, idOf, nameOf } from "../parts/job-actions.js";
import {
  STATUS_WORDS,
  gpusAsked,
  jobLink,
  numberOf,
  progress,
  retriedAs,
  sizeOf,
  standing,
  statusBadge,
  sweepBadge,
  sweepValues,
} from "../parts/job-words.js";
import { resultCards, resultsPath } from "../parts/results.js";

const ROWS = 50;
const MEMBERS = 12; // that a sweep shows when it is opened in place
const TYPING_PAUSE = 200;
const IN_ROW = ["approve", "retry", "release", "hold", "cancel"];
const PERIODS = {
  "": "Any time",
  "12h": "Ended within 12h",
  "24h": "Ended within 24h",
  "3d": "Ended within 3d",
  "7d": "Ended within 7d",
};

const [chosen, opened] = [new Set(), new Set()];
let [typed, typing] = [null, null]; // what is in the search box, until it is in the address

const filterOf = ({ query: { q, status, queue, user, since, group } }) => ({ q, status, queue, user, since, group });

function toggle(set, id) {
  if (!set.delete(id)) set.add(id);
  redraw();
}

export const title = () => "Jobs";

export function enter() {
  chosen.clear();
  typed = null;
}

export function sources(route, { list }) {
  const [filter, path] = [filterOf(route), `${DASHBOARD}/jobs`];
  const members = [...opened].map((group) => [group, withQuery(path, { ...filter, group, limit: MEMBERS })]);
  return {
    list: withQuery(path, { ...filter, limit: ROWS, offset: (pageOf(route) - 1) * ROWS }),
    results: resultsPath(list?.sweep, route.query),
    ...Object.fromEntries(members),
  };
}

function filters(filter, counts) {
  if (typed === (filter.q ?? "")) typed = null;
  const set = (changes, how) => go(linkWith({ ...changes, page: null }), how);
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typed = target.value;
    typing = setTimeout(() => target.isConnected && set({ q: target.value }, { replace: true }), TYPING_PAUSE);
  };
  const select = (name, label, options) =>
    h(
      "select",
      { "aria-label": label, value: filter[name] ?? "", onchange: ({ target }) => set({ [name]: target.value }) },
      [...new Map([["", ""], [filter[name] ?? "", filter[name]], ...options])].map(([value, text]) =>
        h("option", { key: value, value }, text),
      ),
    );
  const statuses = Object.entries(STATUS_WORDS).filter(
    ([status]) => status !== "blocked" || counts.blocked || filter.status === status,
  );
  const tally = (text, count) => [text, "running" in counts && h("span.tally", number(count))];
  const labels = [
    ["", tally("All", sizeOf({ counts }))],
    ...statuses.map(([status, text]) => [status, tally(text, counts[status])]),
  ];
  return h(
    "div.filters",
    { key: "filters" },
    h(
      "div.row",
      { role: "search" },
      h("input", {
        type: "search",
        placeholder: "Search names, values, errors and ids",
        "aria-label": "Search",
        value: typed ?? filter.q,
        oninput,
      }),
      select("queue", "Queue", [["", "All queues"], ...viewer.queues.map((name) => [name, name])]),
      viewer.team_mode &&
        select("user", "User", [
          ["", "Everyone"],
          [viewer.me.name, "Mine"],
        ]),
      select("since", "Time", Object.entries(PERIODS)),
    ),
    choice("Status", "status", filter.status ?? "", Object.fromEntries(labels), { page: null }),
  );
}

function timing(job) {
  if (job.status === "running") return [duration(job.duration_seconds), muted(`since ${moment(job.started_at)}`)];
  if (!job.is_terminal)
    return [
      muted(job.position > 0 && `No. ${number(job.position)}`),
      muted(`for ${duration(secondsSince(job.queued_at), 1)}`),
    ];
  return [job.duration_seconds != null && duration(job.duration_seconds), muted(ago(job.completed_at))];
}

function tick(label, checked, onchange) {
  return h("input", { type: "checkbox", "aria-label": label, checked, onchange });
}

function tableRow(row, member) {
  const [{ job, group }, id] = [row, idOf(row)];
  const opener =
    group && button(group.name, () => toggle(opened, id), { kind: "title opener", "aria-expanded": opened.has(id) });
  const values = !group && sweepValues(job).map((text) => h("span.value", text));
  return h(
    "tr",
    { key: id, class: [member && "member", chosen.has(id) && "chosen"].filter(Boolean).join(" ") },
    h("td.tick", row.actions.length > 0 && tick(`Select ${nameOf(row)}`, chosen.has(id), () => toggle(chosen, id))),
    h(
      "td.what",
      opener || jobLink(job),
      h(
        "div.sub",
        group ? h("a.id", { href: link("/jobs", { group: id }) }, id) : h("span.id", id),
        numberOf(group ?? job),
        viewer.team_mode && h("a", { href: linkWith({ user: job.user, page: null }) }, job.user),
        group && h("span", plural(group.size, "job")),
        values,
      ),
    ),
    h("td.status", group ? sweepBadge(group) : statusBadge(job)),
    h(
      "td.standing",
      group ? [progress(group), group.foremost.waiting && h("div", standing(group.foremost))] : standing(job),
      group && causeLines(group),
      !group && row.retry && h("div.retried", retriedAs(row.retry)),
    ),
    h("td.where", queueName(job.queue), muted(gpusAsked(job))),
    h("td.when", group ? muted(`sent ${ago(job.queued_at)}`) : timing(job)),
    h("td.actions", h("div.tools", actionButtons(row, IN_ROW))),
  );
}

function rowWithMembers(row, members, filter) {
  if (!row.group || !members) return tableRow(row);
  const all = h("a", { href: link("/jobs", { ...filter, group: idOf(row) }) }, "Show all of its jobs");
  return [
    tableRow(row),
    members.rows.map((each) => tableRow(each, true)),
    members.more && h("tr.member.rest", { key: `${idOf(row)}+` }, h("td", { colspan: 7 }, all)),
  ];
}

function nothing(filter) {
  if (Object.values(filter).some(Boolean))
    return empty("No job matches.", h("a", { href: "#/jobs" }, "Clear the search and the filters"));
  return empty(
    viewer.sees_all_jobs ? "No jobs yet." : "No jobs of yours yet. Someone else's job does not show here.",
    viewer.may_submit &&
      h("p", "Submit one here, or in a terminal: ", h("code", "dibs submit --gpus 1 -- python train.py")),
  );
}

function sweepCard(row) {
  const tools = h("div.tools", actionButtons(row));
  return h(
    "section.card.sweep",
    h("header", h("h2", row.group.name, " ", h("span.id", idOf(row)), " ", numberOf(row.group)), tools),
    progress(row.group),
    row.question && h("p.aside", `Awaiting approval: ${row.question.summary}`),
  );
}

export const controls = (route) => [heading("Jobs", submitButton()), filters(filterOf(route), {})];

export function view({ list, results, ...members }, route) {
  const filter = filterOf(route);
  for (const id of opened) if (!list.rows.some((row) => idOf(row) === id)) opened.delete(id);
  const selectable = list.rows.filter((row) => row.actions.length);
  const selected = [...selectable, ...[...opened].flatMap((id) => members[id]?.rows ?? [])].filter((row) =>
    chosen.has(idOf(row)),
  );
  const allChosen = selectable.length > 0 && selectable.every((row) => chosen.has(idOf(row)));
  const choose = (rows) => {
    chosen.clear();
    rows.forEach((row) => chosen.add(idOf(row)));
    redraw();
  };
  const head = h(
    "tr",
    h(
      "th.tick",
      selectable.length
        ? tick("Select all on this page", allChosen, () => choose(allChosen ? [] : selectable))
        : h("span.unseen", "Select"),
    ),
    ["Job", "Status", "Details", "Queue", "Time", h("span.unseen", "Actions")].map((text) => h("th", text)),
  );
  const rows = list.rows.map((row) => rowWithMembers(row, opened.has(idOf(row)) && members[idOf(row)], filter));
  return [
    heading(filter.group ? [h("a", { href: "#/jobs" }, "Jobs"), muted(" / "), "Sweep"] : "Jobs", submitButton()),
    list.sweep && [sweepCard(list.sweep), causesCard(list.sweep), resultCards(results, route.query)],
    filters(filter, list.counts),
    h(
      "div.card.flush",
      rows.length
        ? h("table.jobs", h("thead", head), h("tbody", rows))
        : nothing({ ...filter, page: route.query.page }),
    ),
    pager(pageOf(route), list.more),
    selected.length > 0 &&
      h(
        "div.bulk",
        { role: "group", "aria-label": "Selected jobs" },
        h("strong", `${selected.length} selected`),
        bulkButtons(selected),
        button("Clear", () => choose([]), { kind: "plain" }),
      ),
  ];
}
