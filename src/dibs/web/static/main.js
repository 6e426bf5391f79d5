// Signs in, follows the address and the server, and draws the page that is asked for.

import { DASHBOARD, pause } from "./core/api.js";
import { followChanges } from "./core/changes.js";
import { h, render, visible } from "./core/dom.js";
import { Feeds } from "./core/feeds.js";
import { currentRoute, go, link, linkWith } from "./core/route.js";
import { drawWith, redraw } from "./core/screen.js";
import { arrive, measureBars, scrollIfDue } from "./core/scrolling.js";
import { askIfSignedIn, know, signIn } from "./core/session.js";
import { guardClicks, steadily } from "./core/steady.js";
import { empty } from "./parts/basics.js";
import { closeDialogs } from "./parts/dialog.js";
import { awayBanner, frame, watchKeys } from "./parts/frame.js";
import { signInPage } from "./parts/sign-in.js";
import { toast } from "./parts/toast.js";
import { worded } from "./parts/wording.js";

const ADMIN_PAGES = ["approvals", "nodes", "users", "tokens", "budgets", "usage", "audit"];
// A page exports `title`, `sources` (the paths that it is drawn from) and `view`; maybe `enter`.
// Its `controls`, if any, are what stays when the server refuses what the address asks for.
const PAGES = [
  [/^\/$/, "overview"],
  [/^\/jobs$/, "jobs"],
  [/^\/jobs\/./, "job"],
  [/^\/queues$/, "queues"],
  [/^\/admin(\/limits)?$/, "admin/limits"],
  ...ADMIN_PAGES.map((name) => [`^/admin/${name}$`, `admin/${name}`]),
];
const NO_PAGE = {
  title: () => "No such page",
  sources: () => ({}),
  view: () => trouble("There is no such page", "The address may be mistyped."),
};

const root = document.getElementById("app");
const common = new Feeds(redraw);
let feeds = new Feeds(redraw);
let [route, page, door, away] = [null, null, null, false];

function trouble(title, text) {
  const isNarrowed = Object.keys(route.query).length > 0;
  const [href, way] = isNarrowed ? [link(route.path), "Clear the search and the filters"] : ["#/", "Go to the overview"];
  return [page.controls?.(route) ?? h("h1", title), h("div.card", empty(text, h("a", { href }, way)))];
}

function draw() {
  if (!door) return render(root, away && awayBanner());
  if (!door.signed_in) return render(root, signInPage(door.why, enter));
  common.want({ viewer: `${DASHBOARD}/viewer` });
  if (!common.data.viewer) return render(root, away && awayBanner());
  know(common.data.viewer);
  if (page) feeds.want(page.sources(route, feeds.data));
  const refusal = feeds.errors.find((error) => !error.away && error.status !== 401);
  const ready = page && (feeds.shown || Object.values(feeds.data).every(Boolean));
  let content = null;
  if (refusal && (!ready || [403, 404].includes(refusal.status))) {
    content = trouble("This cannot be shown", worded(`${refusal.message}.`));
    feeds.refused = true;
  } else if (!ready && page && feeds.refused) {
    content = page.controls?.(route); // which may be being typed in
  } else if (ready) {
    feeds.shown = true;
    const words = refusal && worded(`${refusal.message}. What is shown below is from before.`);
    content = [refusal && h("p.note.bad", { role: "alert" }, words), page.view(feeds.data, route)];
    document.title = `${visible(page.title(feeds.data))} · dibs`;
  }
  const stale = away || feeds.errors.some((error) => error.away);
  render(root, frame({ route, content, away: stale, busy: !content || !feeds.settled }));
  measureBars();
  if (content && feeds.settled) scrollIfDue();
  if (ready && feeds.upToDate) feeds.address = route.address;
  else if (ready && feeds.errors.some((error) => error.away)) takeChoiceBack();
}

/** Returns to the address that the replies belong to, so that no filter stands over data that it did not choose. */
function takeChoiceBack() {
  if (route.address !== location.hash || [undefined, route.address].includes(feeds.address)) return;
  go(feeds.address || "#", { replace: true });
  toast("The server is away, so that choice was taken back.");
}

async function navigate() {
  const next = currentRoute();
  if (next.query.ticket) return enter();
  const isNewPage = next.path !== route?.path || next.query.page !== route.query.page;
  const isReturn = arrive(isNewPage);
  if (isNewPage || isReturn) closeDialogs();
  // Typing a search leads back to the first page, and must keep the focus.
  if (page && isNewPage && !document.activeElement.closest("[role=search]"))
    document.querySelector("main")?.focus({ preventScroll: true });
  if (next.path !== route?.path || !page) {
    feeds.want({});
    [route, page] = [next, null];
    redraw();
    const name = PAGES.find(([pattern]) => next.path.match(pattern))?.[1];
    // A page that cannot be had belongs to a release that the server has since left.
    const module = name ? await import(`./pages/${name}.js`).catch(reloadOnceBack) : NO_PAGE;
    if (currentRoute().path !== next.path) return;
    [page, feeds] = [module, new Feeds(redraw)];
    page.enter?.();
  }
  route = currentRoute();
  redraw();
}

async function reloadOnceBack() {
  await patientKnock();
  await pause(1000);
  location.reload();
  return new Promise(() => {});
}

async function patientKnock() {
  for (;;) {
    try {
      return await askIfSignedIn();
    } catch {
      setAway(true);
      await pause(1000);
    }
  }
}

function setAway(value) {
  if (away !== value) redraw();
  away = value;
}

/** The ticket of `dibs open` leaves the address before anything else happens. */
async function spendTicket() {
  const { query } = currentRoute();
  if (!query.ticket) return;
  history.replaceState(null, "", linkWith({ ticket: null }));
  await signIn(query.ticket).then(
    (me) => toast(`Signed in as ${me.name}`),
    (error) => toast(error.message, { failed: true }),
  );
}

async function enter() {
  await spendTicket();
  const following = door?.signed_in;
  navigate();
  door = await patientKnock();
  setAway(false);
  redraw();
  if (!door.signed_in) return;
  if (following) return refresh();
  await followChanges({
    onChange: () => {
      setAway(false);
      refresh();
    },
    onAway: () => setAway(true),
    stillWelcome: async () => (await askIfSignedIn()).signed_in,
  });
  location.reload(); // so that nothing of theirs stays on the screen, or in memory
}

function refresh() {
  common.refresh();
  feeds.refresh();
}

drawWith(() => steadily(draw));
guardClicks(() => toast("That had only just moved or changed, so nothing was done. Check it, and try again."));
watchKeys();
window.addEventListener("hashchange", navigate);
enter();
