// What can be done to jobs and sweeps, one at a time or in bulk. A row's `actions` says which apply.

import { call, post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, duration, moment, plural, timeZone } from "../core/format.js";
import { go } from "../core/route.js";
import { viewer } from "../core/session.js";
import { button } from "./basics.js";
import { ask, confirmThat, field, fields, wholeNumber } from "./dialog.js";
import { gpusAsked, titleOf } from "./job-words.js";
import { report, toast } from "./toast.js";

export const idOf = (row) => row.group?.group_id ?? row.job.job_id;
export const nameOf = (row) => row.group?.name ?? titleOf(row.job);
const pathOf = (row) => `/api/v1/${row.group ? "groups" : "jobs"}/${idOf(row)}`;

function subject(rows) {
  const sweeps = rows.filter((row) => row.group).length;
  const counts = [
    [rows.length - sweeps, "job"],
    [sweeps, "sweep"],
  ].filter(([count]) => count);
  return rows.length === 1 ? `“${nameOf(rows[0])}”` : counts.map((each) => plural(...each)).join(" and ");
}

/** One that is refused does not keep the others from being tried. */
async function each(rows, send) {
  const refusals = [];
  for (const row of rows) await send(row).catch((error) => refusals.push(error.message));
  if (!refusals.length) return;
  throw new Error(rows.length > 1 ? `${refusals.length} of ${rows.length} were refused: ${refusals[0]}` : refusals[0]);
}

const atOnce = (done, path) => (rows) =>
  report(
    each(rows, (row) => post(path(row), {})),
    `${done} ${subject(rows)}`,
  );
const verb = (name, query) => (row) => withQuery(`${pathOf(row)}/${name}`, row.group ? query : {});
const answer = (name) => (row) => (row.group ? verb(name)(row) : `/api/v1/approvals/${row.job.approval_id}/${name}`);

/** A row follows edits while it is being read, so one that has changed is shown again first. */
function approve(rows) {
  const send = () => each(rows, (row) => post(answer("approve")(row), row.group ? { as_of: row.question.as_of } : {}));
  const [changed, done] = [rows.filter((row) => row.question.changed), `Approved ${subject(rows)}`];
  if (!changed.length) return report(send(), done);
  const body = changed.map(({ question }) =>
    h("div.note", h("strong", `${question.title} now asks for ${question.summary}`), h("p", capital(question.changed))),
  );
  ask({ title: `Approve ${subject(rows)}, as changed?`, body, action: "Yes, approve", dismiss: "Go back", send, done });
}

function cancel(rows) {
  const text = "What is waiting will not start. What is running is told to stop, and is killed after its grace.";
  const send = () => post("/api/v1/cancel", { jobs: rows.map(idOf) });
  confirmThat(`Cancel ${subject(rows)}?`, text, "Yes, cancel", send, `Cancelled ${subject(rows)}`);
}

const sendRequeue = (rows, force) =>
  each(rows, (row) => post(`${pathOf(row)}/requeue`, { force, attempt: row.job.attempt }));

function requeue(rows) {
  const text = "It is told to stop, is killed after its grace, and then starts again from its place in the queue.";
  const send = () => sendRequeue(rows, false);
  confirmThat(`Requeue ${subject(rows)}?`, text, "Yes, requeue", send, `Requeued ${subject(rows)}`);
}

function giveUp(rows) {
  const text =
    "dibs cannot reach it, and cannot stop it. Unless it was cancelled, it goes back to its place in the queue. " +
    "Make sure that it has stopped, or it may run twice at once.";
  const send = () => sendRequeue(rows, true);
  confirmThat(`Give up ${subject(rows)}?`, text, "Yes, it has stopped", send, `Gave up ${subject(rows)}`);
}

function retry(rows) {
  if (rows.length > 1 || rows[0].group) return atOnce("Retried", verb("retry", { failed: true }))(rows);
  return post(`${pathOf(rows[0])}/retry`, {}).then(
    (reply) => toast(`Retried ${subject(rows)} as ${reply.job_id}.`, { href: `#/jobs/${reply.job_id}` }),
    (error) => toast(error.message, { failed: true }),
  );
}

