import { call, get, post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { ago, capital, number } from "../../core/format.js";
import { may } from "../../core/session.js";
import { button, card, muted, table } from "../../parts/basics.js";
import { ask, confirmThat, field, fields, notes, showSecret } from "../../parts/dialog.js";
import { inUse, modelsOf, nodeBadge } from "../../parts/gpu-map.js";
import { report } from "../../parts/toast.js";
import { askToDrain, closuresCard, resumed } from "./drains.js";
import { adminPage } from "./tabs.js";

const WORKERS = "/api/v1/workers";
const PLACES = { local: "the server's machine", worker: "worker", kubernetes: "Kubernetes" };

export const title = () => "Nodes";
export const sources = () => ({ listing: "/api/v1/nodes" });

function showCommand({ name, connection_command: command, warnings }) {
  showSecret(`Connect ${name}`, "Run this on that machine. It holds the worker's token.", command, notes(warnings));
}

function addWorker() {
  const kinds = { persistent: "Stays, and takes job after job", ephemeral: "Takes one job, and leaves" };
  const body = fields(field("name", "Name", { required: true }), field("worker_type", "Kind", { options: kinds }));
  ask({ title: "Add a worker", body, action: "Add", send: (values) => post(WORKERS, values).then(showCommand) });
}

function actions(node) {
  const { name, worker_id: id, drain_reason: drained } = node;
  const path = `${WORKERS}/${id}`;
  const act = (label, run) => button(label, run, { "aria-label": `${label} ${name}` });
  async function endOwnDrain() {
    const { status } = await post(`${path}/resume`);
    const { nodes } = await get("/api/v1/nodes").catch(() => ({ nodes: [node] }));
    return { name, status, left: nodes.find((other) => other.name === name)?.drains ?? [] };
  }
  const resume = () => report(endOwnDrain(), resumed);
  const rotate = () =>
    confirmThat(`Replace the token of ${name}?`, "The old one stops working.", "Yes, replace", () =>
      post(`${path}/token`).then(showCommand),
    );
  const remove = () =>
    confirmThat(
      `Remove ${name}?`,
      "Its token stops working.",
      "Yes, remove",
      () => call("DELETE", path),
      `Removed ${name}`,
    );
  return h(
    "div.tools",
    drained && act("Resume", resume),
    act("Drain", () => askToDrain(node)),
    id && [act("New token", rotate), act("Remove", remove)],
  );
}

/** What its status and drains do not already say. One that is away, or only partly drained, has a reason too. */
function reasons({ status, closed, drain_reason: drained, drains }) {
  const listed = drains.some((drain) => drain.in_force && drain.gpu == null) && /^(draining|maintenance)/.test(closed);
  const texts = new Set([!listed && closed, drained && `draining: ${drained}`]);
  return [...texts].filter((text) => text && text !== status);
}

export function view({ listing: { nodes } }) {
  const manages = may(`POST ${WORKERS}`);
  const gpus = (node) => [
    modelsOf(node) || muted(node.gpu_note ?? "None"),
    node.devices.length > 0 && h("div.sub", `${inUse(node.devices)} in use`),
  ];
  const labels = (node) => Object.entries(node.labels).map(([name, value]) => h("span.value", `${name}=${value}`));
  const columns = [
    ["Node", (node) => [h("span.title", node.name), h("div.sub", h("span", PLACES[node.place]), labels(node))], "lead"],
    ["Status", (node) => [nodeBadge(node), reasons(node).map((text) => h("div.sub", capital(text)))]],
    ["GPUs", gpus],
    ["Jobs", (node) => number(node.running_jobs), "number"],
    ["Last heard", (node) => node.last_heartbeat && ago(node.last_heartbeat), "tight"],
    manages && ["", actions, "actions"],
  ];
  const advice =
    manages &&
    nodes.length < 2 &&
    h("p.aside", "Another machine joins as a worker, with one line that adding it gives you.");
  return adminPage(
    "Nodes",
    card(
      "Nodes",
      manages &&
        h(
          "div.tools",
          button("Drain all", () => askToDrain()),
          button("Add a worker", addWorker, { kind: "primary" }),
        ),
      table(columns, nodes, (node) => node.name),
      advice,
    ),
    closuresCard(nodes, manages),
  );
}
