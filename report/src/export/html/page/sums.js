// Adds up the selected range and threads.
import { edges } from "./data.js";
import { ACTIVE_THREADS, ALL_THREADS, isWholeRange, state } from "./state.js";

/** @typedef {import("./data.js").Profile} TreeProfile */

/**
 * Returns the sums of a series within the selected range. Each key has `width` of them in a row.
 * @param {import("./data.js").Series} series
 * @param {number} keyCount
 */
export function sumRange({ timing, width, scale, entries }, keyCount) {
  const { from, to } = state;
  const sums = new Float64Array(keyCount * width);
  for (let at = 0; at < entries.length && entries[at] < to; at += 3 + width) {
    const [first, last] = [entries[at], entries[at] + entries[at + 1]];
    const overlap = () => (edges[Math.min(last + 1, to)] - edges[Math.max(first, from)]) / (edges[last + 1] - edges[first]);
    const share = timing === "held" ? Number(first >= from && last >= to) : last < from ? 0 : overlap();
    for (let value = 0; value < width; value++) sums[entries[at + 2] * width + value] += entries[at + 3 + value] * scale * share;
  }
  return sums;
}

/** @type {(profile: TreeProfile, node: number) => number} */
export const parentOf = (profile, node) => (profile.parents[node] ? node - profile.parents[node] : -1);

/** @type {(profile: TreeProfile, node: number) => [number, number, number, number]} */
export const placeOf = (profile, node) => profile.places[profile.node_places[node]];

/** @type {(profile: TreeProfile, node: number) => number} */
export const functionOf = (profile, node) => placeOf(profile, node)[0];

/** @type {(it: import("./data.js").TreeFunction) => boolean} */
export const isRoot = (it) => it.kind === "thread" || it.kind === "idle";

/**
 * Adds each node's weight to its callers.
 * @param {TreeProfile} profile
 * @param {ArrayLike<number>} own
 */
export function withCallees(profile, own) {
  const totals = Float64Array.from(own);
  for (let node = totals.length - 1; node >= 0; node--) if (profile.parents[node]) totals[parentOf(profile, node)] += totals[node];
  return totals;
}

/**
 * The weight of each node within the selection. It is `exact` if nothing is left out, so that the
 * figures which tracyd has worked out apply.
 * @typedef {{own: Float64Array, all: number, exact: boolean}} Tally
 */

/** @type {{profile: TreeProfile, key: string, tally: Tally} | undefined} */
let lastTally;

export function tally() {
  const { profile, thread } = state;
  const key = `${state.from} ${state.to} ${thread}`;
  if (lastTally?.profile === profile && lastTally.key === key) return lastTally.tally;

  const own = profile.series && !isWholeRange() ? sumRange(profile.series, profile.weights.length) : Float64Array.from(profile.weights);
  const isSelected = new Uint8Array(own.length);
  for (let node = 0; node < own.length; node++) {
    const { kind, label } = profile.functions[functionOf(profile, node)];
    const passes = thread === ALL_THREADS || (thread === ACTIVE_THREADS ? kind !== "idle" : label === thread);
    isSelected[node] = profile.parents[node] ? isSelected[parentOf(profile, node)] : Number(passes);
    own[node] *= isSelected[node];
  }
  const all = own.reduce((sum, it) => sum + it, 0);
  lastTally = { profile, key, tally: { own, all, exact: isWholeRange() && isSelected.every(Boolean) } };
  return lastTally.tally;
}

/**
 * Adds up the selected stacks by the keys that `keyOf` gives their nodes. A key counts once for each
 * stack, even in a recursion.
 * @template Key
 * @param {(node: number, callee: number) => Key | undefined} keyOf `callee` is -1 for the innermost node.
 */
export function sumBy(keyOf) {
  const { profile } = state;
  /** @type {Map<Key, {own: number, total: number, stack: number}>} */
  const sums = new Map();
  tally().own.forEach((weight, stack) => {
    for (let node = stack, callee = -1; weight > 0 && node >= 0; callee = node, node = parentOf(profile, node)) {
      const key = keyOf(node, callee);
      if (key === undefined) continue;
      const sum = sums.get(key) ?? { own: 0, total: 0, stack: -1 };
      if (sum.stack < 0) sums.set(key, sum);
      if (callee < 0) sum.own += weight;
      if (sum.stack !== stack) sum.total += weight;
      sum.stack = stack;
    }
  });
  return sums;
}

/** Says for each function whether the search finds it. */
export function matches() {
  const wanted = state.search.trim().toLowerCase();
  return state.profile.functions.map((it) => wanted !== "" && !isRoot(it) && it.label.toLowerCase().includes(wanted));
}
