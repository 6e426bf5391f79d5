import { h } from "../../core/dom.js";
import { may, viewer } from "../../core/session.js";
import { heading } from "../../parts/basics.js";

// Each with the route that a role needs for it, if there is nothing in it without.
const TABS = [
  ["Limits"],
  ["Approvals"],
  ["Nodes"],
  ["Users", "GET /api/v1/users"],
  ["Tokens"],
  ["Budgets"],
  ["Usage"],
  ["Audit", "GET /api/v1/audit"],
];

export function adminPage(current, ...content) {
  const tab = ([name]) =>
    h(
      "a",
      { href: `#/admin/${name.toLowerCase()}`, "aria-current": name === current ? "page" : null },
      name,
      name === "Approvals" && viewer.to_approve > 0 && h("span.count", viewer.to_approve),
    );
  return [
    heading(may("PATCH /api/v1/settings") ? "Admin" : "Lab"),
    h("nav.tabs.under", { "aria-label": "Sections" }, TABS.filter(([, route]) => !route || may(route)).map(tab)),
    ...content,
  ];
}
