// Where the page is: `#/jobs?status=failed`. All of it is after the #, and so in no server's log.

import { pause, withQuery } from "./api.js";

export function currentRoute() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  const steps = path.split("/").filter(Boolean).map(decoded);
  return {
    address: location.hash,
    path: `/${steps.join("/")}`,
    steps,
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

function decoded(step) {
  try {
    return decodeURIComponent(step);
  } catch {
    return step;
  }
}

export const link = (path, query) => `#${withQuery(path, query)}`;

/** This page, with other values in its query. */
export function linkWith(changes) {
  const { path, query } = currentRoute();
  return link(path, { ...query, ...changes });
}

/** Resolves once the page that was shown has been left. */
export function go(target, { replace = false } = {}) {
  if (replace) location.replace(target);
  else location.hash = target;
  return pause(0);
}
