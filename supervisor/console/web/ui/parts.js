// The pieces that pages are laid out with.

import { h } from "./dom.js";
import { FIGURES, absolute, bytes, number, plain, relative, words } from "./format.js";

/** @import { Content } from "./dom.js" */

/** @param {Content} title @param {Content} summary @param {...Content} actions */
export const heading = (title, summary, ...actions) =>
  h(
    "header",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), h("p", {}, summary)),
    h("div", { class: "actions" }, actions),
  );

/** @param {string} title @param {Content} content @param {...Content} actions */
export const card = (title, content, ...actions) =>
  h(
    "section",
    { class: "card", "aria-label": title, "data-key": title },
    h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, actions)),
    content,
  );

/** @param {...Content} content */
export const columns = (...content) => h("div", { class: "columns" }, content);

/** @param {"good" | "warn" | "bad" | "info"} tone @param {...Content} content */
export const notice = (tone, ...content) =>
  h("p", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : null }, content);

/** @param {string} title @param {Content} [advice] @param {Content} [action] */
export const empty = (title, advice, action) =>
  h("div", { class: "empty", "data-key": "empty" }, h("strong", {}, title), advice && h("p", {}, advice), action);

/** @param {Content} content */
export const quiet = (content) => h("span", { class: "quiet" }, content);

/** @param {string} text */
export const code = (text) => h("code", {}, text);

/** @param {string} label @param {string} text */
export const output = (label, text) =>
  h("pre", { class: "output", tabindex: 0, role: "group", "aria-label": label }, plain(text));

/** Keeps the output within `parent` scrolled to its end as it is redrawn, unless the reader has left the end. @param {Element} parent */
export function followEnd(parent) {
  const old = parent.querySelector("pre");
  if (!old || old.scrollHeight - old.scrollTop - old.clientHeight < 8) {
    queueMicrotask(() => parent.querySelector("pre")?.scrollTo(0, 1e9));
  }
}

const TONES = Object.entries({
  good: "running released already_absent succeeded started ok good valid active ready destroyed done",
  warn: "paused abandoned warning on_trial missed overlapped public",
  bad: "draining blocked failed refused bad orphan missing unobserved unreachable lost",
  info: "hibernated queued creating provisioning waking deleting under_way destroying",
});

/** @param {string} state */
export function badge(state) {
  const [tone = ""] = TONES.find(([, states]) => states.split(" ").includes(state)) ?? [];
  return h("span", { class: `badge ${tone}` }, words(state));
}

/** @param {string | number | null} time @param {string} otherwise */
export function when(time, otherwise = "never") {
  const date = new Date(time ?? NaN);
  if (Number.isNaN(date.getTime())) return quiet(otherwise);
  return h("time", { datetime: date.toISOString(), title: absolute(date) }, relative(date));
}

/** A list in a sentence or a form. @param {Content[]} items */
export const bullets = (items) =>
  h(
    "ul",
    { class: "bullets" },
    items.map((item) => h("li", {}, item)),
  );

/** @param {string} text */
export const footnote = (text) => h("p", { class: "footnote" }, text);

/** @param {Api.Labels} metadata @param {boolean} isBrief Cuts it down to fit a row. */
export function labels(metadata, isBrief = false) {
  const all = Object.entries(metadata).map(([name, value]) => `${name}=${value}`);
  const shown = isBrief ? all.slice(0, 3) : all;
  if (!all.length) return quiet("none");
  return h(
    "span",
    { class: isBrief ? "labels brief" : "labels" },
    shown.map((text) => h("code", { title: text }, text)),
    all.length > shown.length && quiet(`+${all.length - shown.length}`),
  );
}

/** Those with no value are left out. @param {[name: string, value: Content][]} pairs */
export const facts = (pairs) =>
  h(
    "dl",
    { class: "facts" },
    pairs
      .filter(([, value]) => value || value === 0)
      .map(([name, value]) => h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value))),
  );

/** @param {[name: string, value: Content, tone?: string][]} figures */
export const tiles = (figures) =>
  h(
    "dl",
    { class: "tiles" },
    figures.map(([name, value, tone]) => h("div", { class: tone }, h("dt", {}, name), h("dd", {}, value))),
  );

/** @param {Api.Usage} usage @param {Api.GuestUsage | null} guest */
export function usageFacts(usage, guest) {
  return [
    facts(FIGURES.map(({ field, label, show }) => [label, show(usage[field])])),
    guest &&
      h(
        "p",
        { class: "footnote" },
        `The guest says that its memory peaked at ${bytes(guest.peak_memory_bytes)}, `,
        `with ${bytes(guest.disk_used_bytes)} on disk. Programs killed for lack of memory: ${number(guest.oom_kills)}.`,
      ),
  ];
}
