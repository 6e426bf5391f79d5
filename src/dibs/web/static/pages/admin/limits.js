import { call } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { redraw } from "../../core/screen.js";
import { viewer } from "../../core/session.js";
import { button, card } from "../../parts/basics.js";
import { report, toast } from "../../parts/toast.js";
import { worded } from "../../parts/wording.js";
import { CHOICES, GROUPS, OTHERS, sideEffect, written } from "./setting-words.js";
import { adminPage } from "./tabs.js";

// What has been typed, and not yet saved.
const drafts = new Map();
const problems = new Map();

export const title = () => "Limits";
export const sources = () => ({ settings: "/api/v1/settings" });
export const enter = () => [drafts, problems].forEach((map) => map.clear());

async function save(settings, name, value) {
  drafts.set(name, value);
  redraw();
  try {
    const saved = await call("PATCH", "/api/v1/settings", { [name]: value === "" ? null : value });
    Object.assign(settings, saved);
    toast([`Set ${name} to ${written(name, saved[name])}`, sideEffect(name, saved)].filter(Boolean).join(". "));
    [drafts, problems].forEach((map) => map.delete(name));
  } catch (error) {
    problems.set(name, worded(error.message.replace(`${name}: `, "it ")));
    // What was typed stays, with its Save button, to be mended. A switch or a choice has no such button.
    if (typeof value === "boolean" || CHOICES[name]) drafts.delete(name);
  }
  redraw();
}

function control(settings, name) {
  const [value, draft] = [settings[name], drafts.get(name)];
  if (!(name in viewer.settings_to_change))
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

function resetButton(name) {
  const done = (saved) => `Reset ${name} to ${written(name, saved[name])}`;
  const reset = () => report(call("DELETE", `/api/v1/settings/${name}`), done);
  return button("Reset", reset, { kind: "plain", title: `Reset ${name}` });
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
    h("div.tools", viewer.settings_to_change[name] && !drafts.has(name) && resetButton(name), control(settings, name)),
    name === "max_time_limit" && sideEffect(name, settings) && h("p.note.warning", sideEffect(name, settings)),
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
      others.map((name) => setting(settings, name, OTHERS[name])),
    ),
  );
}
