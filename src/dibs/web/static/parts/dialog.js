// Forms in dialogs. The server checks every value, and its refusal is shown beside what was typed.

import { h, render } from "../core/dom.js";
import { capital } from "../core/format.js";
import { button, isSecondClick } from "./basics.js";
import { toast } from "./toast.js";

/** `options` makes it a choice, `lines` a text area, and `type: "checkbox"` a switch. */
export function field(name, label, { hint, options, lines, wide, ...props } = {}) {
  const id = `field-${name}`;
  const common = { id, name, "aria-describedby": hint && `${id}-hint`, ...props };
  const typed = { spellcheck: "false", autocapitalize: "off", autocomplete: "off", ...common };
  const pairs = Array.isArray(options) ? options.map((value) => [value, value]) : Object.entries(options ?? {});
  let input = h("input", typed);
  if (options)
    input = h(
      "select",
      common,
      pairs.map(([value, text]) => h("option", { value }, text)),
    );
  if (lines) input = h("textarea", { rows: lines, ...typed });
  return h(
    "div.field",
    { key: name, class: props.type === "checkbox" ? "tick" : (wide || lines) && "wide" },
    h("label", { for: id }, label),
    input,
    hint && h("small", { id: `${id}-hint` }, hint),
  );
}

export const fields = (...content) => h("div.fields", content);

/** Trimmed, and without those that were left empty. */
export function valuesOf(form) {
  const pairs = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(pairs.filter(([, value]) => value));
}

export function wholeNumber(label, text) {
  if (text === undefined) return undefined;
  if (!/^\d{1,15}$/.test(text)) throw new Error(`${label} must be a whole number, not “${text}”`);
  return Number(text);
}

/**
 * `submit(values)` closes it, unless it throws or returns what to show. `other` is a second
 * action, {label, run}, which returns what to show. Without `submit`, it only informs.
 */
export function openDialog({ title, body, action, submit, other, danger, wide, dismiss = "Cancel" }) {
  const element = document.getElementById("dialogs").appendChild(document.createElement("dialog"));
  let [busy, outcome, typedIn] = [false, null, false];

  async function run(step) {
    if (busy) return;
    busy = true;
    draw();
    try {
      outcome = await step(valuesOf(element.firstChild));
    } catch (error) {
      outcome = h("p.note.bad", { role: "alert" }, capital(error.message));
    }
    busy = false;
    draw();
    if (!outcome) element.close();
  }

  function draw() {
    const onsubmit = (event) => {
      event.preventDefault();
      run(submit);
    };
    const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && onsubmit(event);
    const onclick = (event) => void (isSecondClick(event) && event.preventDefault());
    const footer = h(
      "footer",
      button(submit ? dismiss : "Done", () => element.close()),
      other && button(other.label, () => run(other.run)),
      submit && h("button", { class: danger ? "danger" : "primary", onclick }, action),
    );
    const result = h("div.outcome", { "aria-live": "polite" }, outcome);
    const props = { onsubmit, onkeydown: submit && ((event) => void onkeydown(event)), "aria-busy": busy };
    render(element, h("form", props, h("h2", title), h("div.body", body), result, footer));
  }

  element.className = wide ? "wide" : "";
  element.setAttribute("aria-label", title);
  element.onclose = () => element.remove();
  element.oninput = () => (typedIn = true);
  element.oncancel = (event) => {
    if (!typedIn) return;
    event.preventDefault();
    [typedIn, outcome] = [false, h("p.note", "Press Escape again to discard what you typed.")];
    draw();
  };
  draw();
  element.showModal();
}

/** A dialog around one request. */
export function ask({ send, done, ...dialog }) {
  const submit = async (values) => {
    const reply = await send(values);
    if (done) toast(done);
    reply?.warnings?.forEach((warning) => toast(warning));
  };
  openDialog({ ...dialog, submit });
}

export function confirmThat(title, text, action, send, done) {
  ask({ title, body: h("p", text), action, danger: true, dismiss: "Go back", send, done });
}

export function showSecret(title, text, secret, warnings = []) {
  const select = (event) => event.target.select();
  const box = field("secret", "Shown only now", { lines: 3, readonly: true, value: secret, onfocus: select });
  openDialog({ title, body: [h("p", text), fields(box), warnings.map((warning) => h("p.note", capital(warning)))] });
}
