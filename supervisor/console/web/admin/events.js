// The event log, newest first.

import { get } from "../client/api.js";
import { filter, setFilters } from "../ui/address.js";
import { input, link, pager, toolbar } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { bytes, duration, mebibytes, money, textOrJson, words } from "../ui/format.js";
import { live } from "../ui/live.js";
import { orgPicker } from "../ui/org-picker.js";
import { card, code, empty, heading, when } from "../ui/parts.js";
import { table } from "../ui/table.js";

const PAGE = 50;
const UNITS = [
  { suffix: "_micros", show: money },
  { suffix: "_bytes", show: bytes },
  { suffix: "_mb", show: mebibytes },
  { suffix: "_seconds", show: duration },
];

/** The section that has a page for the subject of each kind of action. @type {Record<string, string | undefined>} */
const SECTIONS = {
  sandbox: "sandboxes",
  database: "databases",
  run: "runs",
  build: "builds",
  workflow: "workflows",
  schedule: "schedules",
};

/** @param {Api.Event} event */
function subjectOf({ action, subject }) {
  const section = filter("org") ? undefined : SECTIONS[action.split(".")[0]];
  return section ? link(section, subject) : h("span", { class: "name" }, subject);
}

/** @param {Api.Event} event */
const actorOf = ({ actor, actor_name }) =>
  actor === null ? h("span", { class: "quiet whole" }, "supervisor") : h("span", { title: actor }, actor_name ?? actor);

/**
 * One field of an event's detail as pairs of a name and a text. An object gives its own fields, and what is empty none.
 * @param {[string, unknown]} field @returns {[string, string][]}
 */
function readable([name, value]) {
  if (value === null) return [];
  if (Array.isArray(value)) return value.length ? [[words(name), value.map(textOrJson).join(", ")]] : [];
  if (typeof value === "object") return Object.entries(value).flatMap(readable);
  const unit = UNITS.find(({ suffix }) => name.endsWith(suffix));
  if (unit && typeof value === "number") return [[words(name.slice(0, -unit.suffix.length)), unit.show(value)]];
  return [[words(name), String(value)]];
}

/** @param {Api.Event} event */
function detailOf({ detail }) {
  const pairs = Object.entries(detail ?? {}).flatMap(readable);
  return (
    pairs.length > 0 &&
    h(
      "span",
      { class: "labels" },
      pairs.map(([name, text]) => code(`${name}: ${text}`)),
    )
  );
}

/** @param {AbortSignal} signal */
export function eventsPage(signal) {
  let wanted = filter("q");
  let before = filter("before");
  const search = input({
    type: "search",
    placeholder: "Action, name or id",
    "aria-label": "Text to find",
    value: wanted,
  });
  const org = orgPicker(signal, () => from(""));

  /** @param {string} id */
  function from(id) {
    before = id;
    wanted = search.value.trim();
    setFilters({ q: wanted, before });
    return view.refresh();
  }

  /** @param {Api.Event[]} found One more than a page, if there are more. */
  function render(found) {
    const events = found.slice(0, PAGE);
    return [
      !events.length
        ? empty(wanted ? "No match" : "No events", wanted && `No event has "${wanted}" in it.`)
        : table(events, ({ id }) => id, [
            ["When", ({ at }) => when(at)],
            ["Who", actorOf],
            ["Action", ({ action }) => h("span", { class: "whole" }, action)],
            ["Subject", subjectOf],
            ["Detail", detailOf],
          ]),
      pager({
        newest: before !== "" && (() => from("")),
        older: found.length > PAGE && (() => from(String(events[PAGE - 1].id))),
      }),
    ];
  }

  /** @param {AbortSignal} signal */
  const load = (signal) =>
    get("/v1/events/latest", { before, search: wanted, limit: PAGE + 1, org: org.value() }, signal);
  // A search may read the whole log, so only the newest page of it all is polled.
  /** @type {ReturnType<typeof live>} */
  const view = live(signal, load, render, () => (before || wanted ? 0 : 3));
  return [
    heading("Events", "Who did what, and when.", org.node),
    card(
      "Newest first",
      view.node,
      toolbar(() => from(""), search, h("button", {}, "Search")),
    ),
  ];
}
