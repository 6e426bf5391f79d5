// Short word of what came of an action.

import { h, render } from "../core/dom.js";
import { capital } from "../core/format.js";
import { steadily } from "../core/steady.js";

const SECONDS = 6;
const MOST = 4;
let shown = [];
let count = 0;

function show(list) {
  shown = list.slice(-MOST);
  steadily(() => render(document.getElementById("toasts"), shown));
}

/** A failure stays until it is dismissed. */
export function toast(text, { failed = false, href } = {}) {
  const dismiss = () => show(shown.filter((other) => other !== note));
  const note = h(
    "div.toast",
    { key: count++, class: failed && "failed" },
    h("span", capital(text), href && [" ", h("a", { href, onclick: dismiss }, "Open")]),
    h("button.plain", { type: "button", "aria-label": "Dismiss", onclick: dismiss }, "×"),
  );
  show([...shown, note]);
  if (!failed) setTimeout(dismiss, SECONDS * 1000);
}

/** Waits for a request, and says how it went. */
export async function report(request, success) {
  try {
    const reply = await request;
    toast(success);
    reply?.warnings?.forEach((warning) => toast(warning));
  } catch (error) {
    toast(error.message, { failed: true });
  }
}
