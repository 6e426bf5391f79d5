// Who is looking, and what the server says that they may do.

import { CSRF_TOKEN, DASHBOARD, call, get, post } from "./api.js";
import { forget, keep } from "./storage.js";

export const viewer = {};

export const know = (latest) => Object.assign(viewer, latest);

/** Whether their role opens a route, such as "POST /api/v1/users". */
export const may = (route) => viewer.routes.includes(route);

/** Gives `signed_in` and, if not, `why`. */
export const askIfSignedIn = () => get(`${DASHBOARD}/signed-in`);

/** Trades a token or a ticket, which is not kept, for a cookie and the secret that must go with it. */
export async function signIn(secret) {
  if (!/^[!-~]+$/.test(secret)) throw new Error("a token is one word, which begins with dibs_");
  const me = await post("/api/v1/session", undefined, { authorization: `Bearer ${secret}` });
  keep(CSRF_TOKEN, me.csrf_token);
  if (!(await get(`${DASHBOARD}/viewer`).catch(unlessSignedOut))?.by_session)
    throw new Error("this browser did not keep the session; allow cookies and site data for this address");
  return me;
}

function unlessSignedOut(error) {
  if (error.status !== 401) throw error;
}

export const signOut = () => call("DELETE", "/api/v1/session").then(() => forget(CSRF_TOKEN));
