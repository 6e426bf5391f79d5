// The fields that the forms for a new job and for an edit share.

import { h } from "../core/dom.js";
import { viewer } from "../core/session.js";
import { field, fields } from "./dialog.js";
import { TARGETS } from "./wording.js";

export const more = (title, ...content) => h("details", h("summary", title), fields(content));

export const linesOf = (text) =>
  text
    ?.split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

export const variablesField = (props) =>
  field("env", "Variables", { lines: 2, placeholder: "NAME=VALUE", hint: "One a line", ...props });

/** The fields for the files that a job's output is copied to. Given a job, they show where it goes now. */
export const outputFields = (job) => [
  field("output", "Output file", { wide: true, placeholder: job?.output_path, hint: `Beside its log. Like {number}.out${job ? ", or none" : ""}` }),
  field("error", "Error file", { wide: true, placeholder: job?.error_path, hint: "For its standard error alone" }),
];

/** Offers the queues that would take the job, and the one that it is in. */
export function queueField(value, ...first) {
  const names = [...new Set([...viewer.open_queues, value])].filter(Boolean);
  return field("queue", "Queue", { options: new Map([...first, ...names.map((name) => [name, name])]), value });
}

/** Gives a job's values under the names of `placementFields`. */
export function placementOf({ request, target, image, cwd, preemptible, wants_port: port }) {
  const label = Object.entries(request.labels).map((pair) => pair.join("=")).join(" ");
  const { cpu: cpus, memory } = request.resources;
  return { cpus, memory, nodes: request.nodes, target, label, image, cwd, port, no_preempt: !preemptible };
}

/** The fields that say what a job needs besides GPUs, and where it may run. */
export function placementFields(was = {}) {
  const targets = [...new Set([...viewer.targets, was.target ?? "auto"])];
  const tick = (name, label, hint) => field(name, label, { type: "checkbox", checked: Boolean(was[name]), hint });
  return [
    field("cpus", "CPUs", { value: was.cpus }),
    field("memory", "Memory", { value: was.memory, hint: "Like 64Gi" }),
    field("nodes", "Nodes", { value: was.nodes, inputmode: "numeric" }),
    field("target", "Where", { value: was.target, options: new Map(targets.map((name) => [name, TARGETS[name]])) }),
    field("label", "Labels", { value: was.label, hint: "That a worker must have, like room=b*" }),
    targets.includes("kubernetes") && field("image", "Image", { value: was.image, hint: "For Kubernetes" }),
    tick("port", "Give it a port", "A free one, as {port} in the command. Its page says how to reach it."),
    tick("no_preempt", "Never evict it"),
  ];
}
