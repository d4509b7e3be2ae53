// Formats figures exactly as the text report does.

/**
 * Rounds a tie to the even digit, as Rust does and `toFixed` does not.
 * @param {number} value
 * @param {number} decimals
 */
function fixed(value, decimals) {
  const tie = /^(.*[02468])\.?50{30}$/.exec(value.toFixed(decimals + 31));
  return tie ? tie[1] : value.toFixed(decimals);
}

/** @type {(value: number, unit: string) => string} */
const withThreeDigits = (value, unit) => `${fixed(value, Number(value < 99.95) + Number(value < 9.995))} ${unit}`;

/** @param {number} ns */
export function time(ns) {
  if (ns < 0.5) return "0";
  if (ns < 1000) return `${Math.round(ns)} ns`;
  if (ns < 999_500) return withThreeDigits(ns / 1e3, "us");
  return ns < 999_500_000 ? withThreeDigits(ns / 1e6, "ms") : withThreeDigits(ns / 1e9, "s");
}

/**
 * @param {import("./data.js").Unit} unit
 * @param {number} value
 */
export function amount(unit, value) {
  if (unit === "nanoseconds") return time(value);
  if (unit === "events" || value === 0) return String(Math.round(value));
  if (value < 1024) return `${Math.round(value)} B`;
  const power = Math.min(Math.floor(Math.log2(value) / 10), 4);
  return withThreeDigits(value / 1024 ** power, ["KiB", "MiB", "GiB", "TiB"][power - 1]);
}

/** @type {(part: number, whole: number) => string} */
export const percent = (part, whole) => `${fixed((part * 100) / Math.max(whole, 1), 1)}%`;

/**
 * Gives each name a number from 0 to 1, so that it keeps its colour.
 * @param {string} name
 */
export function shade(name) {
  let hash = 0;
  for (let at = 0; at < Math.min(name.length, 64); at++) hash = Math.imul(hash ^ name.charCodeAt(at), 0x9e3779b1);
  return (hash >>> 16) / 65536;
}
