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

/** Says what came of an action, and the reply's warnings. `done` is the words, or makes them of the reply. */
export function announce(reply, done) {
  const words = typeof done === "function" ? done(reply) : done;
  if (words) toast(words);
  reply?.warnings?.forEach((warning) => toast(warning));
}

/** Waits for a request, and says how it went. */
export function report(request, done) {
  return request.then(
    (reply) => announce(reply, done),
    (error) => toast(error.message, { failed: true }),
  );
}
