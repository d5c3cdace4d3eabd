// The form that shares a sandbox, a snapshot, a volume or a database.

import { call, get, path } from "../client/api.js";
import { checkbox } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";

const EVERYBODY = "*";

/** @param {string[]} people */
export const describeShares = (people) =>
  people.includes(EVERYBODY) ? "everybody in the organization" : people.join(", ");

/** @param {string} kind @param {{id: string, name: string | null, owner: string}} thing */
export async function share(kind, { id, name, owner }) {
  const route = path`/v1/shares/${id}`;
  /** @type {[{people: string[]}, Api.Person[]]} */
  const [shared, everybody] = await Promise.all([get(route, { kind }), get("/v1/people")]);
  const names = everybody
    .filter((person) => !person.removed_at && person.name !== owner)
    .filter((person) => person.role === "developer" || shared.people.includes(person.name))
    .map((person) => person.name);

  const choice = (/** @type {string} */ one, /** @type {string} */ label) =>
    checkbox(`with ${one}`, label, shared.people.includes(one));
  const body = [
    h("p", {}, `Choose the developers who may use ${name ?? id}. Members and admins always may.`),
    h(
      "div",
      { class: "choices" },
      choice(EVERYBODY, "Everybody in the organization"),
      names.map((one) => choice(one, one)),
    ),
  ];
  return ask({
    title: "Share",
    body,
    verb: "Save",
    act: (value) =>
      call("PUT", route, {
        query: { kind },
        json: { people: [EVERYBODY, ...names].filter((one) => value(`with ${one}`)) },
      }),
  });
}
