// Who is looking, and what the server says that they may do.

import { DASHBOARD, call, get, post, useCsrfToken } from "./api.js";

export const viewer = {};

export function know(latest) {
  Object.assign(viewer, latest);
  useCsrfToken(latest.me.csrf_token);
}

/** Whether their role opens a route, such as "POST /api/v1/users". */
export const may = (route) => viewer.routes.includes(route);

/** Gives `signed_in` and, if not, `why`. */
export const knock = () => get("/signed-in");

/** Trades a token or a ticket for a cookie that no script can read. Neither is kept. */
export async function signIn(secret) {
  if (!/^[!-~]+$/.test(secret)) throw new Error("a token is one word, which begins with dibs_");
  const me = await post("/api/v1/session", undefined, { authorization: `Bearer ${secret}` });
  useCsrfToken(me.csrf_token);
  return me;
}

export const signOut = () => call("DELETE", "/api/v1/session");

/** Before a change after which the server will no longer know its owner by their Unix account. */
export async function keepAccess() {
  if (!viewer.me.csrf_token) await signIn((await post(`${DASHBOARD}/tickets`)).ticket);
}
