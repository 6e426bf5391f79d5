// Teams, and the queue that each one's jobs go to.

import { call, get, segment } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { may, viewer } from "../../core/session.js";
import { button, card, muted, queueName, table } from "../../parts/basics.js";
import { confirmThat, field, fields } from "../../parts/dialog.js";
import { openEditor } from "../../parts/editor.js";
import { TEAMS, strayTeamsNote } from "../../parts/split.js";

function actions(team) {
  const { name } = team;
  const path = `${TEAMS}/${segment(name)}`;
  const options = new Map([["", "The queue of its name, or else default"], ...viewer.queues.map((each) => [each, each])]);
  const hint = "For its members' jobs that name no queue. Jobs that wait already stay where they are.";
  const edit = () =>
    openEditor({
      title: `Edit team ${name}`,
      body: fields(field("queue", "Queue", { options, value: team.queue, wide: true, hint })),
      was: team,
      reread: async () => (await get(TEAMS)).teams.find((other) => other.name === name),
      save: ({ queue }) => call("PUT", path, { queue }),
      done: (saved) => `The jobs of team ${name} now go to queue ${saved.effective_queue}.`,
    });
  const erase = () =>
    confirmThat(`Delete team ${name}?`, "Its queue stays.", "Yes, delete", () => call("DELETE", path), `Deleted team ${name}`);
  return h(
    "div.tools",
    !team.members.length && button("Delete", erase, { "aria-label": `Delete team ${name}` }),
    button("Edit", edit, { "aria-label": `Edit team ${name}` }),
  );
}

export function teamsCard(teams) {
  const how = ({ queue, effective_queue: used }) => !queue && (used === "default" ? " as it has none" : " by its name");
  const columns = [
    ["Team", (team) => h("span.title", team.name), "lead"],
    ["Members", (team) => team.members.join(", ") || "–"],
    ["Its jobs go to", (team) => [queueName(team.effective_queue), muted(how(team))]],
    may(`POST ${TEAMS}`) && ["", actions, "actions"],
  ];
  return teams.length > 0 && card("Teams", null, table(columns, teams, (team) => team.name), strayTeamsNote(teams, true));
}
