// The hosts of a fleet. A host that stands alone has none, and then this shows nothing.

import { call, get, path } from "../client/api.js";
import { can } from "../client/session.js";
import { button } from "../ui/controls.js";
import { confirmFirst } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { count, mebibytes } from "../ui/format.js";
import { live } from "../ui/live.js";
import { badge, card, when } from "../ui/parts.js";
import { table } from "../ui/table.js";

/** @param {AbortSignal} signal */
export function fleet(signal) {
  /** @param {Api.FleetHost} host */
  async function toggleDrain({ name, draining }) {
    const act = () => call("PUT", path`/v1/hosts/${name}/drain`, { json: { draining: !draining } });
    const effect = "It gets no new sandboxes. Persistent ones move to other hosts, and the rest run on.";
    await (draining ? act() : confirmFirst(`Drain ${name}?`, effect, "Drain", act));
    await view.refresh();
  }

  /** @param {Api.FleetHost} host */
  async function declareLost({ name, at_risk }) {
    const effect = `You give up ${count(at_risk, "thing")} that only it has. Its sandboxes end, though they may still run.`;
    await confirmFirst(`Declare ${name} lost?`, effect, "Declare lost", () => call("POST", path`/v1/hosts/${name}/lost`));
    await view.refresh();
  }

  /** @param {Api.FleetHost} host */
  async function remove({ name }) {
    const effect = "Its certificate is revoked, so it can never come back or clean up.";
    await confirmFirst(`Remove ${name}?`, effect, "Remove", () => call("DELETE", path`/v1/hosts/${name}`));
    await view.refresh();
  }

  /** @param {Api.FleetHost} host */
  function action(host) {
    if (host.status === "lost") return button("Remove", () => remove(host), { class: "danger" });
    if (host.status === "unreachable") return button("Declare lost", () => declareLost(host), { class: "danger" });
    return button(host.draining ? "Stop draining" : "Drain", () => toggleDrain(host));
  }

  /** @param {Api.FleetHost[]} hosts */
  const render = (hosts) =>
    hosts.length > 0 &&
    card(
      "Hosts of the fleet",
      table(hosts, ({ id }) => id, [
        ["Host", ({ name }) => h("span", { class: "whole" }, name)],
        ["State", ({ status, draining }) => [badge(status), " ", draining && badge("draining")]],
        ["Sandboxes", ({ sandboxes }) => String(sandboxes)],
        ["Memory promised", (host) => `${mebibytes(host.promised_memory_mb)} of ${mebibytes(host.memory_mb)}`],
        ["Only on this host", ({ at_risk }) => count(at_risk, "thing")],
        ["Version", ({ version }) => version],
        ["Last contact", ({ last_contact_at }) => when(last_contact_at ?? null)],
        ["", (host) => can("operate") && action(host)],
      ]),
    );

  /** @type {ReturnType<typeof live>} */
  const view = live(signal, (signal) => get("/v1/hosts", {}, signal), render, 3);
  return view.node;
}
