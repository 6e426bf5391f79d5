import { DASHBOARD, withQuery } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { dollars, duration, number } from "../../core/format.js";
import { card, choice, colour, empty, legend, legendItem, queueColour, swatch, table } from "../../parts/basics.js";
import { stackedBars } from "../../parts/charts.js";
import { adminPage } from "./tabs.js";

const GROUPINGS = { user: "By user", team: "By team", queue: "By queue" };
const PERIODS = { 7: "7d", 30: "30d", 90: "90d" };
const MOST_DRAWN = 8;
const UTC_DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });
const UTC_TIME = new Intl.DateTimeFormat(undefined, {
  ...{ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" },
  ...{ hourCycle: "h23", timeZone: "UTC" },
});

const askedOf = ({ query }) => ({
  by: query.by in GROUPINGS ? query.by : "user",
  days: query.days in PERIODS ? query.days : "30",
});
const sum = (values) => values.reduce((total, value) => total + value, 0);

export const title = () => "Usage";
export const sources = (route) => ({ report: withQuery(`${DASHBOARD}/usage`, askedOf(route)) });

const colours = new Map(); // of the users or teams that are drawn, by name

/** Gives each name a colour, which it keeps for as long as it is drawn, whatever its rank. */
function keepColours(names) {
  for (const name of colours.keys()) if (!names.includes(name)) colours.delete(name);
  const free = [...Array(MOST_DRAWN).keys()].filter((index) => ![...colours.values()].includes(index));
  for (const name of names) if (!colours.has(name)) colours.set(name, free.shift());
}

function chart(label, days, spenders, measure, format) {
  const series = spenders.slice(0, MOST_DRAWN).map((each) => ({ ...each, values: each[measure] }));
  const rest = spenders.slice(MOST_DRAWN);
  if (rest.length)
    series.push({
      name: "others",
      fill: colour(-1),
      values: days.map((_, day) => sum(rest.map((each) => each[measure][day]))),
    });
  const labels = days.map((start) => UTC_DAY.format(start * 1000));
  return [
    stackedBars(label, labels, series, format),
    legend(series.map(({ name, fill }) => legendItem(swatch(fill), name))),
  ];
}

function scope({ by, since, until, days, only_user: own }) {
  const [from, to] = [since, until].map((time) => UTC_TIME.format(time * 1000));
  return h(
    "p.aside",
    own && h("strong", "Only your own jobs are counted. "),
    `From ${from} to ${to} UTC, as in `,
    h("code", `dibs usage --by ${by} --since ${days.length - 1}d`),
    ". Days begin at midnight UTC, so the first and the last are parts of days.",
  );
}

export function view({ report }, route) {
  const { by, days, usage } = report;
  const nameOf = (name) => (report.only_user && by !== "user" ? `Yours, in ${name}` : name);
  const asked = askedOf(route);
  const tools = [choice("Grouping", "by", asked.by, GROUPINGS), choice("Period", "days", asked.days, PERIODS)];
  if (!usage.length)
    return adminPage(
      "Usage",
      card(
        "GPU-hours a day",
        tools,
        empty("Nothing ran in this time. GPU-hours, waits and dollars show here once jobs have."),
        scope(report),
      ),
    );
  keepColours(usage.slice(0, MOST_DRAWN).map((each) => each.name));
  const fillOf = (name, index) =>
    index >= MOST_DRAWN ? colour(-1) : by === "queue" ? queueColour(name) : colour(colours.get(name));
  const spenders = usage.map((each, index) => ({
    ...each,
    name: nameOf(each.name ?? "no team"),
    fill: fillOf(each.name, index),
  }));
  const paid = usage.some((each) => each.usd.some(Boolean));
  const columns = [
    [GROUPINGS[by], (each) => h("span.queue", swatch(each.fill), each.name), "lead"],
    ["GPU-hours", (each) => number(sum(each.gpu_hours)), "number"],
    ["Of which idle", (each) => number(each.idle_gpu_hours), "number"],
    ["Jobs", (each) => number(each.jobs), "number"],
    ["Average wait", (each) => (each.jobs ? duration(each.waited / each.jobs) : "–"), "number"],
    paid && ["Dollars", (each) => dollars(sum(each.usd)), "number"],
  ];
  return adminPage(
    "Usage",
    card(
      "GPU-hours a day",
      tools,
      chart("GPU-hours on each day, in UTC; the table below has the totals", days, spenders, "gpu_hours", number),
      scope(report),
    ),
    paid &&
      card(
        "Dollars a day",
        null,
        chart("Dollars on each day, in UTC; the table below has the totals", days, spenders, "usd", dollars),
      ),
    card("Totals", null, table(columns, spenders)),
  );
}
