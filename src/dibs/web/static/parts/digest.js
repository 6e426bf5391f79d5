// What has ended lately, and why what failed did so.

import { h } from "../core/dom.js";
import { ago, capital, duration, number, plural } from "../core/format.js";
import { link } from "../core/route.js";
import { viewer } from "../core/session.js";
import { muted } from "./basics.js";
import { causeLines } from "./causes.js";
import { actionButtons, idOf } from "./job-actions.js";
import { errorLine, groupLink, jobLink, progress, sweepValues } from "./job-words.js";
import { styledLine } from "./log.js";
import { Terminal } from "./terminal.js";

const LAST_LINES = 3;

function lastWords(text) {
  const terminal = new Terminal();
  terminal.write(text);
  const lines = terminal.lines.filter((line) => line.chars.join("").trim()).slice(-LAST_LINES);
  return (
    lines.length > 0 &&
    h(
      "div.last-words",
      lines.map((line) => h("div", styledLine(line))),
    )
  );
}

function failure({ row, last_words: words }) {
  const { job, group } = row;
  const cause = job.error_message && h("span.bad-ink", capital(job.error_message));
  const hasSeveral = group?.causes.length > 1;
  return h(
    "li",
    { key: idOf(row) },
    h(
      "div.line",
      h(
        "div",
        group ? groupLink(group, { status: "failed" }) : jobLink(job),
        " ",
        muted(`${job.user} · ${ago(job.completed_at)}`),
      ),
      h("div.tools", actionButtons(row, ["retry"])),
    ),
    group && progress(group),
    hasSeveral && causeLines(group),
    !hasSeveral && h(
      "div.cause",
      group && !job.redacted && [h("a", { href: `#/jobs/${job.job_id}` }, sweepValues(job).join(", ")), ": "],
      cause,
      job.duration_seconds != null && muted(cause ? " after " : "After ", duration(job.duration_seconds)),
    ),
    !hasSeveral && errorLine(job),
    !hasSeveral && words && lastWords(words),
  );
}

function success(row) {
  const { job, group } = row;
  return h(
    "li",
    { key: idOf(row) },
    h(
      "div.line",
      h("div", group ? groupLink(group) : jobLink(job), " ", muted(`${job.user} · ${ago(job.completed_at)}`)),
      !group && muted(duration(job.duration_seconds)),
    ),
    group && progress(group),
  );
}

/** `query` is what the Jobs page needs to show the same jobs. */
export function digest({ counts, retried, failures, completed }, query) {
  const nothing = query.user ? "Nothing of yours" : viewer.sees_all_jobs ? "Nothing" : "Nothing that you can see";
  const title = (status, text) =>
    h(
      "h3",
      h("span.dot", { class: counts[status] > 0 && status }),
      counts[status] ? h("a", { href: link("/jobs", { ...query, status }) }, text) : text,
    );
  const cancelled = h(
    "a",
    { href: link("/jobs", { ...query, status: "cancelled" }) },
    `${plural(counts.cancelled, "job")} cancelled`,
  );
  const notListed = `Not listed: ${plural(retried, "failure")} that ${retried === 1 ? "was" : "were"} retried.`;
  return h(
    "div.digest",
    h(
      "div",
      title("failed", counts.failed ? `${number(counts.failed)} failed` : `${nothing} failed`),
      h("ul.items", failures.map(failure)),
      retried > 0 && h("p.aside", failures.length ? notListed : "Each has been retried."),
    ),
    h(
      "div",
      title("completed", counts.completed ? `${number(counts.completed)} completed` : `${nothing} completed`),
      h("ul.items", completed.map(success)),
      counts.cancelled > 0 && h("p.aside", cancelled),
    ),
  );
}
