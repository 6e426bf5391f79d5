// What surrounds every page.

import { h } from "../core/dom.js";
import { currentRoute, go } from "../core/route.js";
import { redraw } from "../core/screen.js";
import { may, signOut, viewer } from "../core/session.js";
import { keep, recall } from "../core/storage.js";
import { button } from "./basics.js";
import { toast } from "./toast.js";

const THEME = "dibs-theme";
const html = document.documentElement;

html.dataset.theme = recall(THEME) ?? "";
const systemIsDark = () => matchMedia("(prefers-color-scheme: dark)").matches;
const isDark = () => (html.dataset.theme ? html.dataset.theme === "dark" : systemIsDark());

/** Switching back to what the system has follows the system again. */
function switchTheme() {
  const dark = !isDark();
  html.dataset.theme = dark === systemIsDark() ? "" : dark ? "dark" : "light";
  keep(THEME, html.dataset.theme);
  redraw();
}

export const openSubmitForm = async () => (await import("./submit.js")).openSubmitForm();
export const submitButton = () => viewer.may_submit && button("Submit a job", openSubmitForm, { kind: "primary" });

export const brand = () => h("span.brand", h("span.mark", h("i"), h("i"), h("i"), h("i")), "dibs");

export function awayBanner() {
  const text = " Jobs that are running go on. This page is out of date, and will catch up by itself.";
  return h("div.away", { role: "alert" }, h("strong", "The server is away."), text);
}

export function frame({ route, content, away, busy }) {
  const { me, to_approve: toApprove } = viewer;
  const tab = (step, label, extra) =>
    h(
      "a",
      { href: `#/${step}`, "aria-current": (route.steps[0] ?? "") === step.split("/")[0] ? "page" : null },
      label,
      extra,
    );
  const leave = () =>
    signOut().then(
      () => location.reload(),
      (error) => toast(error.message, { failed: true }),
    );
  const waiting = toApprove > 0 && h("span.count", toApprove, h("span.unseen", " to approve"));
  return [
    button("Skip to the content", () => document.querySelector("main").focus(), { kind: "skip" }),
    h(
      "header.top",
      h("a.home", { href: "#/" }, brand()),
      h(
        "nav.tabs",
        { "aria-label": "Main" },
        tab("", "Overview"),
        tab("jobs", "Jobs"),
        tab("queues", "Queues"),
        tab(waiting ? "admin/approvals" : "admin", may("PATCH /api/v1/settings") ? "Admin" : "Lab", waiting),
      ),
      h(
        "div.tools",
        h("span.who", me.name, h("span.muted", ` ${me.role}`)),
        viewer.by_session && button("Sign out", leave, { kind: "plain" }),
        button(h("span.half-moon"), switchTheme, {
          kind: "plain",
          "aria-label": `Use the ${isDark() ? "light" : "dark"} theme`,
        }),
      ),
    ),
    away && awayBanner(),
    h(
      "main",
      { tabindex: -1, "aria-busy": busy, "data-address": route.address },
      h("div.page", { key: route.path }, content),
    ),
  ];
}

function goToSearch() {
  const search = () => document.querySelector("input[type=search]");
  if (search()) return search().focus();
  const watcher = new MutationObserver(() => {
    if (search() || currentRoute().path !== "/jobs") watcher.disconnect();
    search()?.focus();
  });
  go("#/jobs");
  watcher.observe(document.body, { childList: true, subtree: true });
}

export function watchKeys() {
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !viewer.me) return;
    if (event.target.closest("input:not([type=checkbox]), textarea, select, dialog")) return;
    if (event.key === "/") goToSearch();
    else if (event.key === "n" && viewer.may_submit) openSubmitForm();
    else return;
    event.preventDefault();
  });
}
