// What the reader has selected, and the parts of the page that follow it.
import { data, edges, sliceCount } from "./data.js";

/** These two stand for several threads. No label holds a line break. */
export const ALL_THREADS = "\nall";
export const ACTIVE_THREADS = "\nactive";

export const state = {
  /** The selected range is from the edge `from` to the edge `to`. */
  from: 0,
  to: sliceCount,
  profile: data.profiles[data.first_profile],
  thread: ACTIVE_THREADS,
  inverted: false,
  search: "",
  /** The functions from the flame graph's root to the box that fills its width. */
  zoom: /** @type {number[]} */ ([]),
  /** The function whose callers, callees and lines are shown. */
  chosen: /** @type {number | null} */ (null),
  explained: /** @type {import("./data.js").Finding | null} */ (null),
};

/** @typedef {keyof typeof state} StateKey */

/** @type {[StateKey[], () => void][]} */
const watchers = [];

/**
 * Runs `render` now, and again whenever one of the keys changes.
 * @param {StateKey[]} keys
 * @param {() => void} render
 */
export function watch(keys, render) {
  watchers.push([keys, render]);
  render();
}

/** @param {Partial<typeof state>} changes */
export function update(changes) {
  const before = { ...state };
  Object.assign(state, changes);
  if (state.profile !== before.profile && !state.profile.sides) Object.assign(state, { zoom: [], chosen: null });
  if (state.inverted !== before.inverted || state.thread !== before.thread) state.zoom = [];
  for (const [keys, render] of watchers) if (keys.some((key) => state[key] !== before[key])) render();
}

export const isWholeRange = () => state.from === 0 && state.to === sliceCount;

/**
 * Returns the index of the last edge that is not after `ns`.
 * @param {number} ns
 */
export function edgeBefore(ns) {
  let [low, high] = [0, sliceCount];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    [low, high] = edges[middle] <= ns ? [middle, high] : [low, middle - 1];
  }
  return low;
}

/**
 * Selects the slices that cover a range. If it is that of a slow frame or call, it shows the cause too.
 * @param {number} start
 * @param {number} end
 * @param {Partial<typeof state>} more
 */
export function selectRange(start, end, more = {}) {
  const from = Math.min(edgeBefore(start), sliceCount - 1);
  const to = Math.max(Math.min(edgeBefore(end - 1) + 1, sliceCount), from + 1);
  const explained = data.slowest.find((it) => it.focus?.range?.[0] === start && it.focus.range[1] === end) ?? null;
  update({ from, to, explained, ...more, ...(explained?.focus && viewOf(explained.focus)) });
}

export const selectAll = () => update({ from: 0, to: sliceCount, explained: null, thread: ACTIVE_THREADS, zoom: [] });

/** @param {import("./data.js").Focus} focus */
function viewOf(focus) {
  const profile = data.profiles.find((it) => it.title === focus.profile) ?? state.profile;
  return { profile, thread: focus.thread ?? ACTIVE_THREADS, zoom: [] };
}

/** @param {import("./data.js").Focus} focus */
export function follow(focus) {
  const [start, end] = focus.range ?? [edges[0], edges[sliceCount]];
  selectRange(start, end, viewOf(focus));
}
