// A log that opens at its end, however long it is, and follows what is written.

import { DASHBOARD, chunksOf, pause, request, withQuery } from "../core/api.js";
import { untilVisible } from "../core/changes.js";
import { h, render } from "../core/dom.js";
import { size } from "../core/format.js";
import { button } from "./basics.js";
import { Terminal, runsOf } from "./terminal.js";

const LINES = 500; // shown at first, and added by each look back
const MOST_FOLLOWED = 2 ** 20; // bytes, after which it starts afresh from the end
const FLOOD_REST = 500;
const RETRY = 1000;

export const styledLine = (line) =>
  runsOf(line).map(({ text, rules }) => (rules ? h("span", { style: rules }, text) : text));

/** `over` says that nothing more will be written. */
export function log(jobId, attempt, rank, over) {
  const attach = (element) => {
    const viewer = new LogViewer(element, jobId, { attempt, rank });
    return () => viewer.close();
  };
  return h("div.log", { key: `${attempt} ${rank}`, attach, "data-over": over });
}

class LogViewer {
  #closing = new AbortController();
  #chunks = []; // the bytes from #start to #end, less most that a progress bar has drawn over
  #start = 0;
  #end = 0;
  #shown = LINES;
  #loaded = false;
  #pinned = true;

  constructor(element, jobId, which) {
    Object.assign(this, { element, jobId, which, terminal: new Terminal() });
    this.#run();
  }

  close() {
    this.#closing.abort();
  }

  async #run() {
    let fresh = true;
    while (!this.#closing.signal.aborted) {
      const over = this.element.hasAttribute("data-over");
      try {
        if (fresh) await this.#openAtEnd();
        if (fresh && over) return;
        await untilVisible();
        fresh = await this.#follow();
        if (!fresh && over) return;
      } catch (error) {
        if (error.status && !error.away) return;
      }
      await pause(fresh ? FLOOD_REST : RETRY);
      // Starting afresh would take away what is being read.
      while (fresh && !this.#pinned && !this.#closing.signal.aborted) await pause(FLOOD_REST);
    }
  }

  async #piece(before) {
    const path = withQuery(`${DASHBOARD}/jobs/${this.jobId}/log`, { ...this.which, before });
    const reply = await request(path, { signal: this.#closing.signal });
    const [start, end] = ["dibs-offset", "dibs-end"].map((name) => Number(reply.headers.get(name)));
    return [start, new Uint8Array(await reply.arrayBuffer()), end];
  }

  async #openAtEnd() {
    const [start, bytes, end] = await this.#piece();
    [this.#start, this.#end, this.#chunks] = [start, end, [bytes]];
    [this.#shown, this.#loaded] = [LINES, true];
    this.#replay();
    this.#draw();
  }

  /** Returns true if more came than is worth keeping, and false once the stream ends. */
  async #follow() {
    const ending = new AbortController();
    const signal = AbortSignal.any([ending.signal, this.#closing.signal]);
    document.addEventListener("visibilitychange", () => ending.abort(), { signal });
    const path = withQuery(`/api/v1/jobs/${this.jobId}/logs`, { ...this.which, offset: this.#end, follow: true });
    const limit = this.#end + MOST_FOLLOWED;
    try {
      for await (const chunk of chunksOf(await request(path, { signal }))) {
        if (this.#end + chunk.length > limit) return true;
        this.#chunks.push(chunk);
        this.#end += chunk.length;
        this.#feed(chunk);
        this.#drawSoon();
      }
      return false;
    } finally {
      ending.abort();
    }
  }

  #feed(bytes) {
    const before = this.terminal.lines.length;
    this.terminal.write(this.decoder.decode(bytes, { stream: true }));
    if (!this.#pinned) this.#shown += this.terminal.lines.length - before;
  }

  #replay() {
    [this.terminal, this.decoder] = [new Terminal(), new TextDecoder()];
    for (const chunk of this.#chunks) this.terminal.write(this.decoder.decode(chunk, { stream: true }));
  }

  async #lookBack() {
    const [screen, before] = [this.element.firstChild, this.#start];
    if (this.terminal.lines.length <= this.#shown) {
      const [start, bytes] = await this.#piece(before).catch(() => []);
      if (!bytes || before !== this.#start) return;
      this.#start = start;
      this.#chunks.unshift(bytes);
      this.#replay();
    }
    const fromBottom = screen.scrollHeight - screen.scrollTop;
    [this.#shown, this.#pinned] = [Math.min(this.#shown + LINES, this.terminal.lines.length), false];
    this.#draw();
    screen.scrollTop = screen.scrollHeight - fromBottom;
  }

  #drawSoon() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.#draw();
    });
  }

  #pin(pinned) {
    if (pinned === this.#pinned) return;
    this.#pinned = pinned;
    this.#drawSoon();
  }

  #draw() {
    const { lines } = this.terminal;
    const first = Math.max(0, lines.length - this.#shown);
    const rows = lines.slice(first).map((line, index) => {
      if (line.changed)
        Object.assign(line, { changed: false, tree: h("div", { key: first + index }, styledLine(line)) });
      return line.tree;
    });
    const onscroll = ({ target }) => this.#pin(target.scrollHeight - target.scrollTop - target.clientHeight < 24);
    const earlier = `Show earlier output${this.#start ? ` (${size(this.#start)})` : ""}`;
    render(
      this.element,
      h(
        "div.screen",
        { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output", onscroll },
        (first > 0 || this.#start > 0) && button(earlier, () => this.#lookBack()),
        this.#loaded && !this.#end && h("p.silent", "No output."),
        h("div.lines", rows),
      ),
      !this.#pinned && button("Go to the end", () => this.#pin(true), { kind: "to-end" }),
    );
    if (this.#pinned) this.element.firstChild.scrollTop = this.element.firstChild.scrollHeight;
  }
}
