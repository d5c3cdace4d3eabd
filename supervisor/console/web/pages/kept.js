// What outlives a machine: snapshots, hibernated sandboxes, volumes, databases and templates.

import { call, get, path } from "../client/api.js";
import { can, canChange, isDeveloper } from "../client/session.js";
import { create } from "../sandbox/create.js";
import { share } from "../sandbox/share.js";
import { button, field, input, link } from "../ui/controls.js";
import { copyButton } from "../ui/copy.js";
import { ask, confirmFirst } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { bytes, duration, moneyAmong, number, sum } from "../ui/format.js";
import { expiryField, expiryOf } from "../ui/inputs.js";
import { live } from "../ui/live.js";
import { card, code, empty, heading, quiet, tiles, when } from "../ui/parts.js";
import { table } from "../ui/table.js";

/** The kinds that are changed on pages of their own. @type {Record<string, string>} */
const SECTIONS = { hibernated: "sandboxes", database: "databases" };

/** @param {Api.Durable} item */
const routeOf = ({ kind, name }) => path`/v1/${`${kind}s`}/${name}`;

/** @param {Api.Durable} item */
function change(item) {
  return ask({
    title: `Change this ${item.kind}`,
    verb: "Save",
    body: [
      h("p", {}, code(item.name)),
      !isDeveloper() && field("Owner", input({ name: "owner", value: item.owner, required: true })),
      expiryField("As it is"),
    ],
    act(value) {
      const expires_at = expiryOf(value("days"));
      return call("PATCH", routeOf(item), { json: { owner: value("owner") || undefined, expires_at } });
    },
  });
}

/** @param {Api.Durable} item */
const remove = (item) =>
  confirmFirst(`Delete this ${item.kind}?`, `${item.label ?? item.name} is deleted for good.`, "Delete", () =>
    call("DELETE", routeOf(item)),
  );

/** @param {Api.Durable} item */
function title({ kind, name, label, source, remote }) {
  const origin = kind === "snapshot" && source && [" of ", link("sandboxes", source)];
  return [
    kind in SECTIONS
      ? link(SECTIONS[kind], name, label)
      : h("span", { class: "copyable" }, code(label ?? name), copyButton(label ?? name, label ?? name)),
    h("div", {}, quiet([kind, origin, remote && ", in the bucket"])),
  ];
}

/** The rule that will apply, if there is no time yet. @param {Api.Durable} item */
function expiry({ kind, expires_at, expires_after_seconds }) {
  if (expires_after_seconds !== null) {
    return `${duration(expires_after_seconds)} after ${kind === "snapshot" ? "its sandbox ends" : "its last use"}`;
  }
  const isOverdue = expires_at && Date.parse(expires_at) < Date.now();
  return isOverdue ? "as soon as nothing uses it" : when(expires_at);
}

/** @param {AbortSignal} signal */
export function keptPage(signal) {
  /** @param {Api.Durable} item */
  const actions = (item) =>
    can("manage") &&
    !(item.kind in SECTIONS) &&
    item.kind !== "backup" && [
      item.kind === "snapshot" && button("Restore", () => create({ snapshot: item.name })),
      item.kind !== "template" &&
        canChange(item) &&
        button("Share", () => share(item.kind, { id: item.name, name: item.label, owner: item.owner })),
      (item.kind !== "template" || canChange(item)) && [
        button("Change", () => change(item).then(view.refresh)),
        button("Delete", () => remove(item).then(view.refresh), { class: "danger" }),
      ],
    ];

  /** @param {Api.Durable[]} items */
  function render(items) {
    if (!items.length) {
      return empty("Nothing is kept", "Snapshots, hibernated sandboxes, volumes and your own templates will be here.");
    }
    const forEver = items.filter((item) => !item.expires_at && item.expires_after_seconds === null).length;
    const costs = items.map(({ monthly_cost_micros }) => monthly_cost_micros);
    const money = moneyAmong(costs);
    items.sort((a, b) => b.size_bytes - a.size_bytes);
    return [
      tiles([
        ["Things kept", number(items.length)],
        ["Size", bytes(sum(items.map(({ size_bytes }) => size_bytes)))],
        ["Cost a month", money(sum(costs))],
        ["With no expiry", number(forEver), forEver ? "warn" : undefined],
      ]),
      card(
        "Largest first",
        table(items, ({ kind, name }) => `${kind} ${name}`, [
          ["Name", title],
          ["Owner", ({ owner }) => owner],
          ["Size", ({ size_bytes }) => bytes(size_bytes), "figure"],
          ["A month", ({ monthly_cost_micros }) => money(monthly_cost_micros), "figure"],
          ["Made", ({ created_at }) => when(created_at)],
          ["Last used", ({ last_used_at }) => when(last_used_at)],
          ["Expires", expiry],
          ["Actions", actions, "buttons"],
        ]),
      ),
    ];
  }

  /** @type {ReturnType<typeof live>} */
  const view = live(signal, (signal) => get("/v1/kept", {}, signal), render, 10);
  return [heading("Kept", "What stays on purpose, whose it is, what it costs, and when it goes."), view.node];
}
