// The form that splits GPUs between teams. It writes a queue's manifest for each, and applies them like any others.

import { DASHBOARD, call, get, segment } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, plural } from "../core/format.js";
import { may, viewer } from "../core/session.js";
import { button, muted } from "./basics.js";
import { openDialog, valuesOf } from "./dialog.js";
import { editManifests } from "./manifest.js";
import { previewAndApply } from "./queue-review.js";
import { toast } from "./toast.js";

export const TEAMS = "/api/v1/teams";
const QUOTAS = { deserved: "Deserves", guarantee: "Guarantee", capability: "At most" };
const ADVICE =
  "A team can always take back what it deserves, and others borrow that meanwhile. " +
  "A guarantee is never lent. Leave a field empty for none.";

const amountsOf = (spec, quota) => (quota === "guarantee" ? spec.guarantee?.resource : spec[quota]) ?? {};
/** Reads a number of GPUs as the server writes it in a manifest, such as 2, 500m or 1k. */
const toNumber = (quantity) => Number(quantity.replace(/m$/, "e-3").replace(/k$/, "e3"));

/** Gives a name that a queue may have, and that no parent or built-in queue has. */
function queueNameFor(team, queues) {
  const name = team.normalize("NFKD").toLowerCase().replace(/\p{M}/gu, "").replace(/[^a-z0-9]+/g, "-").replace(/^-|-$/g, "");
  const isTaken = ["root", "default"].includes(name) || queues.some((queue) => queue.parent === name);
  return !name || isTaken ? `team-${name || [...team].map((char) => char.codePointAt(0).toString(36)).join("")}` : name;
}

/** Gives a row for each queue that a team has, or would get. */
function rowsOf(teams, queues) {
  const nameOf = (team) => (team.effective_queue === "default" ? queueNameFor(team.name, queues) : team.effective_queue);
  return [...Map.groupBy(teams, nameOf)].map(([name, its]) => ({
    name,
    teams: its,
    queue: queues.find((queue) => queue.name === name),
  }));
}

function manifestOf({ name, labels = {}, annotations = {}, spec = {} }) {
  const metadata = { name, ...withoutEmpty({ labels, annotations }) };
  return { apiVersion: "scheduling.volcano.sh/v1beta1", kind: "Queue", metadata, spec };
}

const withoutEmpty = (mappings) => Object.fromEntries(Object.entries(mappings).filter(([, each]) => Object.keys(each).length));

/** Gives a queue's manifest with the typed amounts of one resource, and all else as it was. */
function withAmounts(queue, resource, typed) {
  const spec = { ...queue.spec };
  for (const quota in QUOTAS) {
    const amounts = { ...amountsOf(spec, quota), [resource]: Number(typed(quota)) };
    if (typed(quota) === undefined) delete amounts[resource];
    if (Object.keys(amounts).length) spec[quota] = quota === "guarantee" ? { resource: amounts } : amounts;
    else delete spec[quota];
  }
  return manifestOf({ ...queue, spec });
}

/** Writes mappings in YAML's block style. JSON is YAML too, and serves for whatever is not plain. */
function asYaml(mapping, indent = "") {
  const isPlain = (text) => typeof text === "string" && /^(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][\w./-]*$/i.test(text);
  const scalar = (value) => (isPlain(value) ? value : JSON.stringify(value));
  const isBlock = (value) => value?.constructor === Object && Object.keys(value).length > 0;
  const entry = ([key, value]) => `${indent}${scalar(key)}:${isBlock(value) ? `\n${asYaml(value, `${indent}  `)}` : ` ${scalar(value)}\n`}`;
  return Object.entries(mapping).map(entry).join("");
}

const fileOf = (manifests) => manifests.map((each) => asYaml(each)).join("---\n");

/** Gives each field's first value: what its queue states, or else an even split of whole GPUs. */
function firstValues(rows, resource, total) {
  const stated = rows.flatMap(({ queue }, index) =>
    Object.keys(QUOTAS).map((quota) => [`${quota}-${index}`, queue && amountsOf(queue.spec, quota)[resource]]),
  );
  const present = stated.filter(([, amount]) => amount != null).map(([name, amount]) => [name, toNumber(amount)]);
  const even = rows.map((_, index) => [`deserved-${index}`, Math.floor((total + rows.length - 1 - index) / rows.length)]);
  return Object.fromEntries(present.length ? present : even);
}

