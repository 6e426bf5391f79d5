// The editor for queues. Nothing is applied before its effect has been shown.

import { request, segment } from "../core/api.js";
import { fields, openDialog } from "./dialog.js";
import { numberedField } from "./numbered-field.js";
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

/** `base` is the manifests that the text began from, as the server had them. */
export function editManifests(title, text, base, onlyNew = false) {
  // As typed, with its blank lines, so that an error's line number is right.
  const typed = () => document.getElementById("field-manifest").value;
  const requestOf = () => ({ manifest: typed(), only_new: onlyNew, base });
  const hint = "Volcano Queue manifests, in YAML or JSON. Put --- between several.";
  const body = fields(numberedField("manifest", "Manifest", { lines: 13, value: text, hint }));
  openDialog({ title, body, wide: true, ...previewAndApply(requestOf) });
}

export const newQueue = () => editManifests("New queue", EXAMPLE, null, true);

export async function editQueue(name) {
  try {
    const text = await (await request(`/api/v1/queues/${segment(name)}/manifest`)).text();
    editManifests(`Edit ${name}`, text, text);
  } catch (error) {
    toast(error.message, { failed: true });
  }
}
