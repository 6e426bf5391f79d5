// Forms that change a record. They send only what was changed, and never silently undo someone else's change.

import { h } from "../core/dom.js";
import { openDialog, review } from "./dialog.js";
import { announce, toast } from "./toast.js";

const text = (value) => String(value ?? "");

/** A table of [what, old value, new value]. */
export function changeTable(rows, headings = ["Now", "Would be"]) {
  const value = (each) => h("td", text(each) || h("span.muted", "none"));
  return h(
    "table.changes",
    h("thead", h("tr", ["Field", ...headings].map((heading) => h("th", heading)))),
    h("tbody", rows.map(([name, ...values]) => h("tr", h("th", { scope: "row" }, name), values.map(value)))),
  );
}

/** Gives each field's value by its name: null if it is empty, and true or false for a switch. */
function fieldValues(form) {
  const valueOf = (input) => (input.type === "checkbox" ? input.checked : input.value.trim() || null);
  return Object.fromEntries([...form.elements].filter(({ name }) => name).map((input) => [input.name, valueOf(input)]));
}

/**
 * Opens a dialog whose fields show the values in `was`. `reread()` fetches them as they are now,
 * under the same names, or gives nothing if the record is gone.
 * `save(changes, now)` sends those that were changed here, and `done` words
 * its reply. If `warn(changes, now)` gives a sentence, that must be agreed to first.
 */
export function openEditor({ was, reread, save, warn, done, action = "Save", ...dialog }) {
  async function submit(_, agreed) {
    const typed = Object.entries(fieldValues(form)).filter(([name, value]) => value !== opened[name]);
    if (!typed.length) return toast("Nothing was changed.");
    const [changes, now] = [Object.fromEntries(typed), await reread()];
    if (!now) throw new Error("someone deleted this while the form was open");
    const clashes = typed
      .filter(([name, mine]) => name in was && ![text(was[name]), text(mine)].includes(text(now[name])))
      .map(([name, mine]) => [form.elements.namedItem(name).labels[0].textContent, was[name], now[name], mine]);
    const warning = await warn?.(changes, now);
    const question = JSON.stringify([clashes, warning]);
    if (!(clashes.length || warning) || question === agreed) return announce(await save(changes, now), done);
    return review(
      question,
      h(
        "div.note.warning",
        { role: "alert" },
        clashes.length > 0 && [
          h("p", "Someone changed this while the form was open."),
          changeTable(clashes, ["Was", "Is now", "Yours"]),
        ],
        h("p", warning && `${warning} `, `Nothing has changed yet. Press “${action}” again to go ahead.`),
      ),
    );
  }
  const form = openDialog({ ...dialog, action, submit });
  const opened = fieldValues(form);
}
