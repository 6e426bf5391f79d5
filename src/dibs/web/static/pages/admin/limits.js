import { call } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { capital } from "../../core/format.js";
import { redraw } from "../../core/screen.js";
import { may } from "../../core/session.js";
import { card } from "../../parts/basics.js";
import { toast } from "../../parts/toast.js";
import { adminPage } from "./tabs.js";

const GROUPS = {
  "The lab's machines": {
    local_job_max_concurrent: "GPU jobs at once on the server's machine (until it is set, only training configs)",
    local_gpu_max_concurrent: "GPUs that those may hold",
    cpu_job_max_concurrent: "Jobs without GPUs or CPUs, on each node",
    default_time_limit: "Time limit of a job that states none",
    max_time_limit: "Longest time limit",
  },
  Fairness: {
    enable_fair_share: "Fair share: who has used least goes first",
    fair_share_half_life: "Half-life of past use",
    user_max_gpus: "GPUs that one person may hold",
    preemption: "Higher priority evicts lower in its queue",
    min_runtime_seconds: "Shortest run before an eviction",
  },
  "The cloud": {
    max_concurrent: "Cloud jobs at once",
    user_max_concurrent: "Of those, for one person",
    team_max_concurrent: "Of those, for one team",
  },
  Access: {
    job_visibility: "Whose jobs a researcher sees",
    viewers_can_submit: "Viewers may submit",
  },
  "Signing up by Unix group": {
    signup_groups: "Groups whose members become users, each GROUP or GROUP:TEAM",
    signup_role: "Their role",
    signup_team: "Their team, if their group names none",
    signup_gpu_hours: "Each one's budget of GPU-hours",
    signup_usd: "Each one's budget of dollars",
    signup_budget_per: "The period of those budgets",
    signup_budget_action: "For a job that would go over one",
  },
  "Logs of ended jobs": {
    max_log_age: "Removed this long after the job's end, like 90d",
    max_log_storage: "Removed, oldest first, when all logs take more, like 100Gi",
  },
};
const CHOICES = {
  job_visibility: ["all", "team", "own"],
  quota_mode: ["auto", "capacity", "proportion"],
  signup_role: ["viewer", "researcher", "lead"],
  signup_budget_per: ["day", "week", "month"],
  signup_budget_action: ["warn", "approve", "block"],
};
const SIZE = /_storage$|_unfetched$/;
const DURATION = /_seconds$|_time_limit$|_half_life$|_grace$|_age$/;

// What has been typed, and not yet saved.
const drafts = new Map();
const problems = new Map();

export const title = () => "Limits";
export const sources = () => ({ settings: "/api/v1/settings" });
export const enter = () => [drafts, problems].forEach((map) => map.clear());

function written(name, value) {
  if (value == null) return "none";
  if (SIZE.test(name)) {
    const units = { Ti: 2 ** 40, Gi: 2 ** 30, Mi: 2 ** 20, T: 1e12, G: 1e9, M: 1e6, "": 1 };
    const [mark, bytes] = Object.entries(units).find(([, each]) => value % each === 0);
    return `${value / bytes}${mark}`;
  }
  const [unit, seconds] =
    (DURATION.test(name) &&
      value &&
      Object.entries({ d: 86400, h: 3600, m: 60 }).find(([, each]) => value % each === 0)) ||
    [];
  return unit ? `${value / seconds}${unit}` : `${value}${DURATION.test(name) ? "s" : ""}`;
}

async function save(settings, name, value) {
  drafts.set(name, value);
  redraw();
  try {
    const saved = await call("PATCH", "/api/v1/settings", { [name]: value === "" ? null : value });
    Object.assign(settings, saved);
    toast(`Set ${name} to ${written(name, saved[name])}`);
    [drafts, problems].forEach((map) => map.delete(name));
  } catch (error) {
    problems.set(name, capital(error.message.replace(`${name}: `, "it ")));
    // What was typed stays, with its Save button, to be mended. A switch or a choice has no such button.
    if (typeof value === "boolean" || CHOICES[name]) drafts.delete(name);
  }
  redraw();
}

function control(settings, name) {
  const [value, draft] = [settings[name], drafts.get(name)];
  if (!may("PATCH /api/v1/settings"))
    return h("output", { id: name }, typeof value === "boolean" ? (value ? "on" : "off") : written(name, value));
  if (typeof value === "boolean") {
    return h("input", {
      id: name,
      type: "checkbox",
      role: "switch",
      checked: draft ?? value,
      onchange: ({ target }) => save(settings, name, target.checked),
    });
  }
  if (CHOICES[name]) {
    const options = CHOICES[name].map((each) => h("option", each));
    return h(
      "select",
      { id: name, value: draft ?? value, onchange: ({ target }) => save(settings, name, target.value) },
      options,
    );
  }
  const oninput = ({ target }) => {
    drafts.set(name, target.value);
    redraw();
  };
  return [
    h("input", {
      id: name,
      value: draft ?? written(name, value),
      autocomplete: "off",
      spellcheck: "false",
      "aria-invalid": problems.has(name),
      oninput,
    }),
    drafts.has(name) && h("button.primary", "Save"),
  ];
}

function setting(settings, name, label) {
  const isTyped = typeof settings[name] !== "boolean" && !CHOICES[name];
  const isUnsaved = isTyped && drafts.has(name) && drafts.get(name) !== written(name, settings[name]);
  const onsubmit = (event) => {
    event.preventDefault();
    if (drafts.has(name)) save(settings, name, drafts.get(name).trim());
  };
  return h(
    "form.setting",
    { key: name, onsubmit },
    h("label", { for: name }, label, h("code", name)),
    h("div.tools", control(settings, name)),
    problems.has(name) && h("p.bad-ink", { role: "alert" }, problems.get(name)),
    isUnsaved && h("p.muted", `Not saved. It is now ${written(name, settings[name])}.`),
  );
}

export function view({ settings }) {
  const group = ([name, labels]) =>
    card(
      name,
      null,
      Object.entries(labels).map(([key, label]) => setting(settings, key, label)),
    );
  const others = Object.keys(settings).filter(
    (name) => name !== "local_job_cap_counts" && !Object.values(GROUPS).some((labels) => name in labels),
  );
  return adminPage(
    "Limits",
    h("div.halves", Object.entries(GROUPS).map(group)),
    h(
      "details.card.others",
      h("summary", "All other settings"),
      others.map((name) => setting(settings, name)),
    ),
  );
}
