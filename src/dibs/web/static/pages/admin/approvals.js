import { DASHBOARD, call, post, withQuery } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { ago, capital, dollars, moment, number } from "../../core/format.js";
import { may, viewer } from "../../core/session.js";
import { badge, button, card, empty, muted, table } from "../../parts/basics.js";
import { ask, confirmThat, field, fields } from "../../parts/dialog.js";
import { actionButtons, idOf } from "../../parts/job-actions.js";
import { groupLink, idLink, jobLink, standing } from "../../parts/job-words.js";
import { report } from "../../parts/toast.js";
import { adminPage } from "./tabs.js";

const RULES = "/api/v1/approval-rules";
const CONDITIONS = {
  cost_exceeds: "Its cost in dollars is above",
  gpu_hours_exceed: "Its GPU-hours can pass",
  hardware_type: "Its hardware matches",
  provider: "Its provider is",
  user_level: "Its submitter's role is below",
  daily_jobs_exceed: "Its submitter's jobs in a day pass",
  first_job: "It is its submitter's first",
  config_pattern: "Its config's name matches",
};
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

function addRule() {
  const body = fields(
    field("name", "Name", { wide: true, required: true }),
    field("condition", "A job needs approval if", { options: CONDITIONS }),
    field("threshold", "Threshold", { hint: "Like 50, h100*, replicate or lead" }),
    field("required_approver_level", "Who may approve", {
      options: { lead: "A lead or an admin", admin: "Only an admin" },
    }),
    field("exempt", "Exempt", { options: { "": "Nobody", admin: "Admins", "lead admin": "Leads and admins" } }),
  );
  const done = (rule) => (rule.is_new ? `Added the rule ${rule.name}.` : `The rule ${rule.name} was there already.`);
  const send = ({ exempt, ...rule }) => post(RULES, { ...rule, exempt_levels: exempt?.split(" ") });
  ask({ title: "Add a rule", body, action: "Add", send, done });
}

function ruleTable({ rules }) {
  if (!rules.length)
    return empty("There are no rules, so a job needs approval only if it asks for it, or a budget says so.");
  const change = ({ id, name, is_active: active }) =>
    h(
      "div.tools",
      button(active ? "Turn off" : "Turn on", () =>
        report(call("PATCH", `${RULES}/${id}`, { is_active: !active }), `Turned ${name} ${active ? "off" : "on"}`),
      ),
      button("Delete", () =>
        confirmThat(
          `Delete ${name}?`,
          "Its open requests stay.",
          "Yes, delete",
          () => call("DELETE", `${RULES}/${id}`),
          `Deleted ${name}`,
        ),
      ),
    );
  const scope = (rule) => [
    rule.applies_to_provider && `; only at ${rule.applies_to_provider}`,
    rule.applies_to_level && `; only for the role ${rule.applies_to_level}`,
    rule.exempt_levels.length > 0 && `; exempts ${rule.exempt_levels.join(", ")}`,
  ];
  const columns = [
    ["Rule", (rule) => [h("span.title", rule.name), " ", !rule.is_active && badge("Off", "cancelled")], "lead"],
    ["Condition", (rule) => [`${CONDITIONS[rule.condition]} ${rule.threshold}`, muted(scope(rule))]],
    ["Approver", (rule) => rule.required_approver_level],
    may(`POST ${RULES}`) && ["", change, "actions"],
  ];
  return table(columns, rules, (rule) => rule.id);
}

export function view({ open, recent, rules }) {
  return adminPage(
    "Approvals",
    card("Awaiting approval", open.more && h("a", { href: "#/jobs?status=blocked" }, "Show all"), waiting(open)),
    rules && card("Rules", may(`POST ${RULES}`) && button("Add a rule", addRule), ruleTable(rules)),
    answered(recent),
  );
}
