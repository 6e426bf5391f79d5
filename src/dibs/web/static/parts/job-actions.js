// What can be done to jobs and sweeps, one at a time or in bulk. A row's `actions` says which apply.

import { call, get, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, plural } from "../core/format.js";
import { go } from "../core/route.js";
import { button } from "./basics.js";
import { ask, confirmThat, field, fields, wholeNumber } from "./dialog.js";
import { edit, retryWithChanges, runAgain } from "./job-edit.js";
import { contentsOf, stateOf } from "./job-words.js";
import { retry } from "./retry.js";
import { distinct, each, idOf, nameOf, pathOf, subject } from "./rows.js";
import { report } from "./toast.js";

export { idOf, nameOf };

const did = (verb) => (rows) => `${verb} ${subject(rows)}`;
const toEach = (rows, verb, body = {}) => each(rows, (row) => post(`${pathOf(row)}/${verb}`, body));
const answer = (name) => (row) => `${row.group ? pathOf(row) : `/api/v1/approvals/${row.job.approval_id}`}/${name}`;

function hold(rows) {
  function words(done) {
    const running = done.reduce((sum, { reply }) => sum + (reply.counts?.running ?? 0), 0);
    const part = done.length === 1 && done[0].group ? `${plural(done[0].reply.held, "job")} of ` : "";
    return `Held ${part}${subject(done)}.${running ? ` What runs goes on: ${plural(running, "job")}.` : ""}`;
  }
  return report(toEach(rows, "hold"), words);
}

/** A row follows edits while it is being read, so one that has changed is shown again first. */
function approve(rows) {
  const send = () => each(rows, (row) => post(answer("approve")(row), row.group ? { as_of: row.question.as_of } : {}));
  const [changed, done] = [rows.filter((row) => row.question.changed), did("Approved")];
  if (!changed.length) return report(send(), done);
  const body = changed.map(({ question }) =>
    h("div.note", h("strong", `${question.title} now asks for ${question.summary}`), h("p", capital(question.changed))),
  );
  ask({ title: `Approve ${subject(rows)}, as changed?`, body, action: "Yes, approve", dismiss: "Go back", send, done });
}

/** The reply lists the jobs that were named, as they are now, and those of a sweep that had not ended. */
function cancelled(rows, { jobs }) {
  if (!jobs.length) return `${subject(rows)} had already ended.`;
  const isOne = rows.length === 1 && !rows[0].group;
  const fate = (status, words) => {
    const count = jobs.filter((job) => job.status === status).length;
    return count > 0 && words(isOne ? subject(rows) : plural(count, "job"), count === 1);
  };
  const away = jobs.find((job) => job.unwatched)?.unwatched;
  const sentences = [
    fate("cancelled", (what) => `Cancelled ${what}.`),
    fate("running", (what, one) => `${what} ${one ? "has" : "have"} been told to stop, and ${one ? "is" : "are"} still running.`),
    away && `${capital(away)}.`,
    ...["completed", "failed"].map((status) => fate(status, (what) => `${what} had already ${status}.`)),
  ];
  return sentences.filter(Boolean).join(" ");
}

function cancel(rows) {
  const text = "What is waiting will not start. What is running is told to stop, and is killed after its grace.";
  const send = () => post("/api/v1/cancel", { jobs: rows.map(idOf) });
  confirmThat(`Cancel ${subject(rows)}?`, text, "Yes, cancel", send, (reply) => cancelled(rows, reply));
}

const sendRequeue = (rows, force) =>
  each(rows, (row) => post(`${pathOf(row)}/requeue`, { force, attempt: row.job.attempt }));

function requeue(rows) {
  const text = "It is told to stop, is killed after its grace, and then starts again from its place in the queue.";
  const done = (stopping) => `Told ${subject(stopping)} to stop, and then to wait in the queue again.`;
  confirmThat(`Requeue ${subject(rows)}?`, text, "Yes, requeue", () => sendRequeue(rows, false), done);
}

function giveUp(rows) {
  const text =
    "dibs cannot reach it, and cannot stop it. Unless it was cancelled, it goes back to its place in the queue. " +
    "Make sure that it has stopped, or it may run twice at once.";
  const done = ([{ reply }]) => `Gave up ${subject(rows)}, which ${stateOf(reply)}.`;
  confirmThat(`Give up ${subject(rows)}?`, text, "Yes, it has stopped", () => sendRequeue(rows, true), done);
}

function reprioritise(rows) {
  const hint = "From 0 to 50; higher goes first. Leave it empty for that of the owner's role.";
  async function warn() {
    const [{ job }] = rows;
    const { priority_override: now, effective_priority: effective } = await get(`/api/v1/jobs/${job.job_id}`);
    return now !== job.priority_override && `Someone set the priority to ${effective} while the form was open.`;
  }
  ask({
    warn,
    title: `Priority of ${subject(rows)}`,
    body: fields(
      field("priority", "Priority", { hint, wide: true, inputmode: "numeric", value: rows[0].job.priority_override }),
    ),
    action: "Set the priority",
    send: ({ priority }) => toEach(rows, "priority", { priority: wholeNumber("the priority", priority) ?? null }),
    done: did("Set the priority of"),
  });
}

