// A text area whose lines are numbered, so that the line that an error names can be found.

import { h, render } from "../core/dom.js";

export function numberedField(name, label, { value, hint, lines }) {
  const id = `field-${name}`;
  function attach(element) {
    let [text, blamed] = [value, null];
    const keepInStep = () => (element.firstChild.firstChild.scrollTop = element.lastChild.scrollTop);
    function oninput({ target }) {
      text = target.value;
      draw();
    }
    function onblame({ target, detail: message }) {
      blamed = Number(/, line (\d+)/.exec(message)?.[1]);
      draw();
      const number = element.querySelector(".blamed");
      if (number) target.scrollTop = number.offsetTop - number.offsetHeight * 2;
    }
    function draw() {
      const numbers = text.split("\n").map((_, index) => h("div", { class: index + 1 === blamed && "blamed" }, index + 1));
      const props = { id, name, value, rows: lines, wrap: "off", spellcheck: "false", autocapitalize: "off" };
      render(
        element,
        h("div.gutter", { "aria-hidden": true }, h("div", numbers)),
        h("textarea", { ...props, "aria-describedby": `${id}-hint`, oninput, onscroll: keepInStep }),
      );
      keepInStep();
    }
    draw();
    element.addEventListener("refused", onblame, { capture: true });
    return () => {};
  }
  return h(
    "div.field.wide",
    { key: name },
    h("label", { for: id }, label),
    h("div.numbered", { attach }),
    h("small", { id: `${id}-hint` }, hint),
  );
}
