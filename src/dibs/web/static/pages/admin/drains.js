// Drains, maintenance windows and GPUs that are booked ahead: their list, and the form for a new one.

import { post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { moment, ranges, timeZone } from "../../core/format.js";
import { badge, button, card, muted, table } from "../../parts/basics.js";
import { ask, field, fields, wholeNumber } from "../../parts/dialog.js";
import { report } from "../../parts/toast.js";

const placeOf = (name, drain) => (drain?.gpu == null ? name : `GPU ${drain.gpu} of ${name}`);

function drained(name, { drain }) {
  const until = drain?.ends_at ? `, until ${moment(drain.ends_at)}` : "";
  if (drain?.starts_at) return `Maintenance of ${placeOf(name, drain)} starts at ${moment(drain.starts_at)}${until}.`;
  return `No new job starts on ${placeOf(name, drain)}${until}. What runs there goes on.`;
}

/** Words for the reply to a resume, after which other drains may still hold. */
export function resumed({ name, status, left }) {
  const ahead = left.map((drain) =>
    drain.in_force
      ? `Drain ${drain.id} still holds for ${placeOf(drain.node ?? "every node", drain)}.`
      : `There is maintenance at ${moment(drain.starts_at)}.`,
  );
  return [name && `Node ${name} is now ${status}.`, ...ahead.slice(0, 2)].filter(Boolean).join(" ");
}

/** Without a node, it drains them all. Given `choices` of nodes, it plans a window for one of those, or for all. */
export function askToDrain(node, choices) {
  const hasCards = (choices ?? [node]).some((each) => each?.devices.length > 0 && each.place !== "kubernetes");
  const options = choices && new Map([["", "Every node"], ...choices.map(({ name }) => [name, name])]);
  const form = fields(
    choices && field("node", "Node", { options, wide: true }),
    field("at", "Empty at", { required: Boolean(choices), hint: "Like 22:00, 2027-01-31 08:00, +2h or now" }),
    field("duration", "For", { hint: "Like 2h; if empty, until it is resumed" }),
    hasCards && field("gpu", "Only this GPU", { hint: "Its index" }),
    field("reason", "Reason", { wide: true }),
  );
  const advice = "Without a time, running jobs finish. With one, jobs that still run then are stopped and queued again.";
  const send = ({ gpu, ...values }) =>
    post("/api/v1/nodes/drain", {
      ...values,
      node: node?.name ?? values.node,
      all: !(node ?? values.node),
      gpu: wholeNumber("The GPU", gpu),
      timezone: timeZone(),
    });
  const [title, action] = choices ? ["Plan maintenance", "Plan it"] : [`Drain ${node?.name ?? "every node"}?`, "Drain"];
  const text = choices ? "Jobs plan around the window. Those that still run when it starts are stopped and queued again." : advice;
  ask({ title, body: [h("p", text), form], action, send, done: (reply) => drained(reply.name ?? "every node", reply) });
}

function rowsOf(nodes) {
  const drains = new Map(nodes.flatMap((node) => node.drains).map((drain) => [drain.id, drain]));
  const booked = nodes.flatMap((node) => node.booked.map((each) => ({ ...each, node: node.name })));
  const start = (row) => new Date(row.starts_at ?? 0);
  return [...drains.values(), ...booked].sort((one, other) => start(one) - start(other));
}

function kind(row) {
  if (row.gpus) return badge("Booked", "running");
  return badge(row.starts_at ? "Maintenance" : "Drain", row.in_force ? "blocked" : "pending");
}

function place({ node, gpu, gpus = gpu == null ? [] : [gpu], fraction = 1 }) {
  const cards = gpus.length > 0 && h("div.sub", `${fraction < 1 ? `${fraction} of ` : ""}GPU ${ranges(gpus)}`);
  return [h("span.title", node ?? "Every node"), cards];
}

function why(row) {
  if (!row.gpus) return [row.reason, h("div.sub", `By ${row.by}`)];
  return row.job_id ? h("a", { href: `#/jobs/${row.job_id}` }, row.job_id) : muted("Someone else's booking");
}

function action({ id, in_force: inForce }) {
  const label = inForce ? "End" : "Call off";
  function done({ ended: [drain], left }) {
    const overlapping = left.filter((other) => !other.node || !drain.node || other.node === drain.node);
    return `${drain.in_force ? "Ended" : "Called off"} drain ${id}. ${resumed({ left: overlapping })}`;
  }
  const run = () => report(post("/api/v1/nodes/resume", { id }), done);
  return id && h("div.tools", button(label, run, { "aria-label": `${label} drain ${id}` }));
}

export function closuresCard(nodes, manages) {
  const rows = rowsOf(nodes);
  const columns = [
    ["Where", place, "lead"],
    ["What", kind],
    ["From", (row) => (row.starts_at ? moment(row.starts_at) : muted("Now")), "tight"],
    ["Until", (row) => (row.ends_at ? moment(row.ends_at) : muted("Resumed")), "tight"],
    ["Why", why],
    manages && ["", action, "actions"],
  ];
  const keyOf = (row) => row.id ?? `${row.node} ${row.gpus} ${row.starts_at} ${row.job_id}`;
  const content = rows.length ? table(columns, rows, keyOf) : h("p.muted", "No maintenance is planned, and no GPU is booked ahead.");
  return card("Maintenance and bookings", manages && button("Plan maintenance", () => askToDrain(null, nodes)), content);
}
