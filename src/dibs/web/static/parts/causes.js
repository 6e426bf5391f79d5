// Why a sweep's jobs failed: each cause once, with its jobs, and a way to run those again.

import { post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, plural } from "../core/format.js";
import { link } from "../core/route.js";
import { viewer } from "../core/session.js";
import { button, card, muted } from "./basics.js";
import { copyable } from "./copy.js";
import { retryWithChanges } from "./job-edit.js";
import { idLink, surprise } from "./job-words.js";
import { report } from "./toast.js";

const LINES = 3;

const retrying = new Set();

async function retry(groupId, cause) {
  if (retrying.has(cause)) return;
  retrying.add(cause);
  const done = (reply) => `Retried ${plural(reply.count, "job")}.${surprise(reply)}`;
  await report(post(withQuery(`/api/v1/groups/${groupId}/retry`, { cause }), {}), done);
  retrying.delete(cause);
}

const jobsWith = (group, cause) => link("/jobs", { group: group.group_id, cause });

function others(group, shown) {
  const left = group.causes.length + group.other_causes - shown;
  return left > 0 && h("p.aside", `And ${plural(left, "more cause")}.`);
}

/** The commonest causes in a line each, for where a sweep is one row among others. */
export function causeLines(group) {
  const line = ({ cause, count, error_line: text }) =>
    h("li", { key: cause }, h("a", { href: jobsWith(group, cause) }, `${number(count)} ×`), h("span.error-line", { title: text }, text));
  const shown = group.causes.slice(0, LINES);
  return shown.length > 0 && h("div.cause-lines", h("ul", shown.map(line)), others(group, shown.length));
}

export function causesCard(row) {
  const { group, actions } = row;
  function item({ cause, count, error_line: text, job_ids: ids }) {
    const label = `Retry ${plural(count, "job")}`;
    const again = button(label, () => retry(group.group_id, cause), { "aria-label": `${label} that failed with ${text}` });
    const changed = button("With changes", () => retryWithChanges([row], cause), { "aria-label": `With changes, run those that failed with ${text}` });
    return h(
      "li",
      { key: cause },
      h("div.line", h("div.error-line", text), h("div.tools", actions.includes("retry") && [again, changed])),
      h("div.sub", h("a", { href: jobsWith(group, cause) }, plural(count, "job")), ids.map(idLink), count > ids.length && muted("…")),
    );
  }
  const count = group.causes.length + group.other_causes;
  const list = h("ul.items.causes", group.causes.map(item));
  return count > 0 && card("Failures", muted(plural(count, "cause")), list, others(group, group.causes.length), whyNotHere(row));
}

/** Tells the owner of failed jobs that the page does not offer to retry how to run them again. */
function whyNotHere({ job, group, actions }) {
  if (actions.includes("retry") || job.user !== viewer.me.name || !viewer.may_submit) return null;
  if (job.config_name) return h("p.aside", "Their environment has been erased, with their config. Submit that anew.");
  return [
    h("p.aside", "Their environment has been erased. This runs them again with that of your terminal:"),
    copyable(`dibs retry ${group.group_id} --failed`, "the retry command"),
  ];
}
