import { DASHBOARD, call, post, segment, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, plural, size } from "../core/format.js";
import { go, link, linkWith } from "../core/route.js";
import { may } from "../core/session.js";
import {
  badge,
  button,
  card,
  choice,
  heading,
  legend,
  legendItem,
  muted,
  percent,
  queueColour,
  swatch,
  table,
} from "../parts/basics.js";
import { confirmThat } from "../parts/dialog.js";
import { editQueue, newQueue } from "../parts/manifest.js";
import { timeline } from "../parts/timeline.js";
import { report } from "../parts/toast.js";

const PERIODS = { "1h": "1h", "6h": "6h", "24h": "24h", "7d": "7d" };
const periodOf = ({ query }) => (query.since in PERIODS ? query.since : "24h");

export const title = () => "Queues";

export const sources = (route) => ({
  tree: `${DASHBOARD}/quotas`,
  runs: withQuery(`${DASHBOARD}/timeline`, { since: periodOf(route) }),
});

/** The resources that a queue states, as `dibs queue list` shows them: no total of GPUs beside models. */
function worthShowing({ states, deserves }, main) {
  const vendor = (name) => name.split("/")[0];
  const overall = main.filter((name) => deserves.includes(name) || !deserves.map(vendor).includes(vendor(name)));
  return [...new Set([...overall, ...states])];
}

function gauge(queue, resource, total, isNamed, keeps) {
  const amount = resource === "memory" ? size : (value) => String(Number(value.toFixed(3)));
  const [used = 0, deserved = 0, guarantee, capability] = [
    queue.allocated,
    queue.deserved,
    queue.guarantee,
    queue.capability,
  ].map((each) => each[resource]);
  const across = (from, to) => ({ left: percent(from, total), width: percent(Math.min(to, total) - from, total) });
  // Borrowing goes by GPUs, so under Volcano's vGPU names a queue may deserve nothing, and borrow none.
  const onlyCapped = !deserved && resource.startsWith("volcano.sh/vgpu-");
  const borrowed = onlyCapped ? 0 : Math.max(0, used - deserved);
  const words = [
    isNamed && `${resource.replace("nvidia.com/", "")}: `,
    h("strong", `${amount(used)} used`),
    borrowed > 0 && ` (${amount(borrowed)} borrowed${keeps ? ", and not reclaimable" : ""})`,
    guarantee != null && ` · guarantee ${amount(guarantee)}`,
    queue.parent ? !onlyCapped && ` · deserves ${amount(deserved)}` : ` of ${amount(total)}`,
    capability != null && ` · capability ${amount(capability)}`,
  ];
  const mark = (kind, at) => at != null && queue.parent && h("i", { class: kind, style: { left: percent(at, total) } });
  return [
    h(
      "div.gauge",
      { style: { "--fill": queueColour(queue.name) } },
      h("i.reach", { style: across(0, capability ?? total) }),
      h("i.used", { style: across(0, used - borrowed) }),
      borrowed > 0 && h("i.borrowed", { class: keeps && "kept", style: across(deserved, used) }),
      guarantee > 0 && h("i.guarantee", { style: across(0, guarantee) }),
      mark("deserved", deserved),
      mark("capability", capability),
    ),
    h("div.amounts", words),
  ];
}

function stateAfter({ name, state, running_jobs: running, pending_jobs: waiting }) {
  const left = state === "Closing" ? `, with ${plural(running + waiting, "job")} left` : "";
  return `Queue ${name} is ${state.toLowerCase()}${left}.`;
}

function actions({ name, parent, state }, isLeaf) {
  const path = `/api/v1/queues/${segment(name)}`;
  const act = (label, run) => button(label, run, { "aria-label": `${label} ${name}` });
  const close = () =>
    confirmThat(
      `Close ${name}?`,
      "It will take no new jobs. Those that it has still run.",
      "Yes, close",
      () => post(`${path}/close`),
      stateAfter,
    );
  const erase = () =>
    confirmThat(
      `Delete ${name}?`,
      "Its ended jobs stay.",
      "Yes, delete",
      () => call("DELETE", path),
      `Deleted ${name}`,
    );
  return h(
    "div.tools",
    parent && state === "Closed" && isLeaf && act("Delete", erase),
    parent &&
      (state === "Open" ? act("Close", close) : act("Open", () => report(post(`${path}/open`), stateAfter))),
    act("Edit", () => editQueue(name)),
  );
}

/** Without a `chosen` resource, each queue has a gauge for each that it states. */
function tree(queues, chosen, main) {
  const [parents, depths] = [new Set(queues.map((queue) => queue.parent)), new Map()];
  const shown = (queue) => (chosen ? [chosen] : worthShowing(queue, main));
  const areNamed = !chosen && queues.some((queue) => shown(queue).some((name) => name !== main[0]));
  // Only a leaf's `reclaimable` counts.
  const keeps = (queue) => !queue.spec.reclaimable && !parents.has(queue.name);
  const gauges = (queue) =>
    shown(queue).map((name) => gauge(queue, name, queues[0].ceiling[name] ?? 0, areNamed, keeps(queue)));
  for (const { name, parent } of queues) depths.set(name, parent ? depths.get(parent) + 1 : 0);
  const label = ({ name, state, weight, sync_note: note }) =>
    h(
      "div.branch",
      { class: depths.get(name) > 0 && "child", style: { "--depth": depths.get(name) } },
      parents.has(name)
        ? h("strong", name)
        : [swatch(queueColour(name)), h("a.title", { href: link("/jobs", { queue: name }) }, name)],
      weight !== 1 && muted(`weight ${weight}`),
      state !== "Open" && badge(state, "blocked"),
      note && muted(note),
    );
  const columns = [
    ["Queue", label, "lead"],
    ["Use", gauges, "fill lead"],
    ["Running", (queue) => number(queue.running_jobs), "number"],
    ["Waiting", (queue) => number(queue.pending_jobs), "number"],
    may("POST /api/v1/queues") && ["", (queue) => actions(queue, !parents.has(queue.name)), "actions"],
  ];
  const keys = [
    ["used", "used"],
    ["borrowed", "borrowed"],
    ["guarantee", "guarantee"],
    ["deserved", "deserved"],
    ["capability", "capability"],
  ];
  return [
    table(columns, queues, (queue) => queue.name),
    legend(keys.map(([kind, text]) => legendItem(h("span.swatch", { class: kind }), text))),
  ];
}

export function view({ tree: { queues }, runs }, route) {
  const offered = [...new Set([...Object.keys(queues[0].ceiling).filter((name) => queues[0].ceiling[name]), "cpu"])];
  const resource = offered.includes(route.query.resource) ? route.query.resource : "";
  const gpus = offered.filter((name) => name.endsWith("/gpu"));
  const onchange = ({ target }) => go(linkWith({ resource: target.value }), { replace: true });
  const picker = h(
    "select",
    { "aria-label": "Resource", value: resource, onchange },
    h("option", { value: "" }, "What each states"),
    offered.map((name) => h("option", { key: name, value: name }, name)),
  );
  const editable = may("POST /api/v1/queues");
  const advice =
    editable &&
    queues.length <= 2 &&
    h(
      "p.aside",
      "Every job goes to the one queue. Make a queue for each team, to promise it a share that others can borrow.",
    );
  return [
    heading("Queues", editable && button("New queue", newQueue, { kind: "primary" })),
    card("Shares", picker, tree(queues, resource, gpus.length ? gpus : ["cpu"]), advice),
    card("Timeline", choice("Period", "since", periodOf(route), PERIODS), timeline(runs)),
  ];
}
