// How a job, or a sweep, is put into words and marks.

import { h } from "../core/dom.js";
import { capital, duration, number, plural, ranges, size } from "../core/format.js";
import { link } from "../core/route.js";
import { badge, muted, percent } from "./basics.js";
import { worded } from "./wording.js";

export const STATUS_WORDS = {
  running: "Running",
  pending: "Queued",
  blocked: "Needs approval",
  failed: "Failed",
  completed: "Completed",
  cancelled: "Cancelled",
};
const PROGRESS_ORDER = ["completed", "failed", "cancelled", "running", "blocked", "held", "pending"];

export function statusBadge({ status, held, stopping }) {
  if (stopping) return badge("Stopping", "blocked");
  return held && status === "pending" ? badge("Held", "cancelled") : badge(STATUS_WORDS[status], status);
}

/** A sweep reads as held only if nothing of it is free to start. */
export const sweepBadge = ({ status, held, counts }) => statusBadge({ status, held: held >= counts.pending + counts.blocked });

const STATES = { pending: "is queued", blocked: "needs approval", running: "is running", cancelled: "was cancelled" };

/** Words that follow "which", for a job or a sweep. */
export const stateOf = ({ status, stopping }) => (stopping ? "is stopping" : (STATES[status] ?? status));

export const titleOf = (job) => job.metadata.run_name;
export const idLink = (id) => h("a.id", { href: `#/jobs/${id}` }, id);

/** A job's number, or a sweep's, as every look-up takes it. In an array, that is the array's with the job's index. */
export function numberOf({ number: own, group_number: ofGroup, array_index: index }) {
  const text = ofGroup != null && index != null ? `${ofGroup}_${index}` : own;
  return text != null && h("span.id", { title: "Its number" }, `#${text}`);
}

export const retriedAs = (retry) => [
  "Retried as ",
  retry.deleted ? h("span.id", retry.job_id) : idLink(retry.job_id),
  `, which ${stateOf(retry)}${retry.deleted ? ", and was deleted" : ""}`,
];

/** Someone else's job has no page to lead to. */
export function jobLink(job) {
  return job.redacted ? h("span.title", titleOf(job)) : h("a.title", { href: `#/jobs/${job.job_id}` }, titleOf(job));
}

export const groupLink = (group, query) =>
  h("a.title", { href: link("/jobs", { ...query, group: group.group_id }) }, group.name);

export const sweepValues = (job) => Object.entries(job.values).map(([name, value]) => `${name}=${value}`);

export function gpusAsked({ request }) {
  if (!request.gpus) return null;
  const part = request.gpu_share ? size(request.gpu_share) : request.gpus < 1 && request.gpus;
  const whole = request.gpu_model ? `${request.gpus} × ${request.gpu_model}` : plural(request.gpus, "GPU");
  const each = part ? `${part} of one ${request.gpu_model ?? "GPU"}` : whole;
  return request.nodes > 1 ? `${request.nodes} nodes, ${each} each` : each;
}

export const cardsOf = (gpus, fraction) => `${fraction < 1 ? `${fraction} of ` : ""}GPU ${ranges(gpus)}`;

export function placeOf(nodes, gpus, fraction) {
  return nodes.length === 1 && gpus.length ? `${nodes[0]}, ${cardsOf(gpus, fraction)}` : nodes.join(", ");
}

export function forecast(job) {
  const seconds = job.estimated_wait_seconds;
  if (seconds == null) return null;
  return seconds < 1 ? "Due to start" : `Starts in about ${duration(seconds, seconds < 3600 ? 1 : 2)}`;
}

/** What a failed job's output says of why, unless that adds nothing to how it ended. */
export function errorLine({ error_line: text, error_message: ending }) {
  return text && text !== ending && h("div.error-line", { title: text }, text);
}

/** The one thing most worth knowing: why it waits, where it runs, or why it failed. */
export function standing(job) {
  if (job.waiting) {
    const start = forecast(job) ?? job.no_forecast;
    return [worded(job.waiting.message), start && h("span.forecast", { class: job.no_forecast && "none" }, start)];
  }
  if (job.status === "running")
    return worded(job.unwatched ?? job.stop_cause ?? job.warnings.at(-1) ?? `on ${placeOf(job.nodes, job.allocated_gpus, job.gpu_fraction)}`);
  if (job.status === "completed") return muted(`On ${placeOf(job.nodes, job.allocated_gpus, job.gpu_fraction)}`);
  if (errorLine(job)) return errorLine(job);
  return (
    job.error_message && h("span", { class: job.status === "failed" ? "bad-ink" : "muted" }, capital(job.error_message))
  );
}

/** A sentence to add to a submission's or a retry's reply, if the job neither runs nor is queued. */
export function surprise({ status, reason, count }) {
  const subject = count > 1 ? "The first" : "It";
  if (status === "blocked") return ` ${subject} needs approval.`;
  if (status === "cancelled") return ` ${subject} was ${reason}.`;
  return status === "failed" ? ` ${subject} has failed: ${reason}.` : "";
}

export const sizeOf = (group) => Object.values(group.counts).reduce((sum, count) => sum + count, 0);

/** A sweep's jobs in words, with those that retries have replaced. */
export function contentsOf({ counts, retried }) {
  const total = (status) => counts[status] + (retried[status] ?? 0);
  const present = Object.keys(STATUS_WORDS).filter(total);
  return present.map((status) => `${number(total(status))} ${STATUS_WORDS[status].toLowerCase()}`).join(", ");
}

export function progress(group) {
  const held = Math.min(group.held, group.counts.pending);
  const counts = { ...group.counts, held, pending: group.counts.pending - held };
  const present = PROGRESS_ORDER.filter((status) => counts[status]);
  const part = (status) => h("i", { key: status, class: status, style: { width: percent(counts[status], sizeOf(group)) } });
  const words = present.map((status) => `${number(counts[status])} ${(STATUS_WORDS[status] ?? status).toLowerCase()}`);
  if (group.deleted) words.push(`${number(group.deleted)} since deleted`);
  // A retry takes its job's place in the counts, and these links lead to the jobs that it replaced.
  const replaced = Object.entries(group.retried).map(([status, count]) => [
    " · ",
    h("a", { href: link("/jobs", { group: group.group_id, status }) }, `${number(count)} ${status} before`),
  ]);
  return h("div.progress", h("div.bar", present.map(part)), h("span", words.join(" · "), replaced));
}
