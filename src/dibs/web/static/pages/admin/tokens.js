// Everyone's own tokens. An admin sees those of all.

import { call, post } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { moment, now } from "../../core/format.js";
import { viewer } from "../../core/session.js";
import { button, card, empty, muted, table } from "../../parts/basics.js";
import { copyField } from "../../parts/copy.js";
import { ask, confirmThat, field, fields, notes, showSecret } from "../../parts/dialog.js";
import { adminPage } from "./tabs.js";

const TOKENS = "/api/v1/tokens";

export const title = () => "Tokens";
export const sources = () => ({ keys: TOKENS });

export function showToken(name, { token, warnings, login_command: login }) {
  const line = login && fields(copyField("login", "To sign a terminal in", login, "the command"));
  showSecret(`Token for ${name}`, ["It signs in here, and with ", h("code", "dibs login")], token, line, notes(warnings));
}

export function makeToken(name) {
  ask({
    title: `New token for ${name}`,
    body: fields(
      field("name", "What it is for"),
      field("expires_in", "Expires in", { placeholder: "Never", hint: "Like 90d" }),
    ),
    action: "Make it",
    send: async (values) => showToken(name, await post(TOKENS, { ...values, user: name })),
  });
}

function revoke({ id, user }) {
  const text = `Whatever uses it is shut out at once${id === viewer.token_id ? ", and that includes this browser" : ""}.`;
  const send = () => call("DELETE", `${TOKENS}/${id}`);
  const run = () => confirmThat(`Revoke token ${id} of ${user}?`, text, "Yes, revoke", send, `Revoked token ${id}`);
  return h("div.tools", button("Revoke", run, { "aria-label": `Revoke token ${id} of ${user}` }));
}

export function view({ keys: { tokens } }) {
  const valid = tokens.filter((token) => !token.revoked_at && !(token.expires_at && new Date(token.expires_at) <= now()));
  const about = ({ id, user, name }) => [
    h("span.title", user),
    muted(` no. ${id}`, name && `, ${name}`, id === viewer.token_id && " (this browser's)"),
  ];
  const columns = [
    ["Token", about, "lead"],
    ["Made", (token) => moment(token.created_at)],
    ["Expires", (token) => (token.expires_at ? moment(token.expires_at) : "Never")],
    ["", revoke, "actions"],
  ];
  return adminPage(
    "Tokens",
    card(
      "Tokens",
      button("New token", () => makeToken(viewer.me.name), { kind: "primary" }),
      valid.length ? table(columns, valid, (token) => token.id) : empty("A token signs in a laptop, a script or a browser."),
    ),
  );
}
