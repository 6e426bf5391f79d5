// Every GPU on every node: who holds it, how busy it is, and whether it is borrowed.

import { h, remembered } from "../core/dom.js";
import { capital, duration, plural, secondsSince, size } from "../core/format.js";
import { badge, empty, legend, legendItem, muted, queueColour, swatch } from "./basics.js";
import { gpuNotes } from "./gpu-notes.js";

const IDLE_SECONDS = 60; // a shorter pause is a checkpoint, or the end of an epoch
const MOST_IN_FULL = 256; // more GPUs than this are drawn as squares
const LOANS = { lent: "borrowed, and may be taken back", kept: "borrowed, and cannot be taken back" };

export const isIdle = (device) => device.allocated && device.idle_seconds >= IDLE_SECONDS;

const isShared = (device) => device.holders.some((holder) => holder.fraction < 1);

/** How many GPUs jobs hold, with a part counted as that part. */
export function inUse(devices) {
  const held = devices.flatMap((device) => device.holders);
  return held.reduce((sum, holder) => sum + Math.round(holder.fraction * 1000), 0) / 1000;
}

export function nodeBadge(node) {
  const tones = { busy: "running", idle: "completed", draining: "blocked", connecting: "blocked", offline: "failed" };
  return badge(capital(node.status), tones[node.status]);
}

export function modelsOf(node) {
  const names = node.devices.map((device) => device.name.replace(/^NVIDIA /, ""));
  return [...new Set(names)].map((name) => `${names.filter((each) => each === name).length} × ${name}`).join(", ");
}

export const gpuMap = remembered(draw);

function draw({ nodes, holders, borrowed, unreclaimable }) {
  const shown = nodes.filter((node) => node.devices.length);
  if (!shown.length) {
    const hint = h("p", "To try dibs without any: ", h("code", "dibs server restart --simulate-gpus a100:4"));
    return empty(["No GPUs were found", nodes[0]?.gpu_note && `: ${nodes[0].gpu_note}`, "."], hint);
  }
  const [lent, dense] = [new Set(borrowed), shown.flatMap((node) => node.devices).length > MOST_IN_FULL];
  const kept = new Set(unreclaimable);
  const loan = ({ uuid }) => lent.has(uuid) && (kept.has(uuid) ? "kept" : "lent");
  const row = (node) =>
    h(
      "div.node",
      { key: node.name },
      h(
        "div.name",
        h("strong", node.name),
        !["busy", "idle"].includes(node.status) && nodeBadge(node),
        muted(modelsOf(node)),
      ),
      h(
        "div.gpus",
        node.devices.map((device) =>
          isShared(device)
            ? sharedCell(device, holders, loan(device))
            : cell(device, holders[device.job_id], loan(device)),
        ),
      ),
    );
  const queues = [...new Set(Object.values(holders).map((holder) => holder.queue))].sort();
  return [
    h("div.map", { class: dense && "dense" }, shown.map(row)),
    legend(
      queues.map((name) => legendItem(swatch(queueColour(name)), name)),
      lent.size > kept.size && legendItem(h("span.swatch.borrowed"), LOANS.lent),
      kept.size > 0 && legendItem(h("span.swatch.borrowed.kept"), LOANS.kept),
      shown.some((node) => node.devices.some(isIdle)) && legendItem(h("span.flag", "idle"), "held, and doing nothing"),
    ),
    gpuNotes(nodes, holders),
  ];
}

function unheld(device) {
  if (device.allocated) return ["taken", "In use", "Someone else's job"];
  if (device.fault) return ["faulty", "Fault", device.fault];
  if (device.trespassers.length) return ["taken", "Trespassed", device.trespassers[0] ?? "Someone else's job"];
  if (device.drained) return ["closed", "Drained", device.drained];
  if (device.outsider) return ["taken", "Outside dibs", device.outsider];
  return device.available ? ["free", "Free", ""] : ["closed", "Closed", ""];
}

const whose = (holder) =>
  `${holder.user}, queue ${holder.queue}, for ${duration(secondsSince(holder.started_at * 1000))}`;

const useOf = (device, borrowed) => [
  device.allocated && device.utilization_percent != null && `${device.utilization_percent}% busy`,
  device.allocated && device.memory_used != null && `${size(device.memory_used)} used`,
  borrowed && `${device.holders.length > 1 ? "at least in part " : ""}${LOANS[borrowed]}`,
  isIdle(device) && `idle for ${duration(device.idle_seconds)}`,
];

function activity(device) {
  if (isIdle(device)) return h("span.flag", `idle ${duration(device.idle_seconds, 1)}`);
  return device.allocated && device.utilization_percent != null && h("span", `${device.utilization_percent}%`);
}

function cell(device, holder, borrowed) {
  const [kind, title, detail] = holder ? ["held", holder.title, holder.user] : unheld(device);
  const busy = device.allocated ? device.utilization_percent : null;
  const story = [`GPU ${device.index}: ${title}`, holder ? whose(holder) : detail, ...useOf(device, borrowed)];
  return h(
    holder?.readable ? "a.gpu" : "div.gpu",
    {
      key: device.uuid,
      href: holder?.readable ? `#/jobs/${device.job_id}` : null,
      class: `${kind}${borrowed ? ` borrowed ${borrowed}` : ""}${isIdle(device) ? " idle" : ""}`,
      title: story.filter(Boolean).join("\n"),
      style: { "--fill": holder && queueColour(holder.queue), "--busy": `${busy ?? 0}%` },
    },
    h("span.line", h("span.what", title, borrowed && h("span.unseen", `, ${LOANS[borrowed]}`)), h("span.index", device.index)),
    h("span.line.under", h("span.whose", detail), activity(device)),
  );
}

/** Draws a card that jobs share with a strip for each below its words, as wide as the job's part. */
function sharedCell(device, holders, borrowed) {
  const jobs = device.holders.map(({ job_id: id, fraction }) => ({ id, fraction, holder: holders[id] }));
  const titleOf = ({ holder }) => holder?.title ?? "Someone else's job";
  const rest = device.fault ?? (device.free_fraction > 0 ? `${device.free_fraction} free` : "None free");
  const use = useOf(device, borrowed).filter(Boolean);
  function strip(job) {
    const story = [`${job.fraction} of GPU ${device.index}: ${titleOf(job)}`, job.holder && whose(job.holder)];
    return h(job.holder?.readable ? "a.part" : "span.part", {
      class: job.holder?.borrows && `borrowed ${borrowed}`,
      href: job.holder?.readable ? `#/jobs/${job.id}` : null,
      title: [...story, use.length > 0 && `The card: ${use.join(", ")}`].filter(Boolean).join("\n"),
      style: { "--fill": queueColour(job.holder?.queue), "--part": job.fraction },
    });
  }
  return h(
    "div.gpu.shared",
    {
      key: device.uuid,
      class: isIdle(device) && "idle",
      title: [`GPU ${device.index}: ${rest}`, ...use].join("\n"),
    },
    h("div.parts", jobs.map(strip)),
    h(
      "span.line",
      h("span.what", jobs.length > 1 ? plural(jobs.length, "job") : titleOf(jobs[0])),
      h("span.index", device.index),
    ),
    h("span.line.under", h("span.whose", rest), activity(device)),
  );
}

export function gpuSummary({ nodes }) {
  const devices = nodes.flatMap((node) => node.devices);
  const idle = devices.filter(isIdle);
  return [
    idle.length > 0 && badge(`${plural(idle.length, "GPU")} held but idle`, "blocked"),
    devices.length > 0 && muted(`${inUse(devices)} of ${devices.length} in use`),
  ];
}
