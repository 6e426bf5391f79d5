import { DASHBOARD, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, number, plural } from "../core/format.js";
import { link } from "../core/route.js";
import { may, viewer } from "../core/session.js";
import { card, choice, empty, heading, muted } from "../parts/basics.js";
import { digest } from "../parts/digest.js";
import { submitButton } from "../parts/frame.js";
import { gpuMap, gpuSummary } from "../parts/gpu-map.js";
import { idOf } from "../parts/job-actions.js";
import { gpusAsked, groupLink, jobLink, standing } from "../parts/job-words.js";

const PERIODS = { "12h": "12 hours", "24h": "24 hours", "3d": "3 days", "7d": "7 days" };

// Those who cannot look into others' failures come for their own.
const whoseOf = ({ query }) => query.whose ?? (viewer.may_submit && !may("GET /api/v1/users") ? "mine" : "all");
const filterOf = (route) => ({
  since: route.query.since in PERIODS ? route.query.since : "24h",
  user: whoseOf(route) === "mine" ? viewer.me.name : null,
});

export const title = () => "Overview";

export const sources = (route) => ({
  status: "/api/v1/status",
  gpus: `${DASHBOARD}/gpus`,
  ended: withQuery(`${DASHBOARD}/digest`, filterOf(route)),
  waiting: withQuery(`${DASHBOARD}/jobs`, { status: ["pending", "blocked"], limit: 5 }),
});

function tile(href, label, value, detail) {
  return h("a.tile", { href }, h("span.label", label), h("strong", value), muted(detail));
}

/** `visible` counts the jobs that the tiles' links lead to, which may be fewer than everyone's. */
function tiles(status, nodes, visible) {
  const { by_status: counts, local_job_max_concurrent: limit, avg_wait_seconds: wait } = status;
  const busy = nodes.filter((node) => node.running_jobs).length;
  const inCloud = status.running ? `, and ${status.running} in the cloud` : "";
  const ofThem = (name, words) =>
    !viewer.sees_all_jobs && visible[name] < counts[name] ? `in the lab; you can see ${number(visible[name])}` : words;
  const counted = status.local_job_cap_counts === "gpu_jobs" ? "GPU jobs" : "training configs";
  return h(
    "div.tiles",
    tile(
      link("/jobs", { status: "pending" }),
      "Queued",
      number(counts.pending),
      ofThem("pending", counts.blocked ? `and ${number(counts.blocked)} awaiting approval` : "waiting for their turn"),
    ),
    tile(
      link("/jobs", { status: "running" }),
      "Running",
      number(counts.running),
      ofThem("running", `on ${busy} of ${plural(nodes.length, "node")}${inCloud}`),
    ),
    tile("#/admin", `Limit on ${counted}`, limit ?? "None", `at once on the server; ${status.max_concurrent} in the cloud`),
    tile(
      "#/admin/usage",
      "Average wait",
      wait == null ? "–" : duration(wait),
      wait == null ? "no job has started yet" : "from submission to start",
    ),
  );
}

function waitingItem(row) {
  const { job, group } = row;
  const waiting = group && plural(group.counts.pending + group.counts.blocked, "job");
  const what = [waiting, group?.held > 0 && `${number(group.held)} held`, gpusAsked(job), job.user].filter(Boolean);
  return h(
    "li",
    { key: idOf(row) },
    h("div", group ? groupLink(group) : jobLink(job), " ", muted(what.join(" · "))),
    h("div.cause", standing(group?.foremost ?? job)),
  );
}

function welcome() {
  const how = h("p", "Or, in a terminal: ", h("code", "dibs submit --gpus 1 -- python train.py"));
  return h(
    "div.card",
    empty("No jobs yet. What runs, what failed and why will show here.", submitButton(), viewer.may_submit && how),
  );
}

export function view({ status, gpus, ended, waiting }, route) {
  const filter = filterOf(route);
  const whose = viewer.team_mode && choice("Whose jobs", "whose", whoseOf(route), { all: "Everyone", mine: "Mine" });
  const unused = !Object.values(status.by_status).some(Boolean);
  return [
    heading("Overview", !unused && submitButton()),
    tiles(status, gpus.nodes, waiting.counts),
    unused
      ? welcome()
      : card(
          `The last ${PERIODS[filter.since]}`,
          [
            whose,
            choice("Period", "since", filter.since, Object.fromEntries(Object.keys(PERIODS).map((key) => [key, key]))),
          ],
          digest(ended, filter),
        ),
    card("GPUs", gpuSummary(gpus), gpuMap(gpus)),
    waiting.rows.length > 0 &&
      card(
        "Next in line",
        h("a", { href: link("/jobs", { status: "pending" }) }, "All that are queued"),
        h("ul.items", waiting.rows.map(waitingItem)),
      ),
  ];
}
