import { DASHBOARD, download, segment, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, capital, commandLine, dollars, duration, moment, number, secondsSince, size } from "../core/format.js";
import { go, link, linkWith } from "../core/route.js";
import { redraw } from "../core/screen.js";
import {
  badge,
  button,
  card,
  colour,
  empty,
  facts,
  legend,
  legendItem,
  muted,
  queueName,
  swatch,
  table,
} from "../parts/basics.js";
import { lineChart } from "../parts/charts.js";
import { copyable } from "../parts/copy.js";
import { isIdle } from "../parts/gpu-map.js";
import { sharer } from "../parts/gpu-notes.js";
import { actionButtons } from "../parts/job-actions.js";
import { whyNotAgain } from "../parts/job-edit.js";
import { errorLine, forecast, gpusAsked, idLink, numberOf, placeOf, retriedAs, statusBadge, sweepValues, titleOf } from "../parts/job-words.js";
import { log } from "../parts/log.js";
import { resultCard } from "../parts/results.js";
import { toast } from "../parts/toast.js";
import { worded } from "../parts/wording.js";

const TONES = {
  completed: "completed",
  cancelled: "cancelled",
  evicted: "blocked",
  requeued: "blocked",
  lost: "blocked",
};
const EVENT_TONES = { ...TONES, started: "running", failed: "failed", blocked: "blocked", warning: "blocked" };

const downloading = new Set();

export const title = ({ page }) => titleOf(page.job);

export const sources = ({ steps, query }) => ({
  page: withQuery(`${DASHBOARD}/jobs/${segment(steps[1])}`, { attempt: query.attempt }),
});

function notice(job) {
  const { waiting } = job;
  if (waiting) {
    return h(
      "div.note",
      h("strong", forecast(job) ?? "It is waiting"),
      h("p", worded(waiting.message)),
      job.no_forecast && h("p", job.no_forecast),
      waiting.blockers.length > 0 &&
        h(
          "p",
          "In its way: ",
          waiting.blockers.map((id) => [idLink(id), " "]),
        ),
      waiting.remedy && h("p", worded(waiting.remedy)),
    );
  }
  const idle = job.gpu_use.filter((use) => isIdle({ ...use, allocated: true }));
  const idleness =
    idle.length > 0 &&
    `it leaves ${job.gpu_use.length > 1 ? `${idle.length} of its GPUs` : "its GPU"} idle, and has for ${duration(Math.min(...idle.map((use) => use.idle_seconds)))}`;
  const text = job.unwatched ?? job.stop_cause ?? (job.is_terminal ? job.error_message : idleness);
  if (!text) return null;
  // A rejection is in its reviewer's own words.
  const words = text.startsWith("rejected") ? capital(text) : worded(text);
  return h("div.note", { class: job.status === "failed" && "bad" }, h("strong", words), errorLine(job));
}

function picker(name, values, current) {
  const onchange = ({ target }) => go(linkWith({ [name]: target.value }), { replace: true });
  const options = values.map((value) => h("option", { value }, `${capital(name)} ${value}`));
  return values.length > 1 && h("select", { "aria-label": capital(name), value: String(current), onchange }, options);
}

function downloadButton(jobId, attempt, rank) {
  const name = `${jobId}.${attempt}${rank ? `.rank${rank}` : ""}.log`;
  async function save() {
    if (downloading.has(name)) return;
    downloading.add(name);
    redraw();
    await download(withQuery(`/api/v1/jobs/${jobId}/logs`, { attempt, rank }), name).catch((error) =>
      toast(error.message, { failed: true }),
    );
    downloading.delete(name);
    redraw();
  }
  return button(downloading.has(name) ? "Downloading…" : "Download", save);
}

function output(job, attempt, query) {
  if (!attempt)
    return card(
      "Output",
      null,
      empty(job.is_terminal ? "It never ran." : "Its output will show here, as soon as it starts."),
    );
  if (job.logs_removed) return card("Output", null, empty(`Its logs were removed, since ${job.logs_removed}.`));
  const ranks = attempt.replicas.map((replica) => replica.rank);
  const rank = ranks.find((each) => String(each) === query.rank) ?? 0;
  const tools = [
    picker(
      "attempt",
      job.attempts.map((each) => each.number),
      attempt.number,
    ),
    picker("rank", ranks, rank),
    downloadButton(job.job_id, attempt.number, rank),
  ];
  return card("Output", tools, log(job.job_id, attempt.number, rank, attempt.outcome != null));
}

