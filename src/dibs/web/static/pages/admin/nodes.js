import { get, post, segment } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { ago, number, size } from "../../core/format.js";
import { may } from "../../core/session.js";
import { button, card, muted, table } from "../../parts/basics.js";
import { inUse, modelsOf, nodeBadge } from "../../parts/gpu-map.js";
import { nodeLimits } from "../../parts/gpu-notes.js";
import { report } from "../../parts/toast.js";
import { worded } from "../../parts/wording.js";
import { askToDrain, closuresCard, resumed } from "./drains.js";
import { adminPage } from "./tabs.js";
import { WORKERS, addWorker, removeWorker, replaceToken } from "./workers.js";

const PLACES = { local: "the server's machine", worker: "worker", kubernetes: "Kubernetes" };

export const title = () => "Nodes";
export const sources = () => ({ listing: "/api/v1/nodes" });

/** Lists a node's GPUs that are out of use. One that was rested, or had an Xid, can be let back. */
function faults(node, manages) {
  const resume = ({ index }) => {
    const done = ({ fault }) => `GPU ${index} of ${node.name} ${fault ? `is still out of use: ${fault}` : "is back in use"}.`;
    const run = () => report(post(`/api/v1/nodes/${segment(node.name)}/gpus/${index}/resume`), done);
    return button("Resume", run, { "aria-label": `Resume GPU ${index} of ${node.name}` });
  };
  return node.devices
    .filter((device) => device.fault)
    .map((device) => h("div.sub", { key: device.uuid }, h("span.bad-ink", `GPU ${device.index}: ${device.fault}`), manages && resume(device)));
}

function offers({ resources: { cpu, memory } }) {
  return [cpu && `${cpu} CPUs`, memory && `${/^\d+$/.test(memory) ? size(Number(memory)) : memory} of memory`].filter(Boolean).join(", ");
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
  return h(
    "div.tools",
    drained && act("Resume", resume),
    act("Drain", () => askToDrain(node)),
    id && [act("New token", () => replaceToken(node)), act("Remove", () => removeWorker(node))],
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
    faults(node, manages),
  ];
  const labels = (node) => Object.entries(node.labels).map(([name, value]) => h("span.value", `${name}=${value}`));
  const columns = [
    ["Node", (node) => [h("span.title", node.name), h("div.sub", h("span", PLACES[node.place]), h("span", offers(node)), labels(node))], "lead"],
    ["Status", (node) => [nodeBadge(node), [...reasons(node), ...nodeLimits(node)].map((text) => h("div.sub", h("span", worded(text))))]],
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
