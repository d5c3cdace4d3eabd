// The frame around the pages, and which of them is shown.

import { drainBanner } from "./admin/drain-banner.js";
import { eventsPage } from "./admin/events.js";
import { hostPage } from "./admin/host.js";
import { keysPage } from "./admin/keys.js";
import { peoplePage, personPage } from "./admin/people.js";
import { runPage } from "./agents/run.js";
import { runsPage } from "./agents/runs.js";
import { schedulePage, schedulesPage } from "./agents/schedules.js";
import { workflowPage, workflowsPage } from "./agents/workflows.js";
import { call, failedWith } from "./client/api.js";
import { continueSignIn, revokeIfFromSignIn } from "./client/provider.js";
import { begin, can, end, isSignedIn, me, refusal, store, storedKey } from "./client/session.js";
import { databasePage, databasesPage } from "./databases/databases.js";
import { keptPage } from "./pages/kept.js";
import { receiptPage } from "./pages/receipt.js";
import { receiptsPage } from "./pages/receipts.js";
import { sandboxPage } from "./pages/sandbox.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { signInPage } from "./pages/sign-in.js";
import { usagePage } from "./pages/usage.js";
import { buildPage } from "./templates/build.js";
import { templatePage, templatesPage } from "./templates/templates.js";
import { place } from "./ui/address.js";
import { button } from "./ui/controls.js";
import { ask } from "./ui/dialog.js";
import { fill, h } from "./ui/dom.js";
import { sentence, words } from "./ui/format.js";
import { losses } from "./ui/leaving.js";
import { empty, heading, notice } from "./ui/parts.js";
import { complain, toasts } from "./ui/toast.js";

/** @import { Need } from "./client/session.js" */
/** @import { Content } from "./ui/dom.js" */

/**
 * @typedef {object} Section
 * @property {string} title In lower case, it is also the section's address.
 * @property {Need} need For the list. The supervisor answers for a single item.
 * @property {(signal: AbortSignal) => Content} list
 * @property {(signal: AbortSignal, name: string) => Content} [item]
 * @property {string} [under] The section that stands for it in the menu.
 */

/** @type {Section[]} */
const SECTIONS = [
  { title: "Sandboxes", need: "look", list: sandboxesPage, item: sandboxPage },
  { title: "Receipts", need: "review", list: receiptsPage, item: receiptPage },
  { title: "Databases", need: "review", list: databasesPage, item: databasePage },
  { title: "Kept", need: "review", list: keptPage },
  { title: "Templates", need: "review", list: templatesPage, item: templatePage },
  { title: "Builds", need: "review", list: templatesPage, item: buildPage, under: "Templates" },
  { title: "Runs", need: "review", list: runsPage, item: runPage },
  { title: "Workflows", need: "review", list: workflowsPage, item: workflowPage },
  { title: "Schedules", need: "review", list: schedulesPage, item: schedulePage },
  { title: "Usage", need: "review", list: usagePage },
  { title: "Events", need: "oversee", list: eventsPage },
  { title: "People", need: "review", list: peoplePage, item: personPage },
  { title: "Keys", need: "own keys", list: keysPage },
  { title: "Host", need: "look", list: hostPage },
];

const RETRY_MS = 2000;

const main = h("main", { tabindex: -1, class: "stack" });
const menu = h("nav", { "aria-label": "Sections" });
const banner = h("div");
/** Aborted when the tab signs out. */
let stay = new AbortController();
/** Aborted when the page is left. */
let visit = new AbortController();
/** Whether the person is being asked about leaving the page, whose address has changed already. */
let isAsking = false;

function leave() {
  visit.abort();
  visit = new AbortController();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
}

/** @param {Section | undefined} section @param {string} name Still percent-encoded. @returns {Content} */
function page(section, name) {
  if (!section || (name && !section.item)) return heading("No such page", "Choose one from the menu.");
  try {
    if (name) return section.item?.(visit.signal, decodeURIComponent(name));
    if (can(section.need)) return section.list(visit.signal);
    return [heading(section.title, ""), empty("Not with this key", refusal(section.need))];
  } catch (error) {
    return [heading(section.title, ""), notice("bad", sentence(error))];
  }
}

