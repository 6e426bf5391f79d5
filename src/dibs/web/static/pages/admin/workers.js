// The forms that add a worker, give the line with which it joins, and remove it.

import { call, post, withQuery } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { commandLine, plural } from "../../core/format.js";
import { viewer } from "../../core/session.js";
import { copyField } from "../../parts/copy.js";
import { ask, confirmThat, field, fields, notes, openDialog } from "../../parts/dialog.js";

export const WORKERS = "/api/v1/workers";

/** Gives the line with the flags that decide which jobs the worker takes, and says what they come to. */
function showJoinLine({ name, connection_command: command, warnings }, node = {}) {
  const was = { shared_fs: node.shared_fs };
  function body(values) {
    const { shared_fs: shares, trust } = values ?? was;
    const flags = [...(shares ? ["--shared-fs"] : []), ...(trust ? ["--trust", trust.replace(/[\s,]+/g, ",")] : [])];
    const takes = shares
      ? "It will take any job that fits."
      : "As it stands, it takes no ordinary job: only those sent to a worker, those with a snapshot, and training configs.";
    return [
      fields(
        field("shared_fs", "It sees people's files, at the same paths", {
          type: "checkbox",
          checked: Boolean(shares),
          hint: "As with homes on NFS. A command needs its directory.",
        }),
        viewer.team_mode &&
          field("trust", "If it does not run as root, it trusts", {
            wide: true,
            placeholder: "Only the server's own account",
            hint: "Like ada,bob, or all. Their jobs run as its account, and can do all that it can.",
          }),
      ),
      h("p.note", { class: !shares && "warning" }, takes),
      h("p", "Run this on that machine. It holds the worker's token."),
      fields(copyField("secret", "Shown only now", `${command} ${commandLine(flags)}`.trim(), "the line")),
      notes(warnings),
    ];
  }
  openDialog({ title: `Connect ${name}`, body, wide: true });
}

export function addWorker() {
  const kinds = { persistent: "Stays, and takes job after job", ephemeral: "Takes one job, and leaves" };
  const body = fields(field("name", "Name", { required: true }), field("worker_type", "Kind", { options: kinds }));
  ask({ title: "Add a worker", body, action: "Add", send: (values) => post(WORKERS, values).then(showJoinLine) });
}

export function replaceToken(node) {
  confirmThat(`Replace the token of ${node.name}?`, "The old one stops working.", "Yes, replace", () =>
    post(`${WORKERS}/${node.worker_id}/token`).then((made) => showJoinLine(made, node)),
  );
}

export function removeWorker({ name, worker_id: id, running_jobs: count, status }) {
  // One that has only just been cut off still counts as connecting.
  const isAway = ["offline", "connecting"].includes(status);
  const jobs = isAway
    ? ` It is away, and may still run ${plural(count, "job")}, which dibs cannot stop.`
    : ` It runs ${plural(count, "job")}. To let its work finish, drain it and remove it later.`;
  const fate = isAway
    ? "Its jobs are queued again at once: make sure that they have stopped, or they may run twice."
    : "Its jobs are stopped, and queued again.";
  const hint = `${fate} Results that nobody has fetched stay on that machine, out of dibs's reach.`;
  ask({
    title: `Remove ${name}?`,
    body: [
      h("p", "Its token stops working.", count > 0 && jobs),
      fields(field("force", "Remove it by force", { type: "checkbox", required: count > 0, hint })),
    ],
    action: "Yes, remove",
    danger: true,
    dismiss: "Go back",
    send: ({ force }) => call("DELETE", withQuery(`${WORKERS}/${id}`, { force: force && true })),
    done: `Removed ${name}`,
  });
}
