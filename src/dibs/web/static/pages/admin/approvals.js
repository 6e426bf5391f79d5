import { DASHBOARD, withQuery } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { ago, capital, dollars, moment, number } from "../../core/format.js";
import { may, viewer } from "../../core/session.js";
import { badge, card, empty, muted, table } from "../../parts/basics.js";
import { actionButtons, idOf } from "../../parts/job-actions.js";
import { groupLink, idLink, jobLink, standing } from "../../parts/job-words.js";
import { RULES, rulesCard } from "./rules.js";
import { adminPage } from "./tabs.js";

const TONES = { approved: "completed", rejected: "failed" };

export const title = () => "Approvals";

export function sources() {
  const everyones = may("POST /api/v1/approvals/{request_id}/approve");
  return {
    open: withQuery(`${DASHBOARD}/jobs`, { status: "blocked", user: everyones ? null : viewer.me.name }),
    recent: "/api/v1/approvals",
    rules: may(`GET ${RULES}`) && RULES,
  };
}

const what = (request) => [
  h("div.title", request.summary),
  h("div.sub", idLink(request.job_id), h("span", request.user)),
];

function waiting({ rows }) {
  if (!rows.length) return empty("Nothing awaits approval. A job does when it meets a rule, or would pass a budget.");
  const about = ({ job, group, question }) => [
    group ? groupLink(group) : jobLink(job),
    h("div.sub", h("span", job.user), question?.changed && badge("Changed", "blocked")),
  ];
  const hours = ({ question }) => question && (question.gpu_hours == null ? "Unbounded" : number(question.gpu_hours));
  const columns = [
    ["Job", about, "lead"],
    ["What and why", (row) => [standing(row.job), row.question?.changed && h("div.sub", capital(row.question.changed))]],
    ["GPU-hours", hours, "number"],
    ["Cost", ({ question }) => (question?.estimated_cost ? dollars(question.estimated_cost) : "–"), "number"],
    ["Asked", (row) => ago(row.job.queued_at), "tight"],
    ["", (row) => h("div.tools", actionButtons(row, ["reject", "approve"])), "actions"],
  ];
  return table(columns, rows, idOf);
}

function answered({ approvals }) {
  const closed = approvals.filter((request) => request.status !== "pending");
  const columns = [
    ["Job", what, "lead"],
    ["Answer", (request) => badge(capital(request.status), TONES[request.status] ?? "cancelled")],
    ["By", (request) => [request.reviewer, request.reviewed_at && muted(` ${moment(request.reviewed_at)}`)]],
    ["Notes", (request) => request.review_notes],
  ];
  return (
    closed.length > 0 &&
    card(
      "Answered",
      null,
      table(columns, closed, (request) => request.id),
    )
  );
}

export function view({ open, recent, rules }) {
  return adminPage(
    "Approvals",
    card("Awaiting approval", open.more && h("a", { href: "#/jobs?status=blocked" }, "Show all"), waiting(open)),
    rules && rulesCard(rules),
    answered(recent),
  );
}
