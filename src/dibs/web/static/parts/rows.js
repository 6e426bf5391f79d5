// Rows of jobs and sweeps as the subjects of an action, which is sent for each and reported by its replies.

import { plural } from "../core/format.js";
import { titleOf } from "./job-words.js";
import { toast } from "./toast.js";

export const idOf = (row) => row.group?.group_id ?? row.job.job_id;
export const nameOf = (row) => row.group?.name ?? titleOf(row.job);
export const pathOf = (row) => `/api/v1/${row.group ? "groups" : "jobs"}/${idOf(row)}`;

export function subject(rows) {
  const sweeps = rows.filter((row) => row.group).length;
  const counts = [
    [rows.length - sweeps, "job"],
    [sweeps, "sweep"],
  ].filter(([count]) => count);
  return rows.length === 1 ? `“${nameOf(rows[0])}”` : counts.map((each) => plural(...each)).join(" and ");
}

/** Leaves out the jobs whose sweep is among the rows too, if acting on the sweep `covers` them. */
export function distinct(rows, covers) {
  const sweeps = new Map(rows.filter((row) => row.group).map((row) => [idOf(row), row.group]));
  const isCovered = ({ job }) => sweeps.has(job.group_id) && covers(job, sweeps.get(job.group_id));
  return rows.filter((row) => row.group || !isCovered(row));
}

/**
 * Sends a request for each row, and returns the rows that it was done for, each with its `reply`.
 * Refusals are reported beside that, and thrown if there is nothing else.
 */
export async function each(rows, send) {
  const [done, refused] = [[], []];
  for await (const row of rows) {
    await send(row).then(
      (reply) => done.push({ ...row, reply }),
      (error) => refused.push({ row, error }),
    );
  }
  const total = done.length + refused.length;
  const causes = refused.slice(0, 3).map(({ row, error }) => `“${nameOf(row)}”: ${error.message}`);
  const words = `${refused.length} of ${total} failed. ${causes.join(". ")}`;
  if (!done.length) throw total > 1 ? new Error(words) : refused[0].error;
  if (refused.length) toast(words, { failed: true });
  return Object.assign(done, { warnings: [...new Set(done.flatMap(({ reply }) => reply.warnings ?? []))] });
}
