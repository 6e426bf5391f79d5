// Requests. Paths are taken from the page's own folder, so a proxy may serve it under a prefix.

import { withRepeatKey } from "./repeats.js";
import { recall } from "./storage.js";

export const DASHBOARD = "/api/v1/dashboard";
// A proxy may serve several servers under one origin, each at a path of its own.
export const CSRF_TOKEN = `dibs-csrf-token${location.pathname.slice(1)}`;
const AWAY = [0, 502, 503, 504];
const TIME_TO_READ = 30000; // else a reply that never comes would keep its page from ever asking again
const TIME_TO_ACT = 120000;
const NO_ANSWER = "no answer came from the server, so this may or may not have been done; it is safe to try again";
const COUNTED_ONCE = "an earlier try of this got no answer, and the two count as one";
const CREATED = 201;
const TIME_TO_SAVE = 60000;

export class Refusal extends Error {
  /** `code` is the kind of error, if dibs itself answered. */
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
    this.away = AWAY.includes(status);
  }
}

/** Empty values are left out, and a list repeats its name. */
export function withQuery(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
  return text ? `${path}?${text}` : path;
}

export const segment = encodeURIComponent;

export async function request(path, { method = "GET", body, headers = {}, signal } = {}) {
  // Read each time, since signing in on another tab replaces it along with the cookie.
  const csrfToken = recall(CSRF_TOKEN);
  if (csrfToken) headers = { "x-csrf-token": csrfToken, ...headers };
  if (method !== "GET") headers = { "content-type": "application/json", ...headers };
  let reply;
  try {
    reply = await fetch(`.${path}`, { method, headers, signal, body: body && JSON.stringify(body) });
  } catch {
    throw new Refusal(0, "the server cannot be reached");
  }
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, problem.detail ?? `the server answered ${reply.status}`, problem.code);
}

async function exchange(method, path, body, headers, isRepeat) {
  const signal = AbortSignal.timeout(method === "GET" ? TIME_TO_READ : TIME_TO_ACT);
  const reply = await request(path, { method, body, headers, signal });
  const content = await reply.json().catch(() => Promise.reject(new Refusal(0, "the server's answer was cut off")));
  if (isRepeat && reply.status === CREATED) content.warnings = [...(content.warnings ?? []), COUNTED_ONCE];
  return content;
}

/** A change whose reply is lost may have been made all the same, and its error says so. */
export function call(method, path, body, headers) {
  if (method === "GET" || body?.dry_run) return exchange(method, path, body, headers);
  const send = (key, isRepeat) => exchange(method, path, body, { "idempotency-key": key, ...headers }, isRepeat);
  return withRepeatKey(JSON.stringify([method, path, body]), send).catch((error) => {
    throw error.away && !error.code ? new Refusal(error.status, NO_ANSWER) : error;
  });
}

export const get = (path) => call("GET", path);
export const post = (path, body, headers) => call("POST", path, body, headers);

/** A plain link would not do, since it cannot send the session's header. */
export async function download(path, name) {
  const reply = await request(path);
  const file = await reply.blob().catch(() => Promise.reject(new Refusal(0, "the download was cut off")));
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), TIME_TO_SAVE);
}

export async function* chunksOf(reply) {
  const reader = reply.body.getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
