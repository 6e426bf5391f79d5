// Puts the server's messages, which are written for a terminal, in the page's own words.

import { h } from "../core/dom.js";
import { capital } from "../core/format.js";

const PAGES = {
  Jobs: "jobs",
  Queues: "queues",
  Limits: "admin/limits",
  Approvals: "admin/approvals",
  Nodes: "admin/nodes",
  Users: "admin/users",
  Tokens: "admin/tokens",
  Budgets: "admin/budgets",
};
const LISTINGS = {
  queue: "Queues",
  approval: "Approvals",
  node: "Nodes",
  user: "Users",
  team: "Users",
  token: "Tokens",
  budget: "Budgets",
};
const VERBS = { cancel: "“Cancel”", requeue: "“Requeue”", edit: "“Edit”", discard: "“Discard files”" };

// Each command that the page can stand in for. They are replaced in this order.
const COMMANDS = [
  [/`dibs (\w+) (?:list|pending|rules)` shows(?: their numbers)?/g, listing],
  [/`dibs list\b[^`]*`/g, "the Jobs page"],
  [/`dibs show` on one/g, "the page of one"],
  [/`dibs why \S+`/g, "its page"],
  [/`dibs retry` takes the same options/g, "“Run with changes” takes the same fields"],
  [/`dibs requeue \S+ --force`/g, "“Give up”"],
  [/`dibs (cancel|requeue|edit|discard)\b[^`]*`/g, (_, verb) => VERBS[verb]],
  [/`dibs node remove \S+ --force`/g, "a removal by force"],
  [/`dibs node drain`/g, "“Drain”"],
  [/`dibs node add`/g, "“Add a worker”, on the Nodes page,"],
  [/`dibs queue apply` changes it/g, "“Edit” changes it"],
  [/`dibs queue open \S+` opens it/g, "an admin can open it on the Queues page"],
  [/`dibs (?:user|team) set\b[^`]*`/g, "“Edit”, on the Users page,"],
  [/run `dibs user relink \S+`/g, "link it again with “Edit”, on the Users page"],
  [/run `dibs user add [^`]*`/g, "add them on the Users page"],
  [/`dibs budget delete`/g, "“Delete”, on the Budgets page,"],
  [/`dibs token create`/g, "“New token”, on the Tokens page,"],
  [/`dibs limits set (\w+)=([^`]*)` lifts/g, "setting $1 to $2, on the Limits page, lifts"],
  [/runs `dibs limits set (\w+)=([^`]*)`/g, "sets $1 to $2 on the Limits page"],
  [/run: dibs limits set (\w+)=([^\s;]*)/g, "set $1 to $2 on the Limits page"],
  [/^dibs limits set (\w+)=([^\s;]*)/g, "an admin can set $1 to $2 on the Limits page"],
  [/an admin can raise it: dibs limits set (\w+)=\S*/g, "an admin can raise $1 on the Limits page"],
  [/or: dibs limits set (\w+)=(\S*)/g, "or have an admin set $1 to $2 on the Limits page"],
  [/^dibs queue open \S+/g, "an admin can open it on the Queues page"],
  [/approve that: dibs approval approve \S+/g, "approve that, choose “Approve” anew"],
  [/^dibs release \w+(, or for all such jobs, .*)?/g, "“Release” lets it start"],
  [/run: dibs approval approve .*/g, "approve it on the Approvals page"],
  [/run: dibs user enable \S+/g, "enable them on the Users page"],
  [/runs: dibs node resume \S+/g, "resumes it on the Nodes page"],
  [/\(dibs user set [^)]*\)/g, "on the Users page"],
];
// The flags that a form has, by their fields' labels there.
const FLAGS = {
  gpus: "GPUs",
  "gpu-share": "Share of one GPU",
  "any-gpu": "Any GPUs",
  "time-limit": "Time limit",
  "no-preempt": "Never evict it",
  target: "Where",
  queue: "Queue",
  label: "Labels",
  image: "Image",
  nodes: "Nodes",
  cpus: "CPUs",
  memory: "Memory",
  cwd: "Directory",
  env: "Variables",
  output: "Output file",
  error: "Error file",
  port: "Give it a port",
  after: "After success of",
};
export const TARGETS = {
  auto: "Anywhere in the lab",
  local: "The server's machine",
  worker: "A worker",
  kubernetes: "Kubernetes",
  cloud: "The cloud",
};
const FLAG = new RegExp(`--(${Object.keys(FLAGS).join("|")})(?![\\w-])(?: ([\\w.]*[\\d:][\\w.:]*\\b|worker|cloud|none))?`, "g");
// What a user wrote stands in quotes, and stays as it is.
const QUOTED = /((?<![\w`])'[^']*'(?!\w)|“[^”]*”)/;
const COMMAND = /(`[^`]*`)/;
const PAGE = new RegExp(`\\b(${Object.keys(PAGES).join("|")}) page\\b`);

function listing(whole, noun) {
  return noun in LISTINGS ? `the ${LISTINGS[noun]} page shows` : whole;
}

/** Changes the parts of a text that lie between the matches of `kept`. */
const outside = (kept, text, change) =>
  text
    .split(kept)
    .map((part, index) => (index % 2 ? part : change(part)))
    .join("");

const withoutCommands = (text) => COMMANDS.reduce((changed, rule) => changed.replace(...rule), text);

const withoutFlags = (text) =>
  text
    .replace(/\b(a|shorter) --time-limit/g, "$1 time limit")
    .replace(FLAG, (_, flag, value) => `“${FLAGS[flag]}${value ? `: ${TARGETS[value] ?? value}` : ""}”`);

/** Gives a message with the page's controls in place of the commands and flags that do the same. */
export function inPageWords(message) {
  return outside(QUOTED, message, (part) => outside(COMMAND, withoutCommands(part), withoutFlags));
}

const linked = (text) =>
  text.split(PAGE).map((part, index) => (index % 2 ? h("a", { href: `#/${PAGES[part]}` }, `${part} page`) : part));

/** Draws a text with what stands in backticks as code, and with links to the pages that it names. */
export const marked = (text) =>
  text.split(COMMAND).map((part, index) => (index % 2 ? h("code.word", part.slice(1, -1)) : linked(part)));

/** Draws a message in the page's words. */
export function worded(message) {
  return capital(inPageWords(message))
    .split(QUOTED)
    .map((part, index) => (index % 2 ? part : marked(part)));
}

/** Gives a refusal with a form's labels in place of the API's names, and the field that it blames, if any. */
export function aboutForm(form, message) {
  const labelled = [...form.elements].filter((input) => input.name && input.labels?.length);
  const inputs = new Map(labelled.map((input) => [input.name, input]));
  const labels = new Map([
    ...[...form.querySelectorAll("option")].map((option) => [option.value, option.text]),
    ...labelled.map((input) => [input.name, input.labels[0].textContent]),
  ]);
  const [, first] = /^(?:the )?(\w+)(?=:| must | takes | of \w+ must )/.exec(message) ?? [];
  const led = inputs.has(first) ? message.replace(/^(the )?\w+(?=:| must | takes )/, `“${labels.get(first)}”`) : message;
  const relabel = (name) => (labels.has(name) ? `“${labels.get(name)}”` : name);
  return [outside(QUOTED, led, (part) => part.replace(/\b[a-z]+(_[a-z]+)+\b/g, relabel)), inputs.get(first)];
}
