import { DASHBOARD, call, post, segment, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, plural, size } from "../core/format.js";
import { go, link, linkWith } from "../core/route.js";
import { may, viewer } from "../core/session.js";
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
import { TEAMS, splitGpus, strayTeamsNote } from "../parts/split.js";
import { timeline } from "../parts/timeline.js";
import { report } from "../parts/toast.js";

const PERIODS = { "1h": "1h", "6h": "6h", "24h": "24h", "7d": "7d" };
const periodOf = ({ query }) => (query.since in PERIODS ? query.since : "24h");

export const title = () => "Queues";

export const sources = (route) => ({
  tree: `${DASHBOARD}/quotas`,
  people: may(`GET ${TEAMS}`) && TEAMS,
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

function actions({ name, actions: offered }) {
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
    offered.includes("delete") && act("Delete", erase),
    offered.includes("close") && act("Close", close),
    offered.includes("open") && act("Open", () => report(post(`${path}/open`), stateAfter)),
    act("Edit", () => editQueue(name)),
  );
}

/** Says whose jobs come to a queue, and what it does to them. */
function rulesOf(annotations, teams) {
  const [only, usual, most, idle] = ["teams", "default-time-limit", "max-time-limit", "idle-timeout"].map(
    (name) => annotations[`dibs/${name}`],
  );
  const rules = [
    teams.length > 0 && `takes the jobs of ${teams.map((team) => team.name).join(", ")}`,
    only && `only for ${only}`,
    usual && `time limit ${usual} by default`,
    most && `time limit at most ${most}${usual ? "" : ", which is also the default unless another is set"}`,
    idle && `stops jobs that idle for ${idle}`,
  ].filter(Boolean);
  return rules.length > 0 && h("div.sub", rules.join(" · "));
}

/** Without a `chosen` resource, each queue has a gauge for each that it states. */
function tree(queues, teams, chosen, main) {
  const [parents, depths] = [new Set(queues.map((queue) => queue.parent)), new Map()];
  const shown = (queue) => (chosen ? [chosen] : worthShowing(queue, main));
  const areNamed = !chosen && queues.some((queue) => shown(queue).some((name) => name !== main[0]));
  // Only a leaf's `reclaimable` counts.
  const keeps = (queue) => !queue.spec.reclaimable && !parents.has(queue.name);
  const gauges = (queue) =>
    shown(queue).map((name) => gauge(queue, name, queues[0].ceiling[name] ?? 0, areNamed, keeps(queue)));
  for (const { name, parent } of queues) depths.set(name, parent ? depths.get(parent) + 1 : 0);
  const label = ({ name, state, weight, annotations, sync_note: note }) =>
    h(
      "div.branch",
      { class: depths.get(name) > 0 && "child", style: { "--depth": depths.get(name) } },
      parents.has(name)
        ? h("strong", name)
        : [swatch(queueColour(name)), h("a.title", { href: link("/jobs", { queue: name }) }, name)],
      weight !== 1 && muted(`weight ${weight}`),
      state !== "Open" && badge(state, "blocked"),
      note && muted(note),
      rulesOf(annotations, teams.filter((team) => team.effective_queue === name)),
    );
  const columns = [
    ["Queue", label, "lead"],
    ["Use", gauges, "fill lead"],
    ["Running", (queue) => number(queue.running_jobs), "number"],
    ["Waiting", (queue) => number(queue.pending_jobs), "number"],
    viewer.may_change_queues && ["", actions, "actions"],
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

export function view({ tree: { queues }, people, runs }, route) {
  const teams = people?.teams ?? [];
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
  const editable = viewer.may_change_queues;
  const isSynced = !editable && may("POST /api/v1/queues");
  const advice = [
    isSynced && "These queues are taken from the cluster. Change the Queue objects there.",
    editable && queues.length <= 2 && "Every job goes to the one queue. Split the GPUs to promise each team a share, which others can borrow.",
  ].find(Boolean);
  const strays = strayTeamsNote(teams);
  const tools = [button("New queue", newQueue), button("Split GPUs", () => splitGpus(resource), { kind: "primary" })];
  return [
    heading("Queues", editable && tools),
    strays,
    card("Shares", picker, tree(queues, teams, resource, gpus.length ? gpus : ["cpu"]), advice && !strays && h("p.aside", advice)),
    card("Timeline", choice("Period", "since", periodOf(route), PERIODS), timeline(runs)),
  ];
}
