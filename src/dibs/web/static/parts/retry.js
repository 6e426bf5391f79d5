// Running jobs again: each after those that it follows, and none a second time without asking.

import { post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital } from "../core/format.js";
import { link } from "../core/route.js";
import { ask } from "./dialog.js";
import { retriedAs, surprise } from "./job-words.js";
import { each, nameOf, pathOf, subject } from "./rows.js";
import { announce, toast } from "./toast.js";

const pathToRetry = (row, again) =>
  withQuery(`${pathOf(row)}/retry`, row.group ? { failed: row.group.counts.failed > 0 } : { once: !again });
const follows = ({ job }) => [job.after, job.after_any, job.after_failed].flat().length > 0;

/** Rejects if the row's retry would be cancelled at once, for a job that it follows. */
async function checkFollower(row) {
  if (row.job.after.length > 0) await post(pathToRetry(row, true), { dry_run: true });
}

/** Yields each row once it could run. Only the server knows which retry stands for a job that is followed. */
async function* inOrder(rows) {
  const left = rows.toSorted((a, b) => follows(a) - follows(b) || a.job.id - b.job.id);
  const couldRun = (row) => checkFollower(row).then(() => true, () => false);
  while (left.length > 0) {
    let next = 0;
    while (left.length > 1 && next < left.length && !(await couldRun(left[next]))) next++;
    yield* next < left.length ? left.splice(next, 1) : left.splice(0);
  }
}

async function send(rows, again) {
  const done = await each(inOrder(rows), (row) =>
    checkFollower(row).then(() => post(pathToRetry(row, again.includes(row)), {})),
  );
  const [{ group, reply }] = done;
  const notes = done.map((row) => surprise(row.reply) && `“${nameOf(row)}”:${surprise(row.reply)}`).filter(Boolean);
  if (done.length > 1) toast([`Retried ${subject(done)}.`, ...notes.slice(0, 3)].join(" "));
  else if (!group) toast(`Retried ${subject(done)} as ${reply.job_id}.${surprise(reply)}`, { href: `#/jobs/${reply.job_id}` });
  else {
    const jobs = `${reply.count} of the jobs of ${subject(done)}`;
    toast(`Retried ${jobs}.${surprise(reply)}`, { href: link("/jobs", { group: reply.group_id }) });
  }
  announce(done);
}

function askFirst(rows, again, body) {
  const title = `Retry ${subject(again)} again?`;
  ask({ title, body, action: "Yes, retry again", dismiss: "Go back", send: () => send(rows, again) });
}

export function retry(rows) {
  const again = rows.filter((row) => !row.group && row.retry);
  const note = (row) =>
    h(
      "p",
      `“${nameOf(row)}”: `,
      retriedAs(row.retry),
      ".",
      !row.retry.is_terminal && " Another copy would run beside that one.",
    );
  if (again.length > 0) return askFirst(rows, again, again.map(note));
  return send(rows, []).catch((error) => {
    if (error.code === "outdated") askFirst(rows, rows, h("p", `${capital(error.message)}.`));
    else toast(error.message, { failed: true });
  });
}