function reprioritise(rows) {
  const hint = "From 0 to 50; higher goes first. Leave it empty for that of the owner's role.";
  ask({
    title: `Priority of ${subject(rows)}`,
    body: fields(
      field("priority", "Priority", { hint, wide: true, inputmode: "numeric", value: rows[0].job.priority_override }),
    ),
    action: "Set the priority",
    send: ({ priority }) => {
      const body = { priority: wholeNumber("the priority", priority) ?? null };
      return each(rows, (row) => post(`${pathOf(row)}/priority`, body));
    },
    done: `Set the priority of ${subject(rows)}`,
  });
}

function edit([row]) {
  const { job } = row;
  const waits = row.group || job.status !== "running";
  const was = {
    name: row.group ? null : job.name,
    queue: job.queue,
    time_limit: job.time_limit && duration(job.time_limit, 4).replaceAll(" ", ""),
    window: job.window,
  };
  const body = fields(
    waits && !row.group && field("name", "Name", { value: was.name }),
    waits && field("queue", "Queue", { options: viewer.queues, value: was.queue }),
    waits && field("gpus", "GPUs", { placeholder: gpusAsked(job) ?? "0", hint: "Like 2, 0.25, or a100:2" }),
    waits && field("gpu_share", "Or a share of one", { hint: "Like 5GB of its memory" }),
    field("time_limit", "Time limit", { value: was.time_limit, hint: "Like 90m, 2h30m, or none" }),
    waits &&
      field("at", "Not before", { placeholder: job.not_before && moment(job.not_before), hint: "Like 22:00, or none" }),
    waits && field("window", "Start only within", { value: was.window, hint: "Like 22:00-07:00, or none" }),
  );
  function send(values) {
    const changes = Object.fromEntries(Object.entries(values).filter(([name, value]) => value !== was[name]));
    return call("PATCH", pathOf(row), { ...changes, timezone: (changes.at || changes.window) && timeZone() });
  }
  const note = h("p.muted", "What waits keeps its place. A field that is left empty changes nothing.");
  ask({
    title: `Edit ${subject([row])}`,
    body: [waits && note, body],
    action: "Save",
    send,
    done: `Changed ${subject([row])}`,
  });
}

function erase(rows) {
  async function send() {
    // A page that follows a job would go on asking for it.
    if (location.hash.startsWith("#/jobs/")) await go("#/jobs");
    await each(rows, (row) => call("DELETE", pathOf(row)));
  }
  confirmThat(`Delete ${subject(rows)}?`, "Logs are erased too, for good.", "Yes, delete", send, "Deleted");
}

function reject(rows) {
  ask({
    title: `Reject ${subject(rows)}?`,
    body: fields(field("reason", "Reason", { wide: true, hint: "Its owner sees this." })),
    action: "Reject",
    danger: true,
    send: (values) => each(rows, (row) => post(answer("reject")(row), values)),
    done: `Rejected ${subject(rows)}`,
  });
}

const ACTIONS = {
  approve: { label: "Approve", run: approve },
  reject: { label: "Reject", run: reject },
  retry: { label: "Retry", run: retry },
  release: { label: "Release", run: atOnce("Released", verb("release")) },
  hold: { label: "Hold", run: atOnce("Held", verb("hold")) },
  edit: { label: "Edit", run: edit, alone: true },
  priority: { label: "Priority", run: reprioritise },
  requeue: { label: "Requeue", run: requeue },
  give_up: { label: "Give up", run: giveUp, alone: true },
  cancel: { label: "Cancel", run: cancel },
  delete: { label: "Delete", run: erase },
};

/** `only` narrows them to some. */
export function actionButtons(row, only = Object.keys(ACTIONS)) {
  return only
    .filter((name) => row.actions.includes(name))
    .map((name) => {
      const label = row.group && name === "retry" ? "Retry failures" : ACTIONS[name].label;
      const key = name === "release" ? "hold" : name; // one button, which keeps the keyboard's focus
      return button(label, () => ACTIONS[name].run([row]), { key, "aria-label": `${label} ${nameOf(row)}` });
    });
}

/** Each acts on those of the rows that it applies to. */
export function bulkButtons(rows) {
  return Object.entries(ACTIONS).map(([name, { label, run, alone }]) => {
    const fitting = rows.filter((row) => row.actions.includes(name));
    return fitting.length > 0 && !alone && button(`${label} ${fitting.length}`, () => run(fitting));
  });
}