function gpuUse(job, attempt, samples) {
  if (!attempt?.gpus.length) return null;
  if (!samples.length) {
    const why = attempt.outcome ? "No samples were taken of this attempt." : "There are no samples yet.";
    return card("GPU use", null, h("p.muted", job.simulated ? "Simulated GPUs report no use." : why));
  }
  const curve = (name, index, share, area) => ({
    name,
    area,
    fill: colour(index),
    points: samples.map((each) => [each.at * 1000, share(each)]),
  });
  const series = [
    curve("Busy", 0, (each) => each.busy / 100, true),
    attempt.gpus.length > 1 && curve("The least busy GPU", 2, (each) => each.least_busy / 100),
    samples.every((each) => each.memory) && curve("GPU memory", 1, (each) => each.memory_used / each.memory),
  ].filter(Boolean);
  const mean = Math.round(samples.reduce((sum, each) => sum + each.busy, 0) / samples.length);
  const summary = `${mean}% busy on average, and at most ${size(Math.max(...samples.map((each) => each.memory_used)))}`;
  const names = legend(series.map(({ name, fill }) => legendItem(swatch(fill), name)));
  return card(
    "GPU use",
    muted(summary),
    lineChart(`GPU use over time: ${summary}`, series, ["100%", "50%", "0%"]),
    names,
    (attempt.gpu_fraction ?? 1) < 1 && h("p.aside", "It has a part of a GPU. The memory is its own; Busy is the whole card's, unless the driver tells jobs apart."),
  );
}

function attempts(job) {
  const seconds = (each) =>
    each.ended_at ? (new Date(each.ended_at) - new Date(each.started_at)) / 1000 : secondsSince(each.started_at);
  const outcome = (each) =>
    badge(
      capital(each.outcome?.replace("_", " ") ?? "running"),
      each.outcome ? (TONES[each.outcome] ?? "failed") : "running",
    );
  const columns = [
    ["Attempt", (each) => h("a", { href: linkWith({ attempt: each.number }) }, `No. ${each.number}`), "tight"],
    ["Outcome", outcome],
    ["Where", (each) => placeOf(each.nodes, each.gpus, each.gpu_fraction)],
    ["Ran", (each) => `${duration(seconds(each))} from ${moment(each.started_at)}`],
    ["Peak memory", (each) => each.peak_memory != null && size(each.peak_memory), "tight"],
    ["Why it ended", (each) => [each.detail, each.evicted_for && [" (for ", idLink(each.evicted_for), ")"]]],
  ];
  return job.attempts.length > 0 && card("Attempts", null, table(columns, job.attempts));
}

function story(job) {
  const step = ({ at, kind, actor, cause }) =>
    h(
      "li",
      h("span.dot", { class: EVENT_TONES[kind] }),
      h("div", h("strong", capital(kind)), muted(` ${moment(at)}`, actor !== "dibs" && `, ${actor}`), h("p", cause)),
    );
  return card("Story", null, h("ol.story", job.events.map(step)));
}

function followedLink(id) {
  return [id.startsWith("g") ? h("a.id", { href: link("/jobs", { group: id }) }, id) : idLink(id), " "];
}

function cpuTime({ cpu_seconds: seconds, duration_seconds: ran }) {
  return duration(seconds) + (ran >= 1 ? ` (${(seconds / ran).toFixed(1)} cores on average)` : "");
}

function peakMemory({ peak_memory: peak, request }) {
  return [size(peak), request.nodes > 1 && " in one replica", request.resources.memory && muted(` of the ${request.resources.memory} asked for`)];
}

