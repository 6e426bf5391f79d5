import { call, get, post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { dollars, moment, plural, roundDown } from "../../core/format.js";
import { may } from "../../core/session.js";
import { button, card, empty, muted, percent, table } from "../../parts/basics.js";
import { ask, confirmThat, field, fields } from "../../parts/dialog.js";
import { openEditor } from "../../parts/editor.js";
import { adminPage } from "./tabs.js";

const BUDGETS = "/api/v1/budgets";
const ACTIONS = { block: "Block the job", approve: "Ask for approval", warn: "Warn" };

export const title = () => "Budgets";
export const sources = () => ({ listing: BUDGETS });

const amountIn = (unit) => (unit === "usd" ? dollars : (hours) => plural(hours, "GPU-hour"));
const describe = ({ name, unit, limit, per, action }) =>
  `${name}'s budget of ${amountIn(unit)(limit)} a ${per} (${action})`;

function setBudget(budget = {}) {
  const body = fields(
    field("scope", "For a", { options: ["team", "user"], value: budget.scope }),
    field("name", "Name", { required: true, value: budget.name }),
    field("limit", "Limit", { required: true, type: "number", min: 0, step: "any", value: budget.limit }),
    field("unit", "In", { options: { gpu_hours: "GPU-hours", usd: "dollars" }, value: budget.unit }),
    field("per", "Each", { options: ["month", "week", "day"], value: budget.per }),
    field("action", "Past it", { options: ACTIONS, value: budget.action }),
  );
  const all = async () => (await get(BUDGETS)).budgets;
  const isAlike = (one, other) => ["scope", "name", "unit", "per"].every((key) => one[key] === other[key]);
  const rivalOf = async (wanted) => (await all()).find((other) => other.id !== budget.id && isAlike(wanted, other));
  const warn = (wanted) => rivalOf(wanted).then((rival) => rival && `This would replace ${describe(rival)}.`);
  async function save(wanted) {
    const { scope, name, limit, unit, per, action } = wanted;
    const onlyNew = !(await rivalOf(wanted));
    return post(BUDGETS, { [scope]: name, [unit]: Number(limit), per, action, id: budget.id, only_new: onlyNew });
  }
  const done = (saved) => `Set ${describe(saved)}`;
  const dialog = { title: "Set a budget", body, action: "Set" };
  if (!budget.id) return ask({ ...dialog, warn, send: save, done });
  return openEditor({
    ...dialog,
    was: budget,
    reread: async () => (await all()).find((other) => other.id === budget.id),
    warn: (changes, now) => warn({ ...now, ...changes }),
    save: (changes, now) => save({ ...now, ...changes }),
    done,
  });
}

function balance({ unit, limit, used, reserved, left, per }) {
  const amount = amountIn(unit);
  const whole = Math.max(limit, used + reserved);
  const part = (tone, share) => share > 0 && h("i", { class: tone, style: { width: percent(share, whole) } });
  const parts = [part(left > 0 ? "running" : "failed", used), part("pending", reserved)];
  const words = [
    h("strong", `${amount(roundDown(left))} left`),
    ` of ${amount(limit)} a ${per}`,
    reserved > 0 && `; unfinished jobs reserve ${amount(reserved)}`,
  ];
  return h("div.progress", h("div.bar", parts), h("span", words));
}

function actions(budget) {
  const erase = () =>
    confirmThat(
      `Delete this budget of ${budget.name}?`,
      "Jobs that it holds back can then start.",
      "Yes, delete",
      () => call("DELETE", `${BUDGETS}/${budget.id}`),
      "Deleted the budget",
    );
  return h(
    "div.tools",
    button("Edit", () => setBudget(budget)),
    button("Delete", erase),
  );
}

export function view({ listing: { budgets } }) {
  const manages = may(`POST ${BUDGETS}`);
  const columns = [
    ["For", (budget) => [h("span.title", budget.name), muted(` ${budget.scope}`)], "lead"],
    ["Balance", balance, "fill lead"],
    ["Past it", (budget) => ACTIONS[budget.action], "tight"],
    ["Starts afresh", (budget) => moment(budget.period_end), "tight"],
    manages && ["", actions, "actions"],
  ];
  const none = manages
    ? "There are no budgets. Set one to cap the dollars or GPU-hours of a person or a team."
    : "No budget binds you.";
  const content = budgets.length ? table(columns, budgets, (budget) => budget.id) : empty(none);
  return adminPage(
    "Budgets",
    card("Budgets", manages && button("Set a budget", () => setBudget(), { kind: "primary" }), content),
  );
}
