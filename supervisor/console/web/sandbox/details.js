// A sandbox's settings, timers and usage.

import { get, nullOn } from "../client/api.js";
import { link } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { duration, mebibytes } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, code, columns, facts, labels, usageFacts, when } from "../ui/parts.js";

/** @param {Api.Sandbox} sandbox @param {number} idle In seconds. */
function settings(sandbox, idle) {
  const {
    network: { egress, allow },
    volumes,
  } = sandbox;
  const fate = `${sandbox.persistent ? "hibernated" : "destroyed"} after ${duration(sandbox.ttl_seconds)}`;
  return facts([
    ["Waiting", sandbox.stall && ["for room on the host's disk, since ", when(sandbox.stall.since)]],
    ["Owner", sandbox.owner],
    ["Created", when(sandbox.created_at)],
    ["Idle", sandbox.status !== "hibernated" && `for ${duration(idle, 0)}; ${fate}`],
    ["Lifetime ends", when(sandbox.expires_at)],
    ["Disk", mebibytes(sandbox.disk_mb)],
    ["Network", egress === "allow" ? `only ${allow.join(", ")}` : egress],
    ["Previews", badge(sandbox.previews)],
    [
      "Volumes",
      volumes.length > 0 &&
        volumes.map(({ name, path, read_only }) => h("div", {}, `${name} at `, code(path), read_only && ", read-only")),
    ],
    ["From snapshot", sandbox.from_snapshot],
    ["Forked from", sandbox.forked_from && link("sandboxes", sandbox.forked_from)],
    ["Metadata", labels(sandbox.metadata)],
  ]);
}

/** @param {import("../pages/sandbox.js").Subject} subject */
export function detailsPane({ route, now, signal }) {
  /** @param {AbortSignal} signal @returns {Promise<[{idle_seconds: number}, Api.Metrics] | null>} */
  const load = (signal) =>
    Promise.all([get(`${route}/lifecycle`, {}, signal), get(`${route}/metrics`, {}, signal)]).catch(
      nullOn("not_found", "sandbox_ended"),
    );
  return live(
    signal,
    load,
    (found) =>
      found &&
      columns(
        card("Settings", settings(now(), found[0].idle_seconds)),
        card("Usage so far", usageFacts(found[1], found[1].guest)),
      ),
    3,
  ).node;
}
