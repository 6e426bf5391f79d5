import { call, get, post, segment } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { may, viewer } from "../../core/session.js";
import { badge, button, card, muted, table } from "../../parts/basics.js";
import { ask, confirmThat, field, fields } from "../../parts/dialog.js";
import { openEditor } from "../../parts/editor.js";
import { TEAMS } from "../../parts/split.js";
import { report } from "../../parts/toast.js";
import { adminPage } from "./tabs.js";
import { teamsCard } from "./teams.js";
import { makeToken, showToken } from "./tokens.js";

const USERS = "/api/v1/users";

export const title = () => "Users";
export const sources = () => ({ people: USERS, groups: TEAMS });

const userFields = (user) => [
  field("role", "Role", { options: ["viewer", "researcher", "lead", "admin"], value: user.role }),
  field("team", "Team", { value: user.team, hint: "Its jobs go to the queue of its name, if there is one" }),
  field("unix_user", "Unix account", { value: user.unix_user, hint: "That a root server runs their jobs as" }),
];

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
  const isMe = name === viewer.me.name;
  const act = (label, run) => button(label, run, { "aria-label": `${label} ${name}` });
  const change = (values) => call("PATCH", `${USERS}/${segment(name)}`, values);
  const edit = () =>
    openEditor({
      title: `Edit ${name}`,
      body: fields(userFields(user)),
      was: user,
      reread: async () => (await get(USERS)).users.find((other) => other.id === user.id),
      warn: ({ role }) => isMe && role && "That is your own role, and only another admin can give it back.",
      save: change,
      done: (saved) => `Changed ${name}: ${saved.role}, ${saved.team ? `in team ${saved.team}` : "in no team"}`,
    });
  const disable = () =>
    confirmThat(
      `Disable ${name}?`,
      isMe
        ? "That is you. You are shut out at once, and only another admin can let you back."
        : "They are shut out at once, and their waiting jobs do not start.",
      "Yes, disable",
      () => change({ disabled: true }),
      `Disabled ${name}`,
    );
  const enable = () => report(change({ disabled: false }), `Enabled ${name}`);
  return h(
    "div.tools",
    !user.owner && [act("Edit", edit), user.disabled ? act("Enable", enable) : act("Disable", disable)],
    !user.disabled && !viewer.out_of_reach.includes(name) && act("New token", () => makeToken(name)),
  );
}

export function view({ people: { users }, groups: { teams } }) {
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
    ["Unix account", ({ unix_user: account, lost_link: lost }) => account ?? (lost ? muted(`Unlinked, since ${lost.account} ${lost.cause}`) : "–")],
    manages && ["", actions, "actions"],
  ];
  const advice = !viewer.team_mode && h("p.aside", "This is a personal server. Add a user to open it to your lab.");
  return adminPage(
    "Users",
    card(
      "Users",
      manages && button("Add a user", addUser, { kind: "primary" }),
      table(columns, users, (user) => user.id),
      advice,
    ),
    teamsCard(teams),
  );
}
