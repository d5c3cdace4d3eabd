// The supervisor, and the health of its host.

import { call, failedWith, get } from "../client/api.js";
import { can, refusal } from "../client/session.js";
import { button } from "../ui/controls.js";
import { confirmFirst } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { count, sentence } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, empty, facts, heading } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { appliance } from "./appliance.js";
import { fleet } from "./fleet.js";

/** @param {Api.Ready} ready */
const guests = ({ accelerator, fallback }) =>
  accelerator === "kvm"
    ? "run on KVM"
    : `are emulated, which is slow and no security boundary${fallback ? `: ${fallback}` : ""}`;

/** @param {AbortSignal} signal */
function supervisor(signal) {
  /** @param {AbortSignal} signal @returns {Promise<[Api.Ready | null, string, Api.Drain | null]>} */
  async function load(signal) {
    const drain = () => (can("monitor") ? get("/v1/drain", {}, signal) : null);
    try {
      return [await get("/readyz", {}, signal), "", await drain()];
    } catch (error) {
      if (!failedWith(error, "host_draining", "not_ready")) throw error;
      return [null, sentence(error), failedWith(error, "not_ready") ? null : await drain()];
    }
  }

  /** @param {boolean} draining */
  async function setDrain(draining) {
    const act = () => call("PUT", "/v1/drain", { json: { draining } });
    const effect = "No organization can create a sandbox until you end it. Those that run go on.";
    await (draining ? confirmFirst("Drain the host?", effect, "Drain", act) : act());
    await view.refresh();
  }

  /** @type {ReturnType<typeof live>} */
  const view = live(
    signal,
    load,
    ([ready, why, drain]) =>
      card(
        "Supervisor",
        facts([
          ["State", ready ? badge("ready") : [badge(drain?.draining ? "draining" : "not_ready"), ` ${why}`]],
          ["Version", ready?.version],
          ["Guests", ready && guests(ready)],
          [
            "Running",
            drain &&
              `${count(drain.sandboxes, "sandbox")} in all organizations, ${drain.persistent} of them persistent`,
          ],
        ]),
        drain &&
          can("operate") &&
          button(drain.draining ? "Stop draining" : "Drain", () => setDrain(!drain.draining), { "data-key": "drain" }),
      ),
    5,
  );
  return view.node;
}

/** @param {AbortSignal} signal */
function doctor(signal) {
  const view = live(
    signal,
    (signal) => get("/v1/doctor", {}, signal),
    (/** @type {Api.Check[]} */ checks) =>
      table(checks, ({ name }) => name, [
        ["Check", ({ name }) => h("span", { class: "whole" }, name)],
        ["Verdict", ({ verdict }) => badge(verdict)],
        ["Detail", ({ detail }) => detail, "wide"],
      ]),
  );
  return card("Checks", view.node, button("Check again", view.refresh));
}

/** @param {AbortSignal} signal */
export const hostPage = (signal) => [
  heading("Host", "What runs your sandboxes."),
  supervisor(signal),
  can("monitor")
    ? [fleet(signal), appliance(signal), doctor(signal)]
    : empty("Its checks and updates are not for this key", refusal("monitor")),
];