function details(page) {
  const { job, sharers, idle_gpu_seconds: idle, limit_is_default: isDefault } = page;
  const resources = Object.entries(job.request.resources).map(([name, amount]) => `${amount} ${name}`);
  const outputs = job.outputs.map((url) =>
    h("div", /^https?:\/\//.test(url) ? h("a", { href: url, rel: "noreferrer" }, url) : url),
  );
  const fetchLine = copyable(`dibs fetch ${job.job_id}`, "the command that fetches them");
  const canFetch = job.trees.some((tree) => tree.state === "unfetched");
  const followed = [...job.after, ...job.after_any];
  const pairs = [
    ["Kind", job.booking && "A booking: it only holds its GPUs"],
    ["Directory", job.directory && h("code", job.directory)],
    ["Config", job.config_name],
    ["Image", job.image],
    [
      "Sweep",
      job.group_id && [
        h("a.id", { href: link("/jobs", { group: job.group_id }) }, job.group_id),
        ` ${sweepValues(job).join(", ")}`,
      ],
    ],
    ["After", followed.length > 0 && followed.map(followedLink)],
    ["After failure of", job.after_failed.length > 0 && job.after_failed.map(followedLink)],
    ["One at a time", job.one_at_a_time && "By name"],
    ["Only on", job.node.join(", ") || null],
    ["Never on", job.exclude_node.join(", ") || null],
    ["Writes to", job.output_path && h("code", job.output_path)],
    ["Errors to", job.error_path && h("code", job.error_path)],
    ["Warned by", job.warn_signal && `${job.warn_signal}, ${duration(job.warn_before)} before its time limit`],
    ["Not before", job.not_before && moment(job.not_before)],
    ["Window", job.window && `${job.window}, ${job.timezone}`],
    ["Asks for", [gpusAsked(job) ?? "no GPUs", ...resources].join(", ")],
    ["Shares with", sharers.length > 0 && sharers.map((each) => h("div", sharer(each, each.holder)))],
    ["Hardware", job.hardware_type],
    ["Priority", job.effective_priority],
    ["Time limit", job.time_limit && [duration(job.time_limit), isDefault && muted(", by default")]],
    ["Retries", job.retries || null],
    ["Ran for", job.duration_seconds != null && duration(job.duration_seconds)],
    ["Peak memory", job.peak_memory != null && peakMemory(job)],
    ["Left idle", idle >= 18 && `${number(idle / 3600)} GPU-hours`],
    ["CPU time", job.cpu_seconds != null && cpuTime(job)],
    ["Exit code", job.exit_code],
    ["Cost", job.job_type === "cloud" && `${dollars(job.cost_usd)}, of an estimated ${dollars(job.estimated_cost)}`],
    ["Outputs", outputs.length > 0 && outputs],
    ["Output files", job.output_files.length > 0 && [job.output_files.join(", "), fetchLine]],
    ["Files", job.trees.length > 0 && [job.trees.map(treeNote).join("; "), canFetch && fetchLine]],
    ["Retry of", job.retry_of && idLink(job.retry_of)],
    ["Run again", whyNotAgain(page)],
  ];
  return card(
    "Details",
    null,
    job.command.length > 0 && copyable(commandLine(job.command), "the command", "pre.command"),
    facts(pairs),
  );
}

function treeNote(tree) {
  const written = tree.written_files ? `${size(tree.written_bytes)} ` : "";
  const state = { in_use: "in use", unfetched: "not fetched", unknown: "not looked at" }[tree.state] ?? tree.state;
  return `${written}on ${tree.node}${tree.is_away ? " (away)" : ""}, ${state}`;
}

function reach(job) {
  const lines = Object.entries(job.commands).map(([name, line]) => [capital(name), copyable(line, `the ${name} command`)]);
  return lines.length > 0 && card("Reach it", null, h("div.reach", facts([["Port", job.port], ...lines])));
}

export function view({ page }, { query }) {
  const { job } = page;
  const attempt = job.attempts[page.attempt - 1];
  const about = [
    h("span.id", job.job_id),
    numberOf(job),
    h("span", job.user),
    queueName(job.queue),
    h("span", `submitted ${ago(job.queued_at)}`),
  ];
  return [
    h(
      "div.heading",
      h("div", h("h1", titleOf(job)), h("div.sub", statusBadge(job), about)),
      h("div.tools", actionButtons(page)),
    ),
    notice(job),
    page.retry && h("p.note", retriedAs(page.retry), "."),
    job.warnings.map((warning) => h("div.note.warning", h("strong", "Warning: "), worded(warning))),
    h(
      "div.columns",
      h("div", output(job, attempt, query), gpuUse(job, attempt, page.gpu_use), attempts(job)),
      h("div", reach(job), resultCard(job, page.result), details(page), story(job)),
    ),
  ];
}
