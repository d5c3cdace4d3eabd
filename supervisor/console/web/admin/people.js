// The organization's people, and what each of them owns.

import { Failure, call, get, path } from "../client/api.js";
import { createOnce } from "../client/once.js";
import { can, isDeveloper, me } from "../client/session.js";
import { filteredPlace, place } from "../ui/address.js";
import { button, field, fields, input, link, select } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { count, mebibytes, words } from "../ui/format.js";
import { numberOf } from "../ui/inputs.js";
import { live } from "../ui/live.js";
import { badge, bullets, card, code, empty, facts, heading, notice, quiet, when } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { tell } from "../ui/toast.js";
import { ROLES, createKey } from "./new-key.js";

/** The kinds of thing that have pages, each with its section. @type {Record<string, string | undefined>} */
const SECTIONS = {
  sandbox: "sandboxes",
  database: "databases",
  run: "runs",
  workflow: "workflows",
  schedule: "schedules",
};

/** @param {Api.Person} person */
function describeQuota({ role, quota }) {
  const usual = role === "developer" ? me().org.developer_quota : undefined;
  const limit = (/** @type {keyof Api.Quota} */ name) => quota[name] ?? usual?.[name] ?? null;
  const sandboxes = limit("sandboxes");
  const memory = limit("memory_mb");
  const storage = limit("storage_mb");
  const parts = [
    sandboxes !== null && count(sandboxes, "sandbox"),
    memory !== null && `${mebibytes(memory)} of memory`,
    storage !== null && `${mebibytes(storage)} of storage`,
  ];
  return parts.filter(Boolean).join(", ") || quiet("only the organization's");
}

/** @param {Api.Person} [person] */
function termsFields(person) {
  const limit = (/** @type {string} */ label, /** @type {keyof Api.Quota} */ name) =>
    field(label, input({ name, type: "number", min: 0, placeholder: "default", value: person?.quota[name] }));
  return [
    field("Role", select(ROLES, { name: "role" }, person?.role ?? "developer")),
    fields(limit("Sandboxes", "sandboxes"), limit("Memory, MiB", "memory_mb"), limit("Storage, MiB", "storage_mb")),
  ];
}

/** @param {(name: string) => string} value */
const termsOf = (value) => ({
  role: value("role"),
  quota: {
    sandboxes: numberOf(value("sandboxes")),
    memory_mb: numberOf(value("memory_mb")),
    storage_mb: numberOf(value("storage_mb")),
  },
});

async function add() {
  const name = field(
    "Name",
    input({ name: "name", required: true }),
    "A user name or an email address. It never changes.",
  );
  /** @type {Api.Person | undefined} */
  const person = await ask({
    title: "Add a person",
    body: [name, termsFields()],
    verb: "Add",
    act: (value) => createOnce("/v1/people", { name: value("name"), ...termsOf(value) }),
  });
  if (person) location.hash = place("people", person.name);
}

/** @param {AbortSignal} signal */
export function peoplePage(signal) {
  /** @param {Api.Person[]} people */
  function render(people) {
    if (!people.length) return empty("Nobody yet", "A person has keys, owns what those make, and has a quota.");
    people.sort((a, b) => Number(Boolean(a.removed_at)) - Number(Boolean(b.removed_at)));
    return card(
      "By name",
      table(people, ({ id }) => id, [
        ["Person", ({ name }) => [link("people", name), name === me().key.person && quiet(" (you)")]],
        ["Role", ({ role }) => words(role)],
        ["State", ({ removed_at }) => badge(removed_at ? "removed" : "active")],
        ["Quota", describeQuota],
        ["Added", ({ created_at }) => when(created_at)],
      ]),
    );
  }
  return [
    heading(
      "People",
      "Who is in the organization, and what each may do.",
      can("administer") && button("Add a person", add, { class: "primary" }),
    ),
    live(signal, (signal) => get("/v1/people", {}, signal), render, 10).node,
  ];
}

/** @param {Api.Owned[]} owned */
const ownedTable = (owned) =>
  !owned.length
    ? empty("Nothing")
    : table(owned, ({ kind, id }) => `${kind} ${id}`, [
        ["Kind", ({ kind }) => h("span", { class: "whole" }, kind)],
        ["Name", titleOf, "wide"],
      ]);

/** @param {Api.Owned} thing */
function titleOf({ kind, id, name }) {
  const section = SECTIONS[kind];
  return section ? link(section, id, name) : code(name ?? id);
}

/** @param {string} name @param {string} route */
async function remove(name, route) {
  /** @type {Api.Owned[]} */
  const owned = await get(`${route}/owned`);
  const body = [
    h("p", {}, `All keys of ${name} stop working at once, and so do their schedules and preview links.`),
    name === me().key.person && notice("warn", "You are signed in as this person."),
    h(
      "p",
      {},
      owned.length ? `They leave ${count(owned.length, "thing")}, and none is deleted:` : "They leave nothing.",
    ),
    owned.length > 0 && bullets(owned.map((thing) => [`${thing.kind} `, code(thing.name ?? thing.id)])),
  ];
  async function act() {
    /** @type {{left: Api.Owned[]}} */
    const { left } = await call("DELETE", route);
    tell(`Removed ${name}, who leaves ${count(left.length, "thing")}.`);
  }
  await ask({ title: "Remove this person?", body, verb: "Remove", isDestructive: true, act });
}

/** @param {AbortSignal} signal @param {string} name */
export function personPage(signal, name) {
  const route = path`/v1/people/${name}`;

  /** @param {AbortSignal} signal @returns {Promise<{person: Api.Person, owned: Api.Owned[] | null}>} */
  async function load(signal) {
    /** @type {Api.Person[]} */
    const people = await get("/v1/people", {}, signal);
    const person = people.find((one) => one.name === name);
    if (!person) throw new Failure("not_found", `there is nobody called ${name}`);
    return { person, owned: can("administer") ? await get(`${route}/owned`, {}, signal) : null };
  }

  /** @param {Api.Person} person */
  function change(person) {
    /** @param {(name: string) => string} value */
    const act = (value) =>
      person.removed_at
        ? createOnce("/v1/people", { name, ...termsOf(value) })
        : call("PATCH", route, { json: termsOf(value) });
    const title = person.removed_at ? `Bring ${name} back` : `Change ${name}`;
    return ask({ title, body: termsFields(person), verb: "Save", act }).then(view.refresh);
  }

  /** @param {Api.Person} person */
  const actions = (person) =>
    person.removed_at
      ? button("Bring back", () => change(person))
      : [
          button("New key", () => createKey({ person: name })),
          button("Change", () => change(person)),
          button("Remove", () => remove(name, route).then(view.refresh), { class: "danger" }),
        ];

  /** @param {Awaited<ReturnType<typeof load>>} found */
  function render({ person, owned }) {
    const spending = filteredPlace("usage", { owner: name, by: "sandbox", period: "30 days" });
    return [
      heading(
        name,
        [badge(person.removed_at ? "removed" : "active"), ` ${words(person.role)}`],
        can("administer") && actions(person),
      ),
      card(
        "About them",
        facts([
          ["Quota", describeQuota(person)],
          ["Added", when(person.created_at)],
          ["Removed", person.removed_at && when(person.removed_at)],
          ["Spending", (!isDeveloper() || name === me().owner) && h("a", { href: spending }, "The last 30 days")],
        ]),
      ),
      owned && card(person.removed_at ? "What they have left" : "What they own", ownedTable(owned)),
    ];
  }

  /** @type {ReturnType<typeof live>} */
  const view = live(signal, load, render, 10);
  return view.node;
}
