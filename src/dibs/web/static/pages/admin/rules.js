// The rules that make a job wait for approval: their table, their form and their order.

import { call, get, post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { may } from "../../core/session.js";
import { badge, button, card, empty, muted, table } from "../../parts/basics.js";
import { ask, confirmThat, field, fields } from "../../parts/dialog.js";
import { openEditor } from "../../parts/editor.js";
import { report } from "../../parts/toast.js";

export const RULES = "/api/v1/approval-rules";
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
const APPROVERS = { lead: "A lead or an admin", admin: "Only an admin" };
const EXEMPT = { "": "Nobody", admin: "Admins", "admin lead": "Leads and admins" };
const PROVIDERS = { "": "Anywhere", local: "In the lab", replicate: "In the cloud" };
const ROLES = { "": "Anyone", viewer: "Viewers", researcher: "Researchers", lead: "Leads", admin: "Admins" };

const inForm = (rule) => ({ ...rule, exempt: rule.exempt_levels.toSorted().join(" ") });
const fromForm = ({ exempt, ...rule }) => ({ ...rule, exempt_levels: exempt && exempt.split(" ") });

function ruleFields(rule = {}) {
  const choose = (name, label, options) => field(name, label, { options, value: rule[name] });
  return fields(
    field("name", "Name", { wide: true, required: true, value: rule.name }),
    choose("condition", "A job needs approval if", CONDITIONS),
    field("threshold", "Threshold", { hint: "Like 50, h100*, replicate or lead", value: rule.threshold }),
    choose("required_approver_level", "Who may approve", APPROVERS),
    // The command line can exempt any set of roles.
    choose("exempt", "Exempt", rule.exempt ? { [rule.exempt]: rule.exempt, ...EXEMPT } : EXEMPT),
    choose("applies_to_provider", "For jobs that run", PROVIDERS),
    choose("applies_to_level", "For jobs of", ROLES),
  );
}

function addRule() {
  const done = (rule) => (rule.is_new ? `Added the rule ${rule.name}.` : `The rule ${rule.name} was there already.`);
  ask({ title: "Add a rule", body: ruleFields(), action: "Add", send: (values) => post(RULES, fromForm(values)), done });
}

function editRule(rule) {
  const [path, was] = [`${RULES}/${rule.id}`, inForm(rule)];
  openEditor({
    title: `Edit ${rule.name}`,
    body: ruleFields(was),
    was,
    reread: () => get(path).then(inForm),
    save: (changes) => call("PATCH", path, fromForm(changes)),
    done: (saved) => `Changed the rule ${saved.name}.`,
  });
}

/** The rules that one can change places with. Those that need an admin always come first. */
const peersOf = (rule, rules) => rules.filter((other) => other.required_approver_level === rule.required_approver_level);

/** Moves a rule by `step` places among the rules as they are now. Resolves to its place among all. */
async function move(id, step) {
  const [rule, { rules }] = [await get(`${RULES}/${id}`), await get(RULES)];
  const peers = peersOf(rule, rules);
  const from = peers.findIndex((other) => other.id === id);
  peers.splice(Math.max(0, from + step), 0, ...peers.splice(from, 1));
  // From the last one up, each is raised just above the one below it, if it is not before it already.
  let below = null;
  for (let each of peers.toReversed()) {
    const isBefore = !below || each.priority > below.priority || (each.priority === below.priority && each.id < below.id);
    if (!isBefore) each = await call("PATCH", `${RULES}/${each.id}`, { priority: below.priority + 1 });
    below = each;
  }
  return (await get(RULES)).rules.findIndex((other) => other.id === id) + 1;
}

function actions(rule, rules) {
  const [{ id, name, is_active: active }, peers] = [rule, peersOf(rule, rules)];
  const path = `${RULES}/${id}`;
  const arrow = (mark, way, step) =>
    peers.length > 1 &&
    button(mark, () => report(move(id, step), (place) => `The rule ${name} is now number ${place}.`), {
      "aria-label": `Move ${name} ${way}`,
      disabled: !peers[peers.indexOf(rule) + step],
    });
  const toggle = () => report(call("PATCH", path, { is_active: !active }), `Turned ${name} ${active ? "off" : "on"}`);
  const erase = () =>
    confirmThat(`Delete ${name}?`, "Its open requests stay.", "Yes, delete", () => call("DELETE", path), `Deleted ${name}`);
  return h(
    "div.tools",
    arrow("↑", "up", -1),
    arrow("↓", "down", 1),
    button("Edit", () => editRule(rule), { "aria-label": `Edit ${name}` }),
    button(active ? "Turn off" : "Turn on", toggle),
    button("Delete", erase),
  );
}

function ruleTable(rules) {
  const scope = (rule) => [
    rule.applies_to_provider && `; only ${PROVIDERS[rule.applies_to_provider].toLowerCase()}`,
    rule.applies_to_level && `; only for ${ROLES[rule.applies_to_level].toLowerCase()}`,
    rule.exempt_levels.length > 0 && `; exempts ${rule.exempt_levels.join(", ")}`,
  ];
  const columns = [
    ["Rule", (rule) => [h("span.title", rule.name), " ", !rule.is_active && badge("Off", "cancelled")], "lead"],
    ["Condition", (rule) => [`${CONDITIONS[rule.condition]} ${rule.threshold}`, muted(scope(rule))]],
    ["Approver", (rule) => rule.required_approver_level],
    may(`POST ${RULES}`) && ["", (rule) => actions(rule, rules), "actions"],
  ];
  const order = "The first rule that a job meets is the one that counts. Those that need an admin come first.";
  return [table(columns, rules, (rule) => rule.id), rules.length > 1 && h("p.aside", order)];
}

export function rulesCard({ rules }) {
  const none = "There are no rules, so a job needs approval only if it asks for it, or a budget says so.";
  return card("Rules", may(`POST ${RULES}`) && button("Add a rule", addRule), rules.length ? ruleTable(rules) : empty(none));
}
