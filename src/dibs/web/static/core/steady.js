// Keeps a click from acting on what has only just come under the pointer. Pages redraw by
// themselves, and people aim at what they saw a moment ago.

const CONTROLS = "main :is(button, input[type=checkbox]), main :is(tbody, .items) a, #toasts :is(button, a)";
const SETTLE = 1000; // milliseconds in which to notice a change, and hold back a click
const NUDGE = 4; // pixels; a column shifts this far when a time in it ticks

const unsettled = new Map(); // each control, with its timer and whether its meaning has changed
let vacated = []; // where controls were, until a moment ago
let pressedEarly = null;

const meaningOf = (control) => control.getAttribute("href") ?? control.ariaLabel ?? control.textContent;

function survey() {
  const sight = (control) => ({ control, box: control.getBoundingClientRect(), meaning: meaningOf(control) });
  return new Map([...document.querySelectorAll(CONTROLS)].map((control) => [control, sight(control)]));
}

function overlap(a, b) {
  const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
  return across > NUDGE && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > NUDGE;
}

function unsettle(control, milliseconds, renamed) {
  const before = unsettled.get(control);
  clearTimeout(before?.timer);
  const timer = setTimeout(() => {
    unsettled.delete(control);
    control.removeAttribute("aria-disabled");
  }, milliseconds);
  unsettled.set(control, { timer, renamed: renamed || before?.renamed });
  control.setAttribute("aria-disabled", "true");
}

/** Runs `draw`, and briefly turns off each control that it moves, renames or puts in another's place. */
export function steadily(draw) {
  const before = survey();
  draw();
  const [after, now] = [survey(), performance.now()];
  vacated = vacated.filter((place) => place.until > now && place.address === location.hash);
  const waits = new Map();
  for (const [control, was] of before) {
    const is = after.get(control);
    const moved = is && Math.abs(is.box.top - was.box.top) > NUDGE;
    const renamed = is && is.meaning !== was.meaning;
    if (moved || renamed) waits.set(control, SETTLE);
    if (!is || moved || renamed || Math.abs(is.box.left - was.box.left) > NUDGE)
      vacated.push({ ...was, until: now + SETTLE, address: location.hash });
  }
  for (const [control, { box, meaning }] of after) {
    const last = vacated.findLast((place) => place.control !== control && overlap(place.box, box));
    const wait = waits.get(control) ?? (last && last.until - now);
    if (wait && (waits.has(control) || last.until === now + SETTLE || !unsettled.has(control)))
      unsettle(control, wait, before.has(control) && before.get(control).meaning !== meaning);
  }
}

/** Swallows clicks on unsettled controls, and calls `explain` for each. */
export function guardClicks(explain) {
  const controlOf = (event) => event.target.closest?.(CONTROLS);
  const onPress = (event) => (pressedEarly = unsettled.has(controlOf(event)) ? controlOf(event) : null);
  function onClick(event) {
    const control = controlOf(event);
    if (!control) return;
    // The keyboard's focus moves with its row, so only a new meaning can mislead a key press.
    const byKeyboard = event.detail === 0;
    if (byKeyboard ? !unsettled.get(control)?.renamed : !unsettled.has(control) && control !== pressedEarly) return;
    event.preventDefault();
    event.stopPropagation();
    explain();
  }
  document.addEventListener("pointerdown", onPress, { capture: true });
  document.addEventListener("click", onClick, { capture: true });
}
