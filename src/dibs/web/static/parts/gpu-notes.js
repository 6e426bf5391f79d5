// What the map's cells have no room for, and a phone cannot hover to see.

import { h } from "../core/dom.js";
import { moment, plural, ranges, size } from "../core/format.js";
import { muted, queueColour, swatch } from "./basics.js";
import { marked } from "./wording.js";

const MOST_IN_VIEW = 8; // more shared cards than this are listed only on request

/** Says which jobs a node does not take, if it takes fewer than one would expect. */
export function nodeLimits({ place, shared_fs: sharesFiles, runs_as: account, status }) {
  if (["offline", "connecting"].includes(status)) return [];
  return [
    place === "worker" && !sharesFiles && "takes only jobs that are sent to it, since it was started without `--shared-fs`",
    account && `runs jobs as ${account}, and only for those whom it trusts`,
  ].filter(Boolean);
}

export function sharer({ job_id: id, fraction }, holder) {
  const title = holder?.readable ? h("a", { href: `#/jobs/${id}` }, holder.title) : (holder?.title ?? "Someone else's job");
  return h("span.queue", swatch(queueColour(holder?.queue)), title, muted(` ${fraction}`, holder && `, ${holder.user}`));
}

function sharedCard(node, device, holders) {
  const use = device.memory_used != null && device.memory && `${size(device.memory_used)} of ${size(device.memory)} used`;
  const over = device.overdrawn_fraction > 0 && h("span.bad-ink", `${device.overdrawn_fraction} more is in use than was granted`);
  const sharers = device.holders.map((each) => sharer(each, holders[each.job_id]));
  return h("li", { key: device.uuid }, h("strong", `${node.name}, GPU ${device.index}`), sharers, use && muted(use), over);
}

function trouble(node, { index, fault, outsider, trespassers }) {
  const where = `GPU ${index} of ${node.name}`;
  return [
    fault && `${where} is out of use: ${fault}.`,
    outsider && `${where} is in use outside dibs, by ${outsider}.`,
    ...trespassers.map((id) => [
      id ? ["Job ", h("a.id", { href: `#/jobs/${id}` }, id)] : "Someone else's job",
      ` computes on ${where}, and was not given it.`,
    ]),
  ].filter(Boolean);
}

function closures(nodes) {
  const until = ({ ends_at: end }) => (end ? ` until ${moment(end)}` : "");
  const drains = new Map(nodes.flatMap((node) => node.drains).map((drain) => [drain.id, drain]));
  const windows = [...drains.values()].filter((drain) => drain.starts_at).map((drain) => [
    h("a", { href: "#/admin/nodes" }, "Maintenance"),
    ` of ${drain.gpu == null ? "" : `GPU ${drain.gpu} of `}${drain.node ?? "every node"}`,
    ` from ${moment(drain.starts_at)}${until(drain)}${drain.reason ? `: ${drain.reason}` : ""}.`,
  ]);
  const booked = (node) => (each) => `GPU ${ranges(each.gpus)} of ${node.name}: booked from ${moment(each.starts_at)}${until(each)}.`;
  return [...windows, ...nodes.flatMap((node) => node.booked.map(booked(node)))];
}

/** Draws items in full if they are few, and else behind their count. */
const listed = (items, summary, list) => (items.length > MOST_IN_VIEW ? h("details.map-notes", h("summary", summary), list) : list);

export function gpuNotes(nodes, holders) {
  const cards = nodes.flatMap((node) => node.devices.map((device) => [node, device]));
  const shared = cards.filter(([, device]) => device.holders.some((holder) => holder.fraction < 1));
  const limited = nodes.filter((node) => node.devices.length).flatMap((node) => nodeLimits(node).map((text) => [node.name, " ", marked(text), "."]));
  const notices = [...cards.flatMap((each) => trouble(...each)), ...closures(nodes), ...limited];
  return [
    shared.length > 0 &&
      listed(shared, plural(shared.length, "shared GPU"), h("ul.map-notes.sharing", shared.map((each) => sharedCard(...each, holders)))),
    notices.length > 0 &&
      listed(notices, plural(notices.length, "notice"), h("div.note.warning.map-notes", notices.map((notice) => h("p", notice)))),
  ];
}
