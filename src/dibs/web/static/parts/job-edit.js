// The form that changes a job or a sweep: one that waits or runs, or one that is to run again.

import { call, get, post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, moment, plural, timeZone } from "../core/format.js";
import { viewer } from "../core/session.js";
import { copyable } from "./copy.js";
import { ask, field, fields, wholeNumber } from "./dialog.js";
import { openEditor } from "./editor.js";
import { linesOf, more, outputFields, placementFields, placementOf, queueField, variablesField } from "./job-fields.js";
import { gpusAsked, stateOf, surprise } from "./job-words.js";
import { pathOf, subject } from "./rows.js";

const listOf = (text) => (text?.toLowerCase() === "none" ? [] : (text?.split(/[\s,]+/) ?? []));

function valuesOf(job, group) {
  const { name, queue, time_limit: limit, window, after } = job;
  const timeLimit = limit && duration(limit, 4).replaceAll(" ", "");
  return { ...placementOf(job), name: group ? null : name, queue, time_limit: timeLimit, window, after: after.join(" ") };
}

const timeLimitField = (was) => field("time_limit", "Time limit", { value: was.time_limit, hint: "Like 90m, 2h30m, or none" });

const addedVariables = () => variablesField({ hint: "One a line, on top of those that it has" });

function allFields({ job, group }, was, ...others) {
  return [
    fields(
      !group && field("name", "Name", { value: was.name }),
      queueField(was.queue),
      field("gpus", "GPUs", { placeholder: gpusAsked(job) ?? "0", hint: "Like 2, 0.25, or a100:2" }),
      field("gpu_share", "Or a share of one", { hint: "Like 5GB of its memory" }),
      timeLimitField(was),
      field("at", "Not before", { placeholder: job.not_before && moment(job.not_before), hint: "Like 22:00, or none" }),
      field("window", "Start only within", { value: was.window, hint: "Like 22:00-07:00, or none" }),
      others,
    ),
    more(
      "Resources and more",
      field("cwd", "Directory", { wide: true, value: was.cwd }),
      field("after", "After success of", { wide: true, value: was.after, hint: "Ids of jobs or sweeps, or none" }),
      placementFields(was),
      job.request.devices.length > 0 && field("any_gpu", "Any GPUs", { type: "checkbox", hint: "Not just those that it names." }),
      outputFields(job),
    ),
  ];
}

/** Gives the API's options for the fields that were changed. */
function optionsOf(typed, now) {
  const options = Object.fromEntries(Object.entries(typed).filter(([, value]) => value !== null));
  if ("label" in typed) options.label = listOf(typed.label);
  options.env = linesOf(options.env);
  // All kinds of job to follow are replaced together.
  if ("after" in typed) Object.assign(options, { after: listOf(typed.after) }, now.alsoFollows);
  for (const name of ["nodes", "max_parallel"]) options[name] = wholeNumber(name, options[name]);
  return { ...options, timezone: (options.at || options.window) && timeZone() };
}

function openForm(row, { body, send, ...editor }) {
  const was = valuesOf(row.job, row.group);
  async function reread() {
    const job = await get(`/api/v1/jobs/${row.job.job_id}`);
    return { ...valuesOf(job, row.group), alsoFollows: { after_any: job.after_any, after_failed: job.after_failed } };
  }
  openEditor({ ...editor, body: body(was), was, reread, save: (typed, now) => send(optionsOf(typed, now)) });
}

export function edit([row]) {
  const { job, group } = row;
  const note = h("p.muted", "What waits keeps its place. A field that is left empty changes nothing.");
  const atOnce = group && field("max_parallel", "At most at once", { inputmode: "numeric", value: group.max_parallel });
  openForm(row, {
    title: `Edit ${subject([row])}`,
    body: (was) => (group || job.status !== "running" ? [note, allFields(row, was, atOnce, addedVariables())] : fields(timeLimitField(was))),
    send: (options) => call("PATCH", pathOf(row), options),
    done: (reply) => `Changed ${subject([row])}, which ${stateOf(reply.job ?? reply.group)}.`,
  });
}

const wasRetried = ({ group, retry }) => !group && retry && `It has been retried as ${retry.job_id}, which ${stateOf(retry)}.`;
const retried = (row) => (reply) => `Retried ${subject([row])} as ${row.group ? plural(reply.count, "job") : reply.job_id}.${surprise(reply)}`;

/** Given a `cause`, only the sweep's jobs that failed with it run again. */
export function retryWithChanges([row], cause) {
  const { group, retry } = row;
  const which = cause ? "The jobs with this cause run" : group && (group.counts.failed ? "Its failed jobs run" : "Its cancelled jobs run");
  const note = h("p.muted", `${which ?? "It runs"} again, with what you change here. All else stays as it was.`);
  const query = group ? { failed: group.counts.failed > 0, cause } : { once: !retry };
  openForm(row, {
    title: `Run ${subject([row])} with changes`,
    body: (was) => [note, allFields(row, was, addedVariables())],
    action: "Run",
    warn: () => wasRetried(row),
    send: (options) => post(withQuery(`${pathOf(row)}/retry`, query), options),
    done: retried(row),
  });
}

const whenErased = ({ status }) => `Its environment was erased ${status === "completed" ? "when it completed" : "some days after it ended"}`;

/** Runs a job whose environment is gone. A browser has none to give, so it says what the job gets in its place. */
export function runAgain([row]) {
  const { job, retry, env_names: names } = row;
  const stated = { required: names.length > 0, placeholder: names.map((name) => `${name}=`).join("\n") || "NAME=VALUE" };
  ask({
    title: `Run ${subject([row])} again?`,
    body: [
      h("p", `${whenErased(job)}, so it gets plain variables, as a job from the form does. It may write over what it wrote before.`),
      job.group_id && h("p", "The new job takes its place in the sweep, and so does its result."),
      h("p", "If it needs your terminal's variables, such as the PATH to your python, run this there instead:"),
      copyable(`dibs retry ${job.job_id}`, "the retry command"),
      fields(variablesField({ ...stated, hint: names.length ? `Give these again, one a line: ${names.join(", ")}` : "One a line" })),
    ],
    action: "Run",
    warn: () => wasRetried(row),
    send: ({ env }) => post(withQuery(`${pathOf(row)}/retry`, { once: !retry }), { inherited_env: {}, env: linesOf(env) }),
    done: retried(row),
  });
}

/** Says why an ended job cannot be run again from its page, if that is for want of its environment. */
export function whyNotAgain({ job, actions, retry }) {
  if (!job.is_terminal || job.has_environment || actions.includes("again") || (retry && job.group_id) || !viewer.may_submit) return null;
  if (job.user !== viewer.me.name) return `${whenErased(job)}, so only ${job.user} can.`;
  if (job.config_name) return `${whenErased(job)}, with its config. Submit that anew.`;
  const [what, flag] = job.script_bytes ? ["script", "--script FILE"] : ["snapshot", "--snapshot"];
  return [`${whenErased(job)}, and it needs its ${what} again, from a terminal:`, copyable(`dibs retry ${job.job_id} ${flag}`, "the retry command")];
}
