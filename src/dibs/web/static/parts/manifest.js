// The editor for queues. Nothing is applied before its effect has been shown.

import { get, post, request, segment, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, number } from "../core/format.js";
import { muted } from "./basics.js";
import { field, fields, openDialog } from "./dialog.js";
import { titleOf } from "./job-words.js";
import { toast } from "./toast.js";

const MOST_LISTED = 20;
const EXAMPLE = `apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: my-team
spec:
  deserved:
    nvidia.com/gpu: 2
`;

async function listed(title, tone, items, describe) {
  const named = async (item) => {
    const job = await get(withQuery("/api/v1/lookup", { job: item.job }));
    return h("li", h("span.title", titleOf(job)), ` of ${job.user} `, h("span.id", job.job_id), muted(describe(item)));
  };
  return [
    h("h3", h("span.dot", { class: tone }), `${title} ${items.length ? number(items.length) : "nothing"}`),
    h("ul", await Promise.all(items.slice(0, MOST_LISTED).map(named)), items.length > MOST_LISTED && h("li", "…")),
  ];
}

async function effect({ queues, warnings, plan }) {
  return h(
    "div.effect",
    h(
      "p",
      queues.map(({ name, result }) => `Queue ${name} would be ${result}. `),
    ),
    warnings.map((warning) => h("p.note", capital(warning))),
    await listed("Would start", "running", plan.start, ({ nodes }) => ` on ${nodes.join(", ")}`),
    await listed("Would evict", "failed", plan.evict, ({ cause }) => `: ${cause}`),
  );
}

function edit(title, text, onlyNew) {
  let previewed = null;
  // As typed, with its blank lines, so that an error's line number is right.
  const typed = () => document.getElementById("field-manifest").value;
  const send = (dryRun) => post("/api/v1/queues", { manifest: typed(), dry_run: dryRun, only_new: onlyNew });
  async function preview() {
    const asked = typed();
    const reply = await send(true);
    previewed = asked;
    return effect(reply);
  }
  async function submit() {
    if (previewed !== typed())
      return [await preview(), h("p.note", "Nothing has changed yet. Apply again to go ahead.")];
    const { queues } = await send(false);
    return toast(queues.map(({ name, result }) => `Queue ${name} is ${result}.`).join(" "));
  }
  const hint = "Volcano Queue manifests, in YAML or JSON. Put --- between several.";
  const body = fields(field("manifest", "Manifest", { lines: 13, value: text, hint, wrap: "off" }));
  openDialog({ title, body, wide: true, action: "Apply", submit, other: { label: "Preview", run: preview } });
}

export const newQueue = () => edit("New queue", EXAMPLE, true);

export async function editQueue(name) {
  try {
    edit(`Edit ${name}`, await (await request(`/api/v1/queues/${segment(name)}/manifest`)).text(), false);
  } catch (error) {
    toast(error.message, { failed: true });
  }
}
