// Fields that several forms have, and how their text becomes what the API takes.

import { field, input, select, textarea } from "./controls.js";
import { sentence } from "./format.js";

/** @import { Attributes } from "./dom.js" */

/** @param {string} label @param {Attributes} attributes */
export const budgetField = (label, attributes) =>
  field(label, input({ name: "max_cost_micros", type: "number", min: 0, step: "any", ...attributes }));

/** An amount of money, as micros. @param {string} text */
export const microsOf = (text) => (text ? Math.round(Number(text) * 1e6) : null);

/** @param {string} text */
export const numberOf = (text) => (text ? Number(text) : null);

/** @param {string} text @param {string} what Such as `The input`. */
export function jsonOf(text, what) {
  try {
    return text ? JSON.parse(text) : null;
  } catch (error) {
    throw new Error(`${what} is not JSON. ${sentence(error)}`);
  }
}

const DAY_MS = 86_400_000;

/** @param {string} unchosen What it means to choose nothing. */
export function expiryField(unchosen) {
  /** @type {[string | number, string][]} */
  const terms = [
    ["", unchosen],
    [1, "In a day"],
    [7, "In a week"],
    [30, "In 30 days"],
    [365, "In a year"],
    ["never", "Never"],
  ];
  return field("Expires", select(terms, { name: "days" }));
}

/** The `expires_at` that an expiry field stands for. @param {string} days */
export function expiryOf(days) {
  if (days === "never") return null;
  return days ? new Date(Date.now() + Number(days) * DAY_MS) : undefined;
}

export const metadataField = () => field("Metadata", textarea({ name: "metadata" }), "KEY=VALUE on each line");

/** @param {string} text */
export function metadataOf(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const at = line.indexOf("=");
      if (at < 1) throw new Error(`Metadata takes KEY=VALUE on each line, not "${line}".`);
      return [line.slice(0, at).trim(), line.slice(at + 1)];
    }),
  );
}
