// Text that is meant to be taken elsewhere: all of it shows, and a button copies it.

import { h } from "../core/dom.js";

const CONFIRMED = 2000; // milliseconds

/** Resolves to whether the text is on the clipboard. Over plain HTTP, only a selection can be copied. */
async function copy(text, shown) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    if (shown.select) shown.select();
    else getSelection().selectAllChildren(shown);
    return document.execCommand("copy");
  }
}

/** A button that copies `text`, which the element before it shows. */
function copyButton(text, what) {
  async function onclick({ currentTarget: button }) {
    const shown = button.previousElementSibling;
    button.dataset.result = (await copy(text, shown.querySelector("textarea") ?? shown)) ? "Copied" : "Press Ctrl+C";
    setTimeout(() => delete button.dataset.result, CONFIRMED);
  }
  return h("button.copy", { type: "button", "aria-label": `Copy ${what}`, onclick }, h("span", "Copy"));
}

/** `tag` is the element that shows the text. */
export function copyable(text, what, tag = "code") {
  const words = text.split(/(\s+)/).map((word) => (word.trim() ? h("span.unbroken", word) : word));
  return h("div.copyable", h(tag, words), copyButton(text, what));
}

/** A read-only field for a dialog, as tall as its text. */
export function copyField(name, label, text, what) {
  const [id, onfocus] = [`field-${name}`, ({ target }) => target.select()];
  const box = h("textarea", { id, rows: 1, readonly: true, spellcheck: "false", value: text, onfocus });
  return h(
    "div.field.wide",
    { key: name },
    h("label", { for: id }, label),
    h("div.copyable", h("div.grows", { "data-text": text }, box), copyButton(text, what)),
  );
}
