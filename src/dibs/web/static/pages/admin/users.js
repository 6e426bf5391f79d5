import { call, get, post, segment } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { moment, now } from "../../core/format.js";
import { may, viewer } from "../../core/session.js";
import { badge, button, card, muted, table } from "../../parts/basics.js";
import { copyField } from "../../parts/copy.js";
import { ask, confirmThat, field, fields, notes, showSecret } from "../../parts/dialog.js";
import { openEditor } from "../../parts/editor.js";
import { report } from "../../parts/toast.js";
import { adminPage } from "./tabs.js";

const [USERS, TOKENS] = ["/api/v1/users", "/api/v1/tokens"];

export const title = () => "Users";
export const sources = () => ({ people: USERS, keys: TOKENS });

const userFields = (user) => [
  field("role", "Role", { options: ["viewer", "researcher", "lead", "admin"], value: user.role }),
  field("team", "Team", { value: user.team }),
  field("unix_user", "Unix account", { value: user.unix_user, hint: "That a root server runs their jobs as" }),
];

function showToken(name, { token, warnings, login_command: login }) {
  const line = login && fields(copyField("login", "To sign a terminal in", login, "the command"));
  showSecret(`Token for ${name}`, ["It signs in here, and with ", h("code", "dibs login")], token, line, notes(warnings));
}

function addUser() {
  const warning =
    !viewer.team_mode && h("p.note", "The first user turns team mode on, for good. This browser stays signed in.");
  async function send(values) {
    showToken(values.name, await post(USERS, values));
  }
  ask({
    title: "Add a user",
    body: [warning, fields(field("name", "Name", { required: true }), userFields({ role: "researcher" }))],
    action: "Add",
    send,
  });
}

function actions(user) {
  const { name } = user;
  const act = (label, run) => button(label, run, { "aria-label": `${label} ${name}` });
  const change = (values) => call("PATCH", `${USERS}/${segment(name)}`, values);
  const edit = () =>
    openEditor({
      title: `Edit ${name}`,
      body: fields(userFields(user)),
      was: user,
      reread: async () => (await get(USERS)).users.find((other) => other.id === user.id),
      save: change,
      done: (saved) => `Changed ${name}: ${saved.role}, ${saved.team ? `in team ${saved.team}` : "in no team"}`,
    });
  const disable = () =>
    confirmThat(
      `Disable ${name}?`,
      "They are shut out at once, and their waiting jobs do not start.",
      "Yes, disable",
      () => change({ disabled: true }),
      `Disabled ${name}`,
    );
  const enable = () => report(change({ disabled: false }), `Enabled ${name}`);
  const token = () =>
    ask({
      title: `New token for ${name}`,
      body: fields(
        field("name", "What it is for"),
        field("expires_in", "Expires in", { placeholder: "Never", hint: "Like 90d" }),
      ),
      action: "Make it",
      send: async (values) => showToken(name, await post(TOKENS, { ...values, user: name })),
    });
  return h(
    "div.tools",
    !user.owner && [act("Edit", edit), user.disabled ? act("Enable", enable) : act("Disable", disable)],
    act("New token", token),
  );
}

function tokenTable(tokens) {
  const revoke = ({ id, user }) => {
    const send = () => call("DELETE", `${TOKENS}/${id}`);
    const run = () =>
      confirmThat(
        `Revoke token ${id} of ${user}?`,
        "Whatever uses it is shut out at once, browsers too.",
        "Yes, revoke",
        send,
        `Revoked token ${id}`,
      );
    return h("div.tools", button("Revoke", run, { "aria-label": `Revoke token ${id} of ${user}` }));
  };
  const columns = [
    [
      "Token",
      (token) => [h("span.title", token.user), muted(` no. ${token.id}`, token.name && `, ${token.name}`)],
      "lead",
    ],
    ["Made", (token) => moment(token.created_at)],
    ["Expires", (token) => (token.expires_at ? moment(token.expires_at) : "Never")],
    ["", revoke, "actions"],
  ];
  return table(columns, tokens, (token) => token.id);
}

export function view({ people: { users }, keys: { tokens } }) {
  const manages = may(`POST ${USERS}`);
  const columns = [
    [
      "User",
      (user) => [
        h("span.title", user.name),
        user.owner && muted(" runs the server"),
        " ",
        user.disabled && badge("Disabled", "cancelled"),
      ],
      "lead",
    ],
    ["Role", (user) => user.role],
    ["Team", (user) => user.team ?? "–"],
    ["Unix account", (user) => user.unix_user ?? "–"],
    manages && ["", actions, "actions"],
  ];
  const advice = !viewer.team_mode && h("p.aside", "This is a personal server. Add a user to open it to your lab.");
  const valid = tokens.filter(
    (token) => !token.revoked_at && !(token.expires_at && new Date(token.expires_at) <= now()),
  );
  return adminPage(
    "Users",
    card(
      "Users",
      manages && button("Add a user", addUser, { kind: "primary" }),
      table(columns, users, (user) => user.id),
      advice,
    ),
    valid.length > 0 && card("Tokens", null, tokenTable(valid)),
  );
}
