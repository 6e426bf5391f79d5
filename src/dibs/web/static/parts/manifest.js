// The editor for queues. Nothing is applied before its effect has been shown.

import { request, segment } from "../core/api.js";
import { field, fields, openDialog } from "./dialog.js";
import { previewAndApply } from "./queue-review.js";
import { toast } from "./toast.js";

const EXAMPLE = `apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: my-team
spec:
  deserved:
    nvidia.com/gpu: 2
`;

function edit(title, text, onlyNew) {
  // As typed, with its blank lines, so that an error's line number is right.
  const typed = () => document.getElementById("field-manifest").value;
  const requestOf = () => ({ manifest: typed(), only_new: onlyNew, base: onlyNew ? null : text });
  const hint = "Volcano Queue manifests, in YAML or JSON. Put --- between several.";
  const body = fields(field("manifest", "Manifest", { lines: 13, value: text, hint, wrap: "off" }));
  openDialog({ title, body, wide: true, ...previewAndApply(requestOf) });
}

export const newQueue = () => edit("New queue", EXAMPLE, true);

export async function editQueue(name) {
  try {
    edit(`Edit ${name}`, await (await request(`/api/v1/queues/${segment(name)}/manifest`)).text(), false);
  } catch (error) {
    toast(error.message, { failed: true });
  }
}