function openForm(teams, queues, wanted) {
  const { ceiling } = queues[0];
  const overall = Object.keys(ceiling).filter((name) => ceiling[name] && name.endsWith("/gpu"));
  const candidates = [wanted, ...queues.flatMap((queue) => queue.deserves), ...overall];
  const resource = candidates.find((name) => /^(nvidia|amd)\.com\//.test(name));
  const [name, total] = [resource ?? "nvidia.com/gpu", ceiling[resource] ?? 0];
  const rows = rowsOf(teams, queues);
  const first = firstValues(rows, name, total);
  const base = fileOf(rows.filter((row) => row.queue).map((row) => manifestOf(row.queue))) || null;

  /** Gives the rows that are to be applied, with the team that was typed into the last one. */
  function chosen(values) {
    const added = values.team ? rowsOf([{ name: values.team, effective_queue: "default", isNew: true }], queues) : [];
    const all = [...rows, ...added].map((row, index) => ({ ...row, typed: (quota) => values[`${quota}-${index}`] }));
    return all.filter((row) => row.queue || row.teams[0].isNew || Object.keys(QUOTAS).some(row.typed));
  }
  const textOf = (values) => fileOf(chosen(values).map((row) => withAmounts(row.queue ?? { name: row.name }, name, row.typed)));

  function requestOf(values) {
    if (!values.team && Object.keys(QUOTAS).some((quota) => values[`${quota}-${rows.length}`]))
      throw new Error("the last row needs a team's name");
    if (!chosen(values).length) throw new Error("name a team, and give it some GPUs");
    return { manifest: textOf(values), base };
  }

  async function sendTeamsThere(values) {
    // A queue of a team's own name needs no setting, and the server says which those are.
    const now = new Map((await get(TEAMS)).teams.map((team) => [team.name, team.effective_queue]));
    for (const row of chosen(values))
      for (const team of row.teams.filter((each) => (now.get(each.name) ?? "default") === "default"))
        await call("PUT", `${TEAMS}/${segment(team.name)}`, { queue: row.name });
  }

  function body(values) {
    const amount = (index, whose) => (quota) => {
      const field = `${quota}-${index}`;
      const props = { name: field, type: "number", min: 0, step: "any", value: first[field] };
      return h("td", h("input", { ...props, "aria-label": `${QUOTAS[quota]}: ${whose}` }));
    };
    const line = (head, index, whose) => h("tr", h("th", { scope: "row" }, head), Object.keys(QUOTAS).map(amount(index, whose)));
    const listed = rows.map((row, index) => {
      const whose = row.teams.map((team) => team.name).join(", ");
      return line([whose, h("div.sub", `${row.queue ? "queue" : "new queue"} ${row.name}`)], index, whose);
    });
    const another = h("input", { name: "team", placeholder: "New team", "aria-label": "A new team", autocapitalize: "off" });
    const deserved = Object.entries(values ?? first).filter(([field]) => field.startsWith("deserved-"));
    const promised = deserved.reduce((sum, [, each]) => sum + Number(each), 0);
    return [
      h("p.muted", ADVICE),
      h(
        "table.split",
        h("thead", h("tr", ["Team", ...Object.values(QUOTAS)].map((heading) => h("th", heading)))),
        h("tbody", listed, line(another, rows.length, "the new team")),
      ),
      h(
        "div.heading",
        h("p", { class: promised > total && "bad-ink" }, `These teams deserve ${number(promised)} of ${number(total)} `, muted(name)),
        button("Edit as YAML", toYaml),
      ),
    ];
  }

  function toYaml() {
    const text = textOf(valuesOf(form));
    form.parentElement.close();
    editManifests("Split GPUs between teams", text, base);
  }

  // The lines of a manifest that nobody has seen are of no help.
  const withoutLines = (step) => (...given) =>
    step(...given).catch((error) => Promise.reject(new Error(error.message.replace(/^the manifest, line \d+: /, ""))));
  const { submit, other, action } = previewAndApply(requestOf, sendTeamsThere);
  const steps = { action, submit: withoutLines(submit), other: { ...other, run: withoutLines(other.run) } };
  const form = openDialog({ title: "Split GPUs between teams", body, wide: true, ...steps });
}

/** `resource` is the one to split, if it is a kind of GPU. */
export async function splitGpus(resource) {
  try {
    const [{ teams }, { queues }] = await Promise.all([get(TEAMS), get(`${DASHBOARD}/quotas`)]);
    openForm(teams, queues, resource);
  } catch (error) {
    toast(error.message, { failed: true });
  }
}

/** Points out the teams whose jobs go to `default` for want of a queue, where others could have one. */
export function strayTeamsNote(teams, isBesideControl = false) {
  const strays = teams.filter((team) => !team.queue && team.effective_queue === "default" && team.members.length);
  if (!strays.length || (teams.length < 2 && viewer.queues.length < 2)) return null;
  const names = strays.length > 5 ? plural(strays.length, "team") : strays.map((team) => team.name).join(", ");
  const link = h("a", { href: "#/admin/users" }, "choose a team's queue");
  return h(
    "div.note.hint",
    h("p", `The jobs of ${names} go to default, so they have no share of their own.`, may(`POST ${TEAMS}`) && !isBesideControl && [" You can ", link, "."]),
    viewer.may_change_queues && button("Give each a share", () => splitGpus()),
  );
}