/** The sections that the key can use. @param {string | undefined} current */
const links = (current) =>
  SECTIONS.filter(({ need, under }) => can(need) && !under).map(({ title }) =>
    h("a", { href: place(title.toLowerCase()), "aria-current": title === current && "page" }, title),
  );

function show() {
  if (!isSignedIn()) return;
  leave();
  const [, address, name = ""] = location.hash.split("?")[0].split("/");
  const section = SECTIONS.find(({ title }) => title.toLowerCase() === (address || "sandboxes"));
  fill(menu, links(section?.under ?? section?.title));
  document.title = [name, section?.title, "Mayfly"].filter(Boolean).join(" · ");
  const { key } = me();
  const warning =
    key.name === "console" &&
    key.role === "admin" &&
    notice(
      "warn",
      h(
        "span",
        {},
        "This key was shown on the appliance's screen. ",
        h("a", { href: place("keys") }, "Make another"),
        ", sign in with that, and revoke this one.",
      ),
    );
  fill(main, banner, warning, page(section, name));
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** Tells whether the person wants to go on, if that would lose anything. @param {"page" | "tab"} left @param {string} verb */
async function mayLeave(left, verb) {
  const body = losses(left).map((loss) => h("p", {}, loss));
  return !body.length || ask({ title: `${verb} now?`, body, verb, isDestructive: true, act: async () => true });
}

/** @param {HashChangeEvent} event */
async function navigate({ oldURL }) {
  if (isAsking) return;
  isAsking = true;
  const isWanted = await mayLeave("page", "Leave");
  isAsking = false;
  if (isWanted) show();
  else history.pushState(null, "", oldURL);
}

/** @param {string} secret */
async function signIn(secret) {
  begin(secret, await call("GET", "/v1/me", { key: secret }));
  const { key, org } = me();
  const account = h(
    "div",
    { class: "account" },
    h(
      "div",
      {},
      h("strong", {}, key.person ?? (key.name || key.id)),
      h("small", {}, `${words(key.role)} of ${org.name}`),
    ),
    button("Sign out", signOutAndRevoke),
  );
  const brand = h("div", { class: "brand" }, h("img", { src: "icon.svg", alt: "" }), "Mayfly");
  fill(
    document.body,
    h(
      "div",
      { class: "frame" },
      button("Skip to the page", () => main.focus(), { class: "skip" }),
      h("header", { class: "side" }, brand, menu, account),
      main,
    ),
    toasts,
  );
  stay = new AbortController();
  fill(banner, drainBanner(stay.signal));
  show();
}

async function signOutAndRevoke() {
  if (!(await mayLeave("tab", "Sign out"))) return;
  const { key } = me();
  const secret = storedKey();
  signOut();
  await revokeIfFromSignIn(key, secret);
}

/** @param {unknown} [why] */
function signOut(why) {
  // Before the key is forgotten, because an open terminal needs it to kill its shell.
  leave();
  end();
  stay.abort();
  [main, toasts].forEach((part) => fill(part));
  document.title = "Sign in · Mayfly";
  fill(document.body, signInPage(signIn, why), toasts);
  document.querySelector("input")?.focus();
}

/** Signs in with the key that the tab has. Only a refusal of that key signs the tab out. @param {string} secret */
async function resume(secret) {
  store(secret);
  try {
    await signIn(secret);
  } catch (error) {
    if (storedKey() !== secret) return;
    if (failedWith(error, "unauthorized", "forbidden")) return signOut(error);
    const why = `${sentence(error)} You are still signed in, and this page keeps trying.`;
    const waiting = empty(
      "Waiting for the supervisor",
      why,
      button("Sign out", () => signOut()),
    );
    if (!document.querySelector(".empty")) fill(document.body, h("main", { class: "sign-in" }, waiting), toasts);
    setTimeout(() => storedKey() === secret && resume(secret), RETRY_MS);
  }
}

addEventListener("hashchange", navigate);
addEventListener("key-refused", (event) => signOut(/** @type {CustomEvent} */ (event).detail));
addEventListener("unhandledrejection", ({ reason }) => complain(reason));
addEventListener("pagehide", leave);
addEventListener("pageshow", ({ persisted }) => persisted && show());

async function start() {
  const secret = (await continueSignIn()) ?? storedKey();
  if (secret) await resume(secret);
  else signOut();
}

start().catch(signOut);
