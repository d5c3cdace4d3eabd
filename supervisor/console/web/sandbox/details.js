// A sandbox's settings, timers and usage.

import { get, nullOn, path } from "../client/api.js";
import { can } from "../client/session.js";
import { link } from "../ui/controls.js";
import { copyable } from "../ui/copy.js";
import { h } from "../ui/dom.js";
import { count, duration, mebibytes, moneyAmong } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, code, columns, facts, labels, usageFacts, when } from "../ui/parts.js";
import { describeShares } from "./share.js";

/**
 * @typedef {object} Details
 * @property {Api.Lifecycle} lifecycle
 * @property {Api.Metrics} metrics
 * @property {Api.Spending | null} spending
 * @property {{people: string[]} | null} shares
 */

/** What becomes of the sandbox if nobody uses it. @param {Api.Sandbox} sandbox @param {Api.Lifecycle} lifecycle */
function fate({ status, lease }, { persistent, ttl_seconds, idle_seconds, keep_hibernated_seconds, hibernated_until }) {
  const stay =
    keep_hibernated_seconds === null ? "" : `destroyed after ${duration(keep_hibernated_seconds)} hibernated`;
  const limit = `${persistent ? "hibernated" : "destroyed"} after ${duration(ttl_seconds)}${lease ? "" : " idle"}`;
  if (status !== "hibernated") {
    return `${limit} (${duration(idle_seconds, 0)} so far)${persistent && stay ? `, then ${stay}` : ""}`;
  }
  const asleep = hibernated_until ? ["destroyed ", when(hibernated_until)] : stay || "stays hibernated";
  return [asleep, `; once woken, ${limit}`];
}

/** @param {Api.Sandbox} sandbox @param {Details} details */
function settings(sandbox, { lifecycle, shares }) {
  const { network, volumes, database } = sandbox;
  return facts([
    ["Waiting", sandbox.stall && ["for room on the host's disk, since ", when(sandbox.stall.since)]],
    ["Id", copyable("the id", sandbox.id)],
    ["Owner", sandbox.owner],
    ["Host", sandbox.host],
    ["Shared with", shares && describeShares(shares.people)],
    ["Created", when(sandbox.created_at)],
    ["Left alone", fate(sandbox, lifecycle)],
    ["Lifetime ends", sandbox.expires_at && when(sandbox.expires_at)],
    ["Disk", mebibytes(sandbox.disk_mb)],
    ["Network", network.egress === "allow" ? `only ${network.allow.join(", ")}` : network.egress],
    ["Previews", badge(sandbox.previews)],
    [
      "Volumes",
      volumes.length > 0 &&
        volumes.map(({ name, path, read_only, copy }) =>
          h("div", {}, copy && "a copy of ", `${name} at `, code(path), read_only && ", read-only"),
        ),
    ],
    ["Database", database && [database.branch && "its own branch, ", link("databases", database.id)]],
    ["From snapshot", sandbox.from_snapshot],
    ["Forked from", sandbox.forked_from && link("sandboxes", sandbox.forked_from)],
    ["Metadata", labels(sandbox.metadata)],
  ]);
}

/** @param {Api.Spending} spending */
function calls({ model_calls, model_micros, connection_micros, left_micros }) {
  const money = moneyAmong([model_micros, connection_micros, left_micros ?? 0]);
  return facts([
    ["Models", `${money(model_micros)}, for ${count(model_calls, "call")}`],
    ["Connections", money(connection_micros)],
    ["Budget left", left_micros !== null && money(left_micros)],
  ]);
}

/** @param {import("../pages/sandbox.js").Subject} subject */
export function detailsPane({ route, now, signal }) {
  /** @param {AbortSignal} signal @returns {Promise<Details>} */
  async function load(signal) {
    const [lifecycle, metrics, spending, shares] = await Promise.all([
      get(`${route}/lifecycle`, {}, signal),
      get(`${route}/metrics`, {}, signal),
      now().max_cost_micros === null ? null : get(`${route}/spending`, {}, signal),
      can("review") ? get(path`/v1/shares/${now().id}`, { kind: "sandbox" }, signal) : null,
    ]);
    return { lifecycle, metrics, spending, shares };
  }

  /** @param {Details | null} details */
  const render = (details) =>
    details &&
    columns(
      card("Settings", settings(now(), details)),
      card("Usage so far", usageFacts(details.metrics, details.metrics.guest)),
      details.spending && card("Calls through its gateway", calls(details.spending)),
    );
  return live(signal, (signal) => load(signal).catch(nullOn("not_found", "sandbox_ended")), render, 3).node;
}
