import { h } from "../core/dom.js";
import { capital } from "../core/format.js";
import { redraw } from "../core/screen.js";
import { signIn } from "../core/session.js";
import { field, valuesOf } from "./dialog.js";
import { brand } from "./frame.js";

let problem = null;

export function signInPage(why, onSignedIn) {
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn(valuesOf(event.target).token ?? "");
      onSignedIn();
    } catch (error) {
      problem = error.message;
      redraw();
    }
  }
  document.title = "Sign in · dibs";
  const note = problem ?? why;
  return h(
    "main.door",
    { key: "door" },
    h(
      "form.card",
      { onsubmit, method: "post" },
      brand(),
      h("h1", "Sign in"),
      h("p", "Run ", h("code", "dibs open"), " in a terminal, or paste a token."),
      field("token", "Token", { type: "password", required: true, autofocus: true, placeholder: "dibs_…" }),
      note && h("p.note.bad", { role: "alert" }, capital(note)),
      h("button.primary", "Sign in"),
      h("small", "An admin can give you one. So can ", h("code", "dibs token create"), ", or the Tokens page of a browser that is signed in."),
    ),
  );
}
