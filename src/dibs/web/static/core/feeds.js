// The replies that a page is drawn from. Each is fetched again whenever something changes.

import { get, pause } from "./api.js";

// A busy queue changes all the time, and no page may take more than a part of the server.
const LEAST_REST = 60;
const REST_FACTOR = 2;

export class Feeds {
  #feeds = new Map();

  constructor(onNews) {
    this.onNews = onNews;
  }

  /** Takes names and paths. While a changed path is fetched, the old reply still stands. */
  want(paths) {
    for (const name of this.#feeds.keys()) if (!paths[name]) this.#feeds.delete(name);
    for (const [name, path] of Object.entries(paths)) {
      const old = this.#feeds.get(name);
      if (path && old?.path !== path) {
        this.#feeds.set(name, { path, data: old?.data });
        this.#fetch(name);
      }
    }
  }

  refresh() {
    for (const name of this.#feeds.keys()) this.#fetch(name);
  }

  get data() {
    return Object.fromEntries([...this.#feeds].map(([name, feed]) => [name, feed.data]));
  }

  get settled() {
    return [...this.#feeds.values()].every((feed) => feed.answered);
  }

  /** Whether each reply that stands is the reply to the path that is wanted now. */
  get upToDate() {
    return [...this.#feeds.values()].every((feed) => feed.loaded);
  }

  get errors() {
    return [...this.#feeds.values()].map((feed) => feed.error).filter(Boolean);
  }

  async #fetch(name) {
    const feed = this.#feeds.get(name);
    feed.stale = true;
    if (feed.busy) return;
    feed.busy = true;
    while (feed.stale && this.#feeds.get(name) === feed) {
      const began = performance.now();
      feed.stale = false;
      try {
        Object.assign(feed, { data: await get(feed.path), error: null, loaded: true });
      } catch (error) {
        feed.error = error;
      }
      feed.answered = true;
      const took = performance.now() - began;
      this.onNews();
      await pause(Math.max(LEAST_REST, took * REST_FACTOR));
    }
    feed.busy = false;
  }
}
