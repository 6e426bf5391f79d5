// Short word of what came of an action.

import { h, render } from "../core/dom.js";
import { measureBars } from "../core/scrolling.js";
import { steadily } from "../core/steady.js";
import { worded } from "./wording.js";

const SECONDS = 6;
const MOST = 4;
let shown = [];
let count = 0;

function show(list) {
  // What would go by itself makes room first, unless it is the newest.
  const spare = list.slice(0, -1).find((note) => !note.props["data-stays"]) ?? list[0];
  shown = list.length > MOST ? list.filter((note) => note !== spare) : list;
  steadily(() => render(document.getElementById("toasts"), shown));
  measureBars();
}

/** A failure stays until it is dismissed, and so does whatever `stays`. */
export function toast(text, { failed = false, stays = failed, href } = {}) {
  const dismiss = () => show(shown.filter((other) => other !== note));
  const note = h(
    "div.toast",
    { key: count++, class: failed && "failed", "data-stays": stays },
    h("span", worded(text), href && [" ", h("a", { href, onclick: dismiss }, "Open")]),
    h("button.plain", { type: "button", "aria-label": "Dismiss", onclick: dismiss }, "×"),
  );
  show([...shown, note]);
  if (!stays) setTimeout(dismiss, SECONDS * 1000);
}

/** Says what came of an action, and the reply's warnings. `done` is the words, or makes them of the reply. */
export function announce(reply, done) {
  const words = typeof done === "function" ? done(reply) : done;
  if (words) toast(words);
  reply?.warnings?.forEach((warning) => toast(warning, { stays: true }));
}

/** Waits for a request, and says how it went. */
export function report(request, done) {
  return request.then(
    (reply) => announce(reply, done),
    (error) => toast(error.message, { failed: true }),
  );
}
