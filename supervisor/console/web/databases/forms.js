// The forms that make, change and delete databases.

import { call, get } from "../client/api.js";
import { createOnce } from "../client/once.js";
import { isDeveloper } from "../client/session.js";
import { place } from "../ui/address.js";
import { checkbox, field, fields, input, link } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { bytes, count } from "../ui/format.js";
import { expiryField, expiryOf, numberOf } from "../ui/inputs.js";
import { bullets } from "../ui/parts.js";

/** @param {string} label @param {string} name @param {number} [value] */
const size = (label, name, value) => field(label, input({ name, value, type: "number", min: 1, placeholder: "default" }));

/** @param {Api.Database} [database] The one that is being changed. */
const settingsFields = (database) => [
  fields(
    size("CPUs", "cpu", database?.cpu),
    size("Memory, MiB", "memory_mb", database?.memory_mb),
    size("Storage, MiB", "storage_mb", database?.storage_mb),
  ),
  checkbox("always_on", "Never hibernate it", database?.always_on),
  !database?.sandbox_id && expiryField(database ? "As it is" : "As the organization's volumes do"),
];

/** @param {(name: string) => string} value */
const settingsOf = (value) => ({
  cpu: numberOf(value("cpu")),
  memory_mb: numberOf(value("memory_mb")),
  storage_mb: numberOf(value("storage_mb")),
  always_on: Boolean(value("always_on")),
  expires_at: expiryOf(value("days")),
});

/** Asks for a new database, and shows it. @param {{title: string, about: string, route: string, backup?: string}} origin */
export async function createDatabase({ title, about, route, backup }) {
  /** @type {Api.Database | undefined} */
  const created = await ask({
    title,
    body: [h("p", {}, about), field("Name", input({ name: "name", placeholder: "optional" })), settingsFields()],
    verb: "Create",
    act: (value) => createOnce(route, { name: value("name") || undefined, from_backup: backup, ...settingsOf(value) }),
  });
  if (created) location.hash = place("databases", created.id);
}

/** @param {Api.Database} database @param {string} route */
export function changeDatabase(database, route) {
  const owner = input({ name: "owner", value: database.owner, required: true });
  return ask({
    title: "Change this database",
    body: [
      h("p", {}, "A new size restarts it, which ends its sessions."),
      settingsFields(database),
      !isDeveloper() && !database.sandbox_id && field("Owner", owner),
    ],
    verb: "Save",
    act(value) {
      const newOwner = value("owner") && value("owner") !== database.owner ? value("owner") : undefined;
      return call("PATCH", route, { json: { ...settingsOf(value), owner: newOwner } });
    },
  });
}

/** Names all that a deletion takes with it, and gives the receipt. @param {Api.Database} database @param {string} route */
export async function askToDelete({ id, name }, route) {
  /** @type {Api.DatabaseDeletion} */
  const { held_bytes, backups, connections, sandboxes, branches } = await get(`${route}/deletion`);
  const body = [
    h("p", {}, `The ${bytes(held_bytes)} of ${name ?? id} are lost for good.`),
    backups.length > 0 && h("p", {}, `It takes ${count(backups.length, "backup")} with it.`),
    connections > 0 && h("p", {}, `That cuts ${count(connections, "connection")}.`),
    sandboxes.length > 0 && [
      h("p", {}, "These sandboxes lose their database:"),
      bullets(sandboxes.map((sandbox) => link("sandboxes", sandbox))),
    ],
    branches.length > 0 && h("p", {}, `Branches that are kept: ${branches.length}.`),
  ];
  const act = () => call("DELETE", route);
  return ask({ title: "Delete this database?", body, verb: "Delete", isDestructive: true, act });
}
