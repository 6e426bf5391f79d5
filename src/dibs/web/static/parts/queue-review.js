// Changes to queues are applied only with the effect that was shown for them.

import { get, post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, duration, number } from "../core/format.js";
import { muted } from "./basics.js";
import { notes, review } from "./dialog.js";
import { changeTable } from "./editor.js";
import { titleOf } from "./job-words.js";
import { toast } from "./toast.js";

const MOST_LISTED = 20;

async function listed(title, tone, items, describe) {
  const named = async (item) => {
    const job = await get(withQuery("/api/v1/lookup", { job: item.job }));
    const when = item.in_seconds >= 1 && h("strong", ` in ${duration(item.in_seconds)}`);
    return h("li", h("span.title", titleOf(job)), ` of ${job.user} `, h("span.id", job.job_id), when, muted(describe(item)));
  };
  return [
    h("h3", h("span.dot", { class: tone }), `${title} ${items.length ? number(items.length) : "nothing"}`),
    h("ul", await Promise.all(items.slice(0, MOST_LISTED).map(named)), items.length > MOST_LISTED && h("li", "…")),
  ];
}

async function describe({ queues, warnings, effect }) {
  const name = ({ queue, field }) => (queues.length > 1 ? `${queue}: ${field}` : field);
  const changes = effect.changes.map((change) => [name(change), change.before, change.after]);
  const why = ({ cause, anyway }) => `: ${cause}${anyway ? " (also without this change)" : ""}`;
  return h(
    "div.effect",
    // What does harm comes first, where it is in view on any screen.
    await listed("Would evict", "failed", effect.evict, why),
    await listed("Would start", "running", effect.start, ({ nodes }) => ` on ${nodes.join(", ")}`),
    notes(warnings),
    h(
      "p",
      queues.map(({ name, result }) => `Queue ${name} would be ${result}. `),
    ),
    changes.length > 0 && changeTable(changes),
  );
}

/**
 * Gives a dialog its Preview and its Apply. `requestOf(values)` makes the body of a request to apply
 * queues. `afterwards(values)` is awaited once they are applied.
 */
export function previewAndApply(requestOf, afterwards) {
  const send = (values, more) => post("/api/v1/queues", { ...requestOf(values), ...more });
  async function preview(values, note) {
    const reply = await send(values, { dry_run: true });
    return review(reply.effect.digest, note, await describe(reply));
  }
  async function submit(values, digest) {
    const again = "Apply again to go ahead.";
    if (!digest) return preview(values, h("p.again", `Nothing has changed yet. ${again}`));
    try {
      const { queues } = await send(values, { expect: digest });
      toast(queues.map(({ name, result }) => `Queue ${name} is ${result}.`).join(" "));
    } catch (error) {
      if (error.code !== "outdated") throw error;
      return preview(values, h("p.again.bad-ink", { role: "alert" }, `${capital(error.message)}. ${again}`));
    }
    return void (await afterwards?.(values));
  }
  return { action: "Apply", submit, other: { label: "Preview", run: (values) => preview(values) } };
}
