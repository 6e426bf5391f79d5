// The server's stream of changes. A hidden tab lets go of it: a browser has few connections.

import { DASHBOARD, chunksOf, pause, request } from "./api.js";
import { setServerTime } from "./format.js";

const SILENCE = 15000; // the server speaks every five seconds
const RETRY = 1000;

export async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Returns when `stillWelcome`, which is asked each time that the stream ends, says no. */
export async function followChanges({ onChange, onAway, stillWelcome }) {
  for (;;) {
    await untilVisible();
    const began = performance.now();
    await listen(onChange, onAway).catch(() => {});
    try {
      if (!(await stillWelcome())) return;
    } catch {
      onAway();
    }
    await pause(RETRY - (performance.now() - began));
  }
}

async function listen(onChange, onAway) {
  const ending = new AbortController();
  const { signal } = ending;
  const end = () => ending.abort();
  document.addEventListener("visibilitychange", end, { signal });
  // A server that hangs, or a tunnel that has died, refuses nothing: it only falls silent.
  const giveUp = () => {
    onAway();
    end();
  };
  let watchdog = setTimeout(giveUp, SILENCE);
  try {
    for await (const chunk of chunksOf(await request(`${DASHBOARD}/changes`, { signal }))) {
      clearTimeout(watchdog);
      watchdog = setTimeout(giveUp, SILENCE);
      const time = /data: ([\d.]+)\n\n$/.exec(new TextDecoder().decode(chunk));
      if (time) setServerTime(Number(time[1]));
      onChange();
    }
  } finally {
    clearTimeout(watchdog);
    end();
  }
}
