// Makes it safe to send a request again when its reply was lost: the repeat carries the same key.

const REMEMBERED = 10 * 60 * 1000; // after that, the same request is taken to be meant anew

const unanswered = new Map(); // by the request's text

/** Calls `send(key, isRepeat)`. The key is that of an equal request, if it is not known what came of that one. */
export async function withRepeatKey(text, send) {
  for (const [other, { until, dialog }] of unanswered) if (until < Date.now() && !dialog?.open) unanswered.delete(other);
  const earlier = unanswered.get(text);
  const key = earlier?.key ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  const dialog = document.querySelector("dialog[open]");
  unanswered.set(text, { key, dialog, until: Date.now() + REMEMBERED });
  try {
    const reply = await send(key, Boolean(earlier));
    unanswered.delete(text);
    return reply;
  } catch (error) {
    if (!error.away) unanswered.delete(text);
    throw error;
  }
}
