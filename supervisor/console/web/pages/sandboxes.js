// The first page: what is not gone yet, the audit, and every sandbox.

import { get, path } from "../client/api.js";
import { can, refusal } from "../client/session.js";
import { create } from "../sandbox/create.js";
import { killLeftShells } from "../sandbox/shell.js";
import { button, input, link } from "../ui/controls.js";
import { h, patch } from "../ui/dom.js";
import { count, mebibytes, number, sum, words } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, code, empty, heading, labels, quiet, tiles, when } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { auditCard } from "./audit.js";

/** A receipt is read for each, at every poll. */
const MOST_EXPLAINED = 5;

/** @param {Api.Sandbox[]} all */
function totals(all) {
  const those = (/** @type {string[]} */ ...states) => all.filter(({ status }) => states.includes(status));
  const draining = those("draining").length;
  return tiles([
    ["Running", number(those("running").length)],
    ["Paused or hibernated", number(those("paused", "hibernated").length)],
    ["Draining", number(draining), draining ? "bad" : undefined],
    ["Memory held", mebibytes(sum(those("running", "paused").map(({ memory_mb }) => memory_mb)))],
  ]);
}

/** @param {Api.Receipt[]} receipts @param {number} total */
function drainingCard(receipts, total) {
  const survivors = (/** @type {Api.Receipt} */ { resources }) => {
    const failed = resources.filter(({ outcome }) => outcome === "failed");
    const lines = failed
      .slice(0, 3)
      .map(({ kind, name, error }) => h("div", {}, `${words(kind)} ${name}`, error && quiet(`: ${error}`)));
    return failed.length ? [lines, failed.length > 3 && quiet(`and ${failed.length - 3} more`)] : quiet("under way");
  };
  const section = card(
    "Draining",
    [
      table(receipts, ({ id }) => id, [
        ["Sandbox", ({ id }) => link("receipts", id)],
        ["Ended", ({ ended_at }) => when(ended_at)],
        ["Not confirmed gone", survivors, "wide"],
      ]),
      total > receipts.length && h("p", { class: "footnote" }, `The list below has all ${count(total, "sandbox")}.`),
    ],
    quiet("The supervisor keeps trying."),
  );
  section.classList.add("alarm");
  return section;
}

/** @param {Api.Sandbox[]} all @param {string} wanted */
function list(all, wanted) {
  if (!all.length) {
    return empty(
      "No sandboxes",
      refusal("manage")
        ? "Those that your organization creates will be here."
        : ["Create one with the button above, or with ", code("mayfly create"), "."],
    );
  }
  const found = all
    .toReversed()
    .filter(({ id, status, template, owner, metadata }) =>
      [id, status, template, owner, ...Object.entries(metadata).map((pair) => pair.join("="))].some((text) =>
        text.toLowerCase().includes(wanted.toLowerCase()),
      ),
    );
  if (!found.length)
    return empty("No match", `No sandbox has "${wanted}" in its id, state, template, owner or metadata.`);
  return table(found, ({ id }) => id, [
    ["Sandbox", ({ id }) => link("sandboxes", id)],
    ["State", ({ status, stall }) => [badge(status), stall && " host's disk full"]],
    ["Template", ({ template }) => template],
    ["Size", ({ cpu, memory_mb }) => h("span", { class: "whole" }, `${cpu} CPU, ${mebibytes(memory_mb)}`)],
    ["Owner", ({ owner }) => owner],
    ["Metadata", ({ metadata }) => labels(metadata, true)],
    ["Created", ({ created_at }) => when(created_at)],
  ]);
}

/** @param {AbortSignal} signal */
export function sandboxesPage(signal) {
  const audit = can("operate") ? auditCard(signal) : undefined;
  const filter = input({ type: "search", placeholder: "Filter", "aria-label": "Filter sandboxes" });
  const rows = h("div");
  /** @type {string | undefined} */
  let stuck;

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {Api.Sandbox[]} */
    const all = await get("/v1/sandboxes", {}, signal);
    all.forEach(killLeftShells);
    const draining = all.filter(({ status }) => status === "draining");
    /** @type {Api.Receipt[]} */
    const receipts = [];
    for (const { id } of draining.slice(0, MOST_EXPLAINED)) {
      receipts.push(await get(path`/v1/sandboxes/${id}/receipt`, {}, signal));
    }
    const failing = receipts
      .filter(({ resources }) => resources.some(({ error }) => error))
      .map(({ id }) => id)
      .join();
    if (stuck !== undefined && stuck !== failing) audit?.refresh();
    stuck = failing;
    return { all, receipts, total: draining.length };
  }

  const listing = card("All sandboxes", rows, filter);
  listing.hidden = true;
  const view = live(
    signal,
    load,
    ({ all, receipts, total }) => {
      listing.hidden = false;
      patch(rows, list(all, filter.value.trim()));
      return [totals(all), total > 0 && drainingCard(receipts, total)];
    },
    2,
  );
  filter.oninput = view.redraw;
  return [
    heading(
      "Sandboxes",
      "What is alive, and what is not confirmed gone.",
      can("manage") && button("New sandbox", () => create(), { class: "primary" }),
    ),
    view.node,
    audit?.node,
    listing,
  ];
}
