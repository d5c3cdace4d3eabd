// The question before a destroy, which names all that goes and all that stays.

import { get } from "../client/api.js";
import { can } from "../client/session.js";
import { checkbox } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { count } from "../ui/format.js";
import { bullets, code, quiet } from "../ui/parts.js";

/**
 * @param {Api.Sandbox} sandbox @param {string} route
 * @param {(snapshots: "keep" | "delete") => Promise<void>} destroy
 */
export async function askToDestroy({ id, name, volumes, database }, route, destroy) {
  /** @type {[Api.ExternalResource[], Api.Snapshot[]]} */
  const [registered, snapshots] = await Promise.all([
    get(`${route}/resources`),
    can("manage") ? get("/v1/snapshots", { sandbox_id: id }) : [],
  ]);
  const outside = registered.filter(({ outcome }) => outcome !== "abandoned");
  const volumeNames = (/** @type {boolean} */ isCopy) =>
    volumes
      .filter(({ copy }) => Boolean(copy) === isCopy)
      .map((volume) => volume.name)
      .join(", ");

  const body = [
    h("p", {}, `The programs and disk of ${name ?? id} are lost for good.`),
    volumeNames(true) && h("p", {}, `So are its own copies of these volumes: ${volumeNames(true)}.`),
    database?.branch && h("p", {}, "So is its own branch of its database."),
    outside.length > 0 && [
      h("p", {}, "These outside resources are destroyed with it:"),
      bullets(outside.map((resource) => [code(resource.name), quiet(` by ${resource.destroy}`)])),
    ],
    volumeNames(false) && h("p", {}, `These volumes are kept: ${volumeNames(false)}.`),
    snapshots.length > 0 && checkbox("snapshots", `Delete its ${count(snapshots.length, "snapshot")} too`),
  ];
  const act = (/** @type {(name: string) => string} */ value) => destroy(value("snapshots") ? "delete" : "keep");
  await ask({ title: "Destroy this sandbox?", body, verb: "Destroy", isDestructive: true, act });
}
