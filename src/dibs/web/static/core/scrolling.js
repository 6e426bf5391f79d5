// Where the window is scrolled to: a new page opens at its top, and Back returns to the place that was left.

const places = new Map(); // by the key that each entry of the history is given
let [entry, due] = [null, null];

history.scrollRestoration = "manual"; // the browser would try before the page has its data
// A reload forgets `places`.
window.addEventListener("pagehide", () => history.replaceState({ ...history.state, top: scrollY }, ""));

/**
 * Notes a change of address, before anything is drawn for it. `isNewPage` is false for a change of filter.
 * Returns whether it came by Back or Forward.
 */
export function arrive(isNewPage) {
  if (entry) places.set(entry, due ?? scrollY);
  const visited = history.state?.key;
  entry = visited ?? `${performance.timeOrigin} ${performance.now()}`;
  if (!visited) history.replaceState({ key: entry }, "");
  if (visited) due = places.get(visited) ?? history.state.top ?? 0;
  else if (isNewPage) due = 0;
  return Boolean(visited);
}

/** Scrolls to where the last arrival belongs. Call it once its page is drawn. */
export function scrollIfDue() {
  if (due !== null) window.scrollTo(0, due);
  due = null;
}

/** Tells the style sheets how tall the bars at the window's bottom are, so that they cover nothing. */
export function measureBars() {
  for (const [name, selector] of Object.entries({ "--bulk": ".bulk", "--toasts": "#toasts" })) {
    const height = document.querySelector(selector)?.offsetHeight;
    document.documentElement.style.setProperty(name, `${height ? height + 8 : 0}px`);
  }
}
