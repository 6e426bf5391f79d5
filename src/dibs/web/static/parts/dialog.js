// Forms in dialogs. The server checks every value, and its refusal is shown beside what was typed.

import { h, render } from "../core/dom.js";
import { button, isSecondClick } from "./basics.js";
import { copyField } from "./copy.js";
import { announce, toast } from "./toast.js";
import { aboutForm, worded } from "./wording.js";

// A change to a large sweep takes seconds, in which "Go back" would seem to call it off.
const PATIENCE_MS = 1000;

/** `options` makes it a choice, `lines` a text area, and `type: "checkbox"` a switch. */
export function field(name, label, { hint, options, lines, wide, ...props } = {}) {
  const id = `field-${name}`;
  const common = { id, name, "aria-describedby": hint && `${id}-hint`, ...props };
  const typed = { spellcheck: "false", autocapitalize: "off", autocomplete: "off", ...common };
  const named = options instanceof Map ? [...options] : Object.entries(options ?? {});
  const pairs = Array.isArray(options) ? options.map((value) => [value, value]) : named;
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

/** Draws a refusal in the form's own words, and points to the field that it is about. */
function refusal(form, message) {
  const [words, blamed] = aboutForm(form, message);
  for (const input of form.elements) {
    input.ariaInvalid = input === blamed ? "true" : null;
    input.dispatchEvent(new CustomEvent("refused", { detail: message }));
  }
  blamed?.closest("details")?.setAttribute("open", "");
  // Only once the refusal has taken its room is it known what is out of view.
  if (blamed) requestAnimationFrame(() => blamed.parentElement.scrollIntoView({ block: "nearest" }));
  return h("p.note.bad", { role: "alert" }, worded(words));
}

/** Closes every dialog but one that awaits a reply, which would then have nowhere to show. */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog:has(> [aria-busy=false])")) dialog.close();
}

/** An answer to show in a dialog. While it is shown, `submit` gets `pin` as what has been agreed to. */
export const review = (pin, ...content) => ({ pin, content });

/**
 * `submit(values, agreed)` closes it, unless it throws or returns what to show. `other` is a second
 * action, {label, run}, which returns what to show. Such an answer goes when a field changes.
 * `body` may be a function of the fields' values. Without `submit`, it only informs. Returns the form.
 */
export function openDialog({ title, body, action, submit, other, danger, wide, dismiss = "Cancel" }) {
  const element = document.getElementById("dialogs").appendChild(document.createElement("dialog"));
  let [busy, outcome, typedIn] = [false, null, false];
  let [agreed, isAnswer, edits] = [null, false, 0];

  function sayUnderWay() {
    [outcome, isAnswer] = [h("p.note", "This is under way. Closing the dialog does not stop it."), false];
    draw();
  }

  async function run(step) {
    if (busy) return;
    busy = true;
    draw();
    const patience = step === submit && setTimeout(sayUnderWay, PATIENCE_MS);
    try {
      const [asked, answer] = [edits, await step(valuesOf(element.firstChild), agreed)];
      [outcome, agreed, isAnswer] = [answer?.content ?? answer, answer?.pin, true];
      if (outcome && asked !== edits) [outcome, agreed] = [h("p.note", "The form changed meanwhile. Try again."), null];
    } catch (error) {
      [outcome, agreed, isAnswer] = [refusal(element.firstChild, error.message), null, false];
      if (!element.open) toast(`${title.replace(/\?$/, "")}: ${error.message}`, { failed: true });
    }
    clearTimeout(patience);
    busy = false;
    draw();
    if (!outcome) element.close();
  }

  function draw() {
    const onsubmit = (event) => {
      event.preventDefault();
      if (submit) run(submit);
    };
    function onkeydown(event) {
      if (event.key !== "Enter") return;
      // A key that is held down would agree to an answer before it could be read.
      if (event.repeat && outcome) event.preventDefault();
      else if (event.ctrlKey || event.metaKey) onsubmit(event);
    }
    const onclick = (event) => void (isSecondClick(event) && event.preventDefault());
    const footer = h(
      "footer",
      button(submit ? dismiss : "Done", () => element.close()),
      other && button(other.label, () => run(other.run)),
      submit && h("button", { class: danger ? "danger" : "primary", onclick }, action),
    );
    const result = h("div.outcome", { "aria-live": "polite", tabindex: outcome ? 0 : null }, outcome);
    const content = typeof body === "function" ? body(element.firstChild ? valuesOf(element.firstChild) : null) : body;
    const props = { onsubmit, onkeydown: submit && onkeydown, "aria-busy": busy };
    render(element, h("form", props, h("h2", title), h("div.body", content), result, footer));
  }

  element.className = wide ? "wide" : "";
  element.setAttribute("aria-label", title);
  element.onclose = () => element.remove();
  element.oninput = ({ target }) => {
    target.ariaInvalid = null;
    [typedIn, agreed, edits] = [true, null, edits + 1];
    // An error stays, since it is read while the field is mended.
    if (isAnswer) outcome = null;
    draw();
  };
  element.oncancel = (event) => {
    if (!typedIn) return;
    event.preventDefault();
    [typedIn, agreed, isAnswer] = [false, null, true];
    outcome = h("p.note", "Press Escape again to discard what you typed.");
    draw();
  };
  draw();
  element.showModal();
  return element.firstChild;
}

/**
 * A dialog around one request. `done` is the words for its success, or makes them of the reply.
 * If `warn(values)` gives a sentence, that must be agreed to first.
 */
export function ask({ send, warn, done, ...dialog }) {
  async function submit(values, agreed) {
    const warning = await warn?.(values);
    if (!warning || warning === agreed) return announce(await send(values), done);
    const text = `${warning} Nothing has changed yet. Press “${dialog.action}” again to go ahead.`;
    return review(warning, h("p.note.warning", { role: "alert" }, text));
  }
  openDialog({ ...dialog, submit });
}

export function confirmThat(title, text, action, send, done) {
  ask({ title, body: h("p", text), action, danger: true, dismiss: "Go back", send, done });
}

export const notes = (warnings = []) => warnings.map((warning) => h("p.note", worded(warning)));

/** `more` is what else to show, below the token. */
export function showSecret(title, text, secret, ...more) {
  openDialog({ title, body: [h("p", text), fields(copyField("secret", "Shown only now", secret, "the token")), more] });
}
