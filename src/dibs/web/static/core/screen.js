// Lets any part ask for the page to be drawn again, without knowing who draws it.

let draw = () => {};
let due = false;

export function drawWith(drawer) {
  draw = drawer;
  window.addEventListener("resize", redraw);
}

export function redraw() {
  if (due) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    draw();
  });
}

export const isNarrow = () => window.innerWidth < 720;
