// Managed databases. What these pages poll wakes none.

import { call, get, path, post } from "../client/api.js";
import { createOnce } from "../client/once.js";
import { can, canChange } from "../client/session.js";
import { share } from "../sandbox/share.js";
import { place } from "../ui/address.js";
import { button, link, namedLink } from "../ui/controls.js";
import { copyButton, copyable } from "../ui/copy.js";
import { confirmFirst } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { absolute, bytes, count, duration, mebibytes, money, moneyAmong, number } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, code, empty, facts, heading, notice, output, quiet, when } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { tell } from "../ui/toast.js";
import { askToDelete, changeDatabase, createDatabase } from "./forms.js";

const ROUTE = "/v1/databases";

/** @param {Api.Database} database */
const expiry = ({ sandbox_id, expires_at }) => (sandbox_id ? ["with ", link("sandboxes", sandbox_id)] : when(expires_at));

/** @param {AbortSignal} signal */
export function databasesPage(signal) {
  /** @param {Api.Database[]} databases */
  function render(databases) {
    if (!databases.length) return empty("No databases", "Each is a PostgreSQL that can be branched in a moment.");
    const money = moneyAmong(databases.map(({ cost_micros }) => cost_micros));
    return card(
      "Oldest first",
      table(databases, ({ id }) => id, [
        ["Database", (one) => [namedLink("databases", one), one.label && h("div", {}, quiet(one.label))]],
        ["Status", ({ status }) => badge(status)],
        ["Connections", ({ connections }) => number(connections), "figure"],
        ["Size", ({ held_bytes }) => bytes(held_bytes), "figure"],
        ["Cost", ({ cost_micros }) => money(cost_micros), "figure"],
        ["Owner", ({ owner }) => owner],
        ["Expires", expiry],
      ]),
    );
  }
  const create = () => createDatabase({ title: "New database", about: "It starts empty.", route: ROUTE });
  return [
    heading(
      "Databases",
      "Managed PostgreSQL. An idle one hibernates, and a connection wakes it.",
      can("manage") && button("New database", create, { class: "primary" }),
    ),
    live(signal, (signal) => get(ROUTE, {}, signal), render, 3).node,
  ];
}

/** The URL, whose password is copied and never shown. @param {Api.Database} database */
const address = ({ connection_url, password }) =>
  connection_url &&
  password &&
  h("span", { class: "copyable" }, code(connection_url.replace(password, "…")), copyButton("the URL", connection_url));

/** @param {Api.Database} database */
function settings(database) {
  const { backup_every_seconds: every, cloned_from } = database;
  return facts([
    ["URL", address(database)],
    ["Id", copyable("the id", database.id)],
    ["Label", database.label],
    ["Connections", number(database.connections)],
    ["Size", `${count(database.cpu, "CPU")}, ${mebibytes(database.memory_mb)} of memory`],
    ["Storage", `${bytes(database.held_bytes)} of ${mebibytes(database.storage_mb)}`],
    ["Hibernates", database.always_on ? "never" : `after ${duration(database.idle_seconds)} with no connection`],
    ["Backed up", every === null ? "on request" : `every ${duration(every)}`],
    ["Copy of", cloned_from && link("databases", cloned_from)],
    ["Owner", database.owner],
    ["Created", when(database.created_at)],
    ["Expires", expiry(database)],
    ["Cost so far", money(database.cost_micros)],
  ]);
}

/** @param {Api.Database} database @param {Api.DatabaseBackup[]} backups @param {() => Promise<void>} refresh */
function backupsCard(database, backups, refresh) {
  const route = path`/v1/databases/${database.id}/backups`;
  /** @param {Api.DatabaseBackup} backup */
  function actions({ id, created_at }) {
    const about = `It is a new database, as this one was on ${absolute(created_at)}.`;
    const restore = () => createDatabase({ title: "Restore this backup", about, route: ROUTE, backup: id });
    const remove = () =>
      confirmFirst("Delete this backup?", "It is deleted for good.", "Delete", () => call("DELETE", `${route}/${id}`));
    return [
      can("manage") && button("Restore", restore),
      canChange(database) && button("Delete backup", () => remove().then(refresh), { class: "danger" }),
    ];
  }
  return card(
    "Backups",
    !backups.length
      ? empty("No backups yet")
      : table(backups, ({ id }) => id, [
          ["Taken", ({ created_at }) => absolute(created_at)],
          ["Size", ({ held_bytes }) => bytes(held_bytes), "figure"],
          ["Kept", ({ location }) => (location === "remote" ? "in the bucket" : "on the host")],
          ["Expires", ({ expires_at }) => when(expires_at)],
          ["Actions", actions, "buttons"],
        ]),
    canChange(database) && button("Back up now", () => createOnce(route).then(refresh)),
  );
}

/** @param {AbortSignal} signal @param {string} named Its id or its name. */
export function databasePage(signal, named) {
  let route = path`/v1/databases/${named}`;

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {Api.Database} */
    const database = await get(route, {}, signal);
    // The name may be given to another database while the page is open.
    route = path`/v1/databases/${database.id}`;
    /** @type {[Api.DatabaseBackup[], {text: string} | null]} */
    const [backups, log] = await Promise.all([
      get(`${route}/backups`, {}, signal),
      canChange(database) ? get(`${route}/logs`, {}, signal) : null,
    ]);
    return { database, backups, log };
  }

  /** @param {string} title @param {string} consequence @param {string} verb @param {string} action */
  const confirmThenPost = (title, consequence, verb, action) =>
    confirmFirst(title, consequence, verb, () => post(`${route}/${action}`)).then(view.refresh);
  const hibernate = () => confirmThenPost("Hibernate it now?", "Its sessions end.", "Hibernate", "hibernate");
  const reset = () =>
    confirmThenPost("Reset its password?", "The old URL stops working at once.", "Reset", "reset-credentials");

  /** @param {Api.Database} database */
  async function remove(database) {
    if (!(await askToDelete(database, route))) return;
    tell(`All of ${database.name ?? database.id} is confirmed gone.`);
    if (!signal.aborted) location.replace(place("databases"));
  }

  /** @param {Api.Database} database */
  function actions(database) {
    const { status, always_on, sandbox_id } = database;
    const about = `It is a copy of ${database.name ?? database.id} as that is now, with a password of its own.`;
    const branch = () => createDatabase({ title: "New branch", about, route: `${route}/clone` });
    return [
      can("manage") && button("Branch", branch, { class: "primary" }),
      can("manage") && status === "hibernated" && button("Wake", () => post(`${route}/wake`).then(view.refresh)),
      canChange(database) && [
        status === "running" && !always_on && button("Hibernate", hibernate),
        button("Change", () => changeDatabase(database, route).then(view.refresh)),
        button("Share", () => share("database", database)),
        button("Reset password", reset),
        !sandbox_id && button("Delete", () => remove(database), { class: "danger" }),
      ],
    ];
  }

  /** @param {Awaited<ReturnType<typeof load>>} found */
  const render = ({ database, backups, log }) => [
    heading(database.name ?? database.id, badge(database.status), actions(database)),
    database.error && notice("bad", `Its last start failed: ${database.error}`),
    database.backup_error && notice("warn", `Its last backup failed: ${database.backup_error}`),
    card("Settings", settings(database)),
    backupsCard(database, backups, view.refresh),
    log?.text && card("Log", output("PostgreSQL's log", log.text)),
  ];

  /** @type {ReturnType<typeof live>} */
  const view = live(signal, load, render, 3);
  return view.node;
}