function erase(rows) {
  async function send() {
    // A page that follows a job would go on asking for it.
    if (location.hash.startsWith("#/jobs/")) await go("#/jobs");
    const unlessGone = (error) => (error.code === "not_found" ? { deleted: 0 } : Promise.reject(error));
    return each(rows, (row) => call("DELETE", pathOf(row)).catch(unlessGone));
  }
  function words(done) {
    const count = done.reduce((sum, { reply }) => sum + (reply.deleted ?? 1), 0);
    if (!count) return `${subject(done)} had been deleted already.`;
    if (done.length > 1) return `Deleted ${plural(count, "job")}.`;
    return `Deleted ${done[0].group ? `${plural(count, "job")} of ` : ""}${subject(done)}.`;
  }
  // A filter may show a sweep for a few of its jobs, and a retry may have run since it was shown.
  const sweeps = rows.filter((row) => row.group);
  const whole = (group) => `All of “${group.name}” goes: ${contentsOf(group)}.`;
  async function warn() {
    const now = await Promise.all(sweeps.map((row) => get(pathOf(row)).catch(() => row.group)));
    const changed = now.filter((group, index) => contentsOf(group) !== contentsOf(sweeps[index].group));
    return changed.length > 0 && `That has changed since it was shown. ${changed.map(whole).join(" ")}`;
  }
  const body = [sweeps.map(({ group }) => h("p", whole(group))), h("p", "Logs are erased too, for good.")];
  const buttons = { action: "Yes, delete", danger: true, dismiss: "Go back" };
  ask({ title: `Delete ${subject(rows)}?`, body, ...buttons, warn, send, done: words });
}

function discard(rows) {
  const text = "What it wrote on its worker has not been fetched, and is removed for good. The job can then be deleted.";
  const send = () => post("/api/v1/files/release", { discard: idOf(rows[0]) });
  const done = ({ discarded }) => (discarded.length ? `Gave up the files of ${subject(rows)}.` : "It had no files left.");
  confirmThat(`Discard the files of ${subject(rows)}?`, text, "Yes, discard", send, done);
}

function reject(rows) {
  ask({
    title: `Reject ${subject(rows)}?`,
    body: fields(field("reason", "Reason", { wide: true, hint: "Its owner sees this." })),
    action: "Reject",
    danger: true,
    send: (values) => each(rows, (row) => post(answer("reject")(row), values)),
    done: did("Rejected"),
  });
}

// `covers` says whether the action on a sweep takes in one of its jobs. Without it, all are.
// `needs` names the action that must be allowed, if that is another.
const ACTIONS = {
  approve: { label: "Approve", run: approve },
  reject: { label: "Reject", run: reject },
  retry: { label: "Retry", run: retry, covers: (job, { counts }) => job.status === (counts.failed ? "failed" : "cancelled") },
  rerun: { label: "Run with changes", run: retryWithChanges, alone: true, needs: "retry" },
  again: { label: "Run again", run: runAgain, alone: true },
  release: { label: "Release", run: (rows) => report(toEach(rows, "release"), did("Released")) },
  hold: { label: "Hold", run: hold },
  edit: { label: "Edit", run: edit, alone: true },
  priority: { label: "Priority", run: reprioritise },
  requeue: { label: "Requeue", run: requeue },
  give_up: { label: "Give up", run: giveUp, alone: true },
  cancel: { label: "Cancel", run: cancel },
  discard: { label: "Discard files", run: discard, alone: true },
  delete: { label: "Delete", run: erase },
};

/** `only` narrows them to some. */
export function actionButtons(row, only = Object.keys(ACTIONS)) {
  return only
    .filter((name) => row.actions.includes(ACTIONS[name].needs ?? name))
    .map((name) => {
      const label = row.group?.counts.failed && name === "retry" ? "Retry failures" : ACTIONS[name].label;
      // Hold and Release are one button, which keeps the keyboard's focus, unless a sweep has both.
      const key = name === "release" && !row.actions.includes("hold") ? "hold" : name;
      return button(label, () => ACTIONS[name].run([row]), { key, "aria-label": `${label} ${nameOf(row)}` });
    });
}

/** Each acts on those of the rows that it applies to. */
export function bulkButtons(rows) {
  return Object.entries(ACTIONS).map(([name, { label, run, alone, covers = () => true }]) => {
    const fitting = rows.filter((row) => row.actions.includes(name));
    return fitting.length > 0 && !alone && button(`${label} ${fitting.length}`, () => run(distinct(fitting, covers)));
  });
}
