// One receipt.

import { call, get, nullOn, path, post } from "../client/api.js";
import { can } from "../client/session.js";
import { outcomeOf, resourcesThatAre, standingOf } from "../sandbox/disposal.js";
import { button, field, input } from "../ui/controls.js";
import { copyable, save } from "../ui/copy.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { absolute, between, count, words } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, code, columns, facts, heading, labels, notice, output, usageFacts, when } from "../ui/parts.js";
import { table } from "../ui/table.js";

/** @param {Api.Receipt} receipt */
function verdict(receipt) {
  const those = (/** @type {ReturnType<typeof outcomeOf>} */ outcome) =>
    count(resourcesThatAre(receipt, outcome).length, "resource");
  switch (standingOf(receipt)) {
    case "destroying":
      return notice("info", `It is being destroyed: ${those("under_way")} to go. Its figures may still change.`);
    case "draining":
      return notice("bad", `Not confirmed gone: ${those("failed")}. The supervisor keeps trying.`);
    case "abandoned":
      return notice("warn", `Abandoned, and perhaps still there: ${those("abandoned")}.`);
    case "destroyed":
      return notice("good", `Everything is confirmed gone: ${count(receipt.resources.length, "resource")}.`);
  }
}

/** @param {Api.Resource} resource */
const canAbandon = (resource) =>
  outcomeOf(resource) === "failed" && ["external", "remote_object"].includes(resource.kind) && can("administer");

/** @param {AbortSignal} signal @param {string} id */
export function receiptPage(signal, id) {
  let route = path`/v1/sandboxes/${id}`;

  async function retry() {
    await call("DELETE", route).catch(nullOn("draining"));
    await view.refresh();
  }

  /** @param {Api.Resource} resource */
  async function abandon({ name }) {
    const body = [
      h("p", {}, `The supervisor stops trying to destroy ${name}, which may go on existing and costing money.`),
      field("Reason", input({ name: "reason" }), "It goes on the receipt."),
    ];
    await ask({
      title: "Abandon this resource?",
      body,
      verb: "Abandon",
      isDestructive: true,
      act: (value) => post(`${route}/resources/abandon`, { name, reason: value("reason") || null }),
    });
    await view.refresh();
  }

  /** @param {Api.Receipt} receipt */
  function render(receipt) {
    const { resources, kept, created_at, ended_at, confirmed_at } = receipt;
    // A name may pass to another sandbox while the page is open.
    route = path`/v1/sandboxes/${receipt.id}`;
    const standing = standingOf(receipt);
    return [
      heading(
        ["Receipt for ", h("span", { class: "name" }, receipt.name ?? receipt.id)],
        [badge(standing), ` ${receipt.template}`],
        standing === "draining" && can("use") && button("Try again now", retry, { class: "primary" }),
        button("Save as JSON", () => save(`${id}.json`, new Blob([JSON.stringify(receipt, null, 2)]))),
      ),
      verdict(receipt),
      receipt.notes.map((note) => notice("warn", note)),
      card(
        "Resources",
        table(resources, ({ kind, name }) => `${kind} ${name}`, [
          ["Kind", ({ kind }) => h("span", { class: "whole" }, words(kind))],
          [
            "Name",
            ({ name, error, under_way }) => [code(name), error && !under_way && h("div", { class: "quiet" }, error)],
            "wide",
          ],
          ["Outcome", (resource) => badge(outcomeOf(resource))],
          [
            "Actions",
            (resource) => canAbandon(resource) && button("Abandon", () => abandon(resource), { class: "danger" }),
            "buttons",
          ],
        ]),
      ),
      kept.length > 0 &&
        card(
          "Kept when it ended",
          table(kept, ({ kind, name }) => `${kind} ${name}`, [
            ["Kind", ({ kind }) => kind],
            ["Name", ({ name }) => code(name), "wide"],
            ["Expires", ({ expires_at }) => when(expires_at)],
          ]),
        ),
      columns(
        card(
          "Its life",
          facts([
            ["Id", copyable("the id", receipt.id)],
            ["Owner", receipt.owner],
            ["Host", receipt.host],
            ["Why it ended", words(receipt.reason)],
            ["Created", absolute(created_at)],
            ["Ended", `${absolute(ended_at)}, after ${between(created_at, ended_at)}`],
            ["Confirmed", confirmed_at ? `${between(ended_at, confirmed_at)} later` : "not yet"],
            ["Metadata", labels(receipt.metadata)],
          ]),
        ),
        card("Usage", usageFacts(receipt.usage, receipt.guest)),
      ),
      receipt.console_tail && card("The end of its console", output("Console log", receipt.console_tail)),
    ];
  }

  /** @type {ReturnType<typeof live>} */
  const view = live(
    signal,
    (signal) => get(`${route}/receipt`, {}, signal),
    render,
    ({ status }) => (status === "draining" ? 1 : 0),
  );
  return view.node;
}
