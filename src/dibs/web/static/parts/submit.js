// The form for a new job or sweep.

import { DASHBOARD, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { clock, dollars, now, plural, timeZone } from "../core/format.js";
import { link } from "../core/route.js";
import { may, viewer } from "../core/session.js";
import { field, fields, notes, openDialog, wholeNumber } from "./dialog.js";
import { linesOf, more, outputFields, placementFields, queueField, variablesField } from "./job-fields.js";
import { surprise } from "./job-words.js";
import { toast } from "./toast.js";
import { worded } from "./wording.js";

const NUMBERS = ["nodes", "retries", "priority", "max_parallel"];

// Most jobs are like the one before.
let last = {};

function form() {
  const queue = viewer.open_queues.includes(last.queue) ? last.queue : "";
  return [
    fields(
      field("shell", "Command", {
        lines: 2,
        autofocus: true,
        placeholder: "python train.py --lr 3e-4",
        hint: "A shell runs it, without your terminal's variables.",
      }),
      field("name", "Name"),
      field("gpus", "GPUs", { placeholder: "0", hint: "Like 2, 0.25, or a100:2", value: last.gpus }),
      queueField(queue, ["", `Your default: ${viewer.own_queue}`]),
      field("time_limit", "Time limit", { hint: "Like 90m or 2h30m. If empty, the lab's default or longest, if it has one" }),
      field("cwd", "Directory", { wide: true, placeholder: "~", value: last.cwd }),
    ),
    more(
      "Sweep or array",
      field("sweep", "Sweep", {
        lines: 2,
        placeholder: "lr=1e-4,3e-4\nseed=1..5",
        hint: "One name a line. Each combination is a job, with {lr} in the command filled in. 1..5 is a range. Write \\, for a comma in a value.",
      }),
      field("array", "Array", { hint: "Like 0-99, for {index}" }),
      field("max_parallel", "At most at once", { inputmode: "numeric" }),
    ),
    more(
      "When",
      field("after", "After success of", { hint: "Ids of jobs or sweeps" }),
      field("after_any", "After any end of", { hint: "Ids of jobs or sweeps" }),
      field("at", "Not before", { hint: "Like 22:00, on your clock" }),
      field("window", "Start only within", { hint: "Like 22:00-07:00" }),
    ),
    more(
      "Resources and more",
      field("gpu_share", "Share of one GPU", { hint: "Like 5GB of its memory" }),
      placementFields(),
      field("retries", "Retries", { inputmode: "numeric" }),
      field("config_name", "Training config", { hint: "In place of a command" }),
      may("POST /api/v1/jobs/{job}/priority") &&
        field("priority", "Priority", { inputmode: "numeric", hint: "From 0 to 50" }),
      outputFields(),
      variablesField(),
      field("requires_approval", "Ask for approval", { type: "checkbox" }),
    ),
  ];
}

/** The server reads the lines, so that they mean what they do in a terminal. Only spaces around values are dropped here. */
async function readSweep(text) {
  const lines = linesOf(text).map((line) => line.replace(/\s*=/, "="));
  const axes = await post(`${DASHBOARD}/sweep-values`, { lines }).catch((error) => {
    throw new Error(`sweep: ${error.message}`);
  });
  return Object.fromEntries(Object.entries(axes).map(([name, values]) => [name, values.map((value) => value.trim())]));
}

async function submissionOf(values) {
  if (!values.shell === !values.config_name) throw new Error("give a command or a training config, and not both");
  return {
    ...values,
    ...Object.fromEntries(NUMBERS.map((name) => [name, wholeNumber(name, values[name])])),
    env: linesOf(values.env),
    sweep: values.sweep && (await readSweep(values.sweep)),
    after: values.after?.split(/[\s,]+/),
    after_any: values.after_any?.split(/[\s,]+/),
    timezone: (values.at || values.window) && timeZone(),
    no_preempt: "no_preempt" in values,
    port: "port" in values || undefined,
    label: values.label?.split(/\s+/),
    target: values.target === "auto" ? undefined : values.target,
    requires_approval: "requires_approval" in values,
  };
}

async function tryOut(values) {
  const reply = await post("/api/v1/jobs", { ...(await submissionOf(values)), dry_run: true });
  const subject = reply.count > 1 ? `It makes ${plural(reply.count, "job")}. The first` : "It";
  const fate = `${subject} would ${reply.reason ? `wait: ${reply.reason}` : "start at once"}.`;
  const cost = reply.estimated_cost > 0 && ` It may cost ${dollars(reply.estimated_cost)}.`;
  return [h("p.note", worded(fate), cost, h("span.muted", ` (as of ${clock(now())})`)), notes(reply.warnings)];
}

export function openSubmitForm() {
  async function submit(values) {
    const reply = await post("/api/v1/jobs", await submissionOf(values));
    last = values;
    const href = reply.group_id ? link("/jobs", { group: reply.group_id }) : `#/jobs/${reply.job_id}`;
    toast(`Submitted ${reply.group_id ? plural(reply.count, "job") : reply.job_id}.${surprise(reply)}`, { href });
    reply.warnings.forEach((warning) => toast(warning, { stays: true }));
  }
  openDialog({
    title: "Submit a job",
    body: form(),
    wide: true,
    action: "Submit",
    submit,
    other: { label: "Dry run", run: tryOut },
  });
}
