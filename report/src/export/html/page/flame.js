// The flame graph. Its root is at the top, and each box is a button.
import { byId, element, showTooltip } from "./dom.js";
import { amount, percent, shade } from "./format.js";
import { isWholeRange, state, update, watch } from "./state.js";
import { functionOf, isRoot, matches, parentOf, sumBy, tally, withCallees } from "./sums.js";

const ROW_HEIGHT = 19;
/** A box that is narrower than this share of the graph is not drawn, and nor are those past the count. */
const [NARROWEST, MAX_BOXES] = [0.002, 4000];
/** @type {Record<import("./data.js").Kind, [number, number]>} */
const HUES = { native: [200, 35], kernel: [25, 20], script: [110, 45], thread: [0, 0], idle: [0, 0], marker: [0, 0] };

/**
 * A box joins the nodes of one function. Each part is a node, and the node whose weights it has.
 * `sums` are the weight, and in a comparison the weights before and after.
 * @typedef {{id: number, parts: [number, number][], sums: number[]}} Box
 */

/** Returns the box of everything, and the function that gives a box's children. */
function flameTree() {
  const { profile, inverted } = state;
  const owns = [tally().own, ...(profile.sides ?? [])];
  const weights = inverted ? owns : owns.map((it) => withCallees(profile, it));
  const nodes = [...profile.parents.keys()].filter((node) => weights.some((it) => it[node] > 0));
  /** @type {Map<number, number[]>} */
  const callees = new Map();
  for (const node of inverted ? [] : nodes) {
    const parent = parentOf(profile, node);
    if (!callees.get(parent)?.push(node)) callees.set(parent, [node]);
  }

  /** @type {(part: [number, number]) => [number, number][]} */
  const next = ([node, source]) => {
    if (!inverted) return (callees.get(node) ?? []).map((it) => [it, it]);
    if (node < 0) return nodes.map((it) => [it, it]);
    return profile.parents[node] ? [[parentOf(profile, node), source]] : [];
  };

  /** @param {Box} box */
  function children(box) {
    /** @type {Map<number, Box>} */
    const found = new Map();
    for (const part of box.parts.flatMap(next)) {
      const id = functionOf(profile, part[0]);
      const child = found.get(id) ?? { id, parts: [], sums: weights.map(() => 0) };
      found.set(id, child).get(id)?.parts.push(part);
      weights.forEach((it, at) => (child.sums[at] += it[part[1]]));
    }
    return [...found.values()].filter((it) => it.sums[0] > 0).sort((a, b) => b.sums[0] - a.sums[0]);
  }

  /** @type {Box} */
  const root = { id: -1, parts: [[-1, -1]], sums: owns.map((own) => Array.from(own).reduce((sum, it) => sum + it, 0)) };
  return { root, children };
}

/**
 * @param {Box} box
 * @param {number[]} path
 * @param {[number, number]} extent Its left edge and its width, as shares of the graph.
 * @param {boolean} isMatch
 */
function boxButton({ id, sums: [weight, before, after] }, path, [left, width], isMatch) {
  const { unit, functions, sides } = state.profile;
  const { kind, label } = functions[id] ?? { kind: "marker", label: "all" };
  const name = kind === "idle" ? `${label}, idle` : label;
  const change = !before ? "new" : `${after < before ? "−" : "+"}${percent(Math.abs(after - before), before)}`;
  const figures = sides
    ? `${amount(unit, before)} before, ${amount(unit, after)} after (${change})`
    : `${amount(unit, weight)} (${percent(weight, tally().all)})`;
  const button = element("button", { tabIndex: -1, ariaLabel: `${name}: ${figures}` }, width > 0.012 ? name : "");
  const [hue, spread] = HUES[kind];
  const strength = sides ? Math.min((2.5 * Math.abs(after - before)) / Math.max(before, after), 1.3) : Number(spread > 0);
  button.style.cssText = `left: ${left * 100}%; width: ${width * 100}%; top: ${path.length * ROW_HEIGHT}px;
    --hue: ${sides ? (after > before ? 4 : 215) : hue + spread * shade(label)}; --strength: ${strength}`;
  button.classList.toggle("match", isMatch);
  button.classList.toggle("outer", path.length < state.zoom.length);
  button.onpointermove = (event) => showTooltip(`${name}\n${figures}`, event);
  button.onfocus = () => {
    const { left: clientX, top: clientY } = button.getBoundingClientRect();
    if (button.matches(":focus-visible")) showTooltip(`${name}\n${figures}`, { clientX, clientY });
  };
  button.onpointerleave = button.onblur = () => (byId("tooltip").hidden = true);
  button.onclick = () => update({ zoom: path, chosen: id < 0 || isRoot(functions[id]) || kind === "marker" ? null : id });
  return button;
}

function drawFlame() {
  const [{ root, children }, found, hadFocus] = [flameTree(), matches(), byId("flame").contains(document.activeElement)];
  if (!root.sums[0]) return byId("flame").replaceChildren(element("p", {}, "There is nothing of this kind in the selection."));
  /** @type {{box: Box, path: number[], extent: [number, number], parent: number}[]} */
  const boxes = [{ box: root, path: [], extent: [0, 1], parent: -1 }];
  let zoomed = 0;
  for (let at = 0; at < boxes.length && boxes.length < MAX_BOXES; at++) {
    const { box, path, extent } = boxes[at];
    const all = children(box);
    const only = at === zoomed ? all.find((it) => it.id === state.zoom[path.length]) : undefined;
    if (only) zoomed = boxes.length;
    let left = extent[0];
    for (const child of only ? [only] : all) {
      const width = only ? 1 : (extent[1] * child.sums[0]) / box.sums[0];
      if (width >= NARROWEST) boxes.push({ box: child, path: [...path, child.id], extent: [left, width], parent: at });
      left += width;
    }
  }
  const buttons = boxes.map((it) => boxButton(it.box, it.path, it.extent, found[it.box.id] ?? false));
  const graph = element("div", {}, ...buttons);
  graph.style.height = `${(boxes[boxes.length - 1].path.length + 1) * ROW_HEIGHT}px`;
  graph.onkeydown = (event) => {
    const at = buttons.findIndex((it) => it === event.target);
    /** @type {(other: number) => number} */
    const inRow = (other) => (boxes[other]?.path.length === boxes[at].path.length ? other : at);
    /** @type {Record<string, number>} */
    const targets = { ArrowUp: boxes[at].parent, ArrowDown: boxes.findIndex((it) => it.parent === at), ArrowLeft: inRow(at - 1), ArrowRight: inRow(at + 1) };
    if (event.key === "Escape") update({ zoom: [] });
    if (!(event.key in targets)) return;
    event.preventDefault();
    buttons[targets[event.key]]?.focus();
  };
  buttons[zoomed].tabIndex = 0;
  byId("flame").replaceChildren(graph);
  if (hadFocus) buttons[zoomed].focus({ preventScroll: true });
}

function describeFlame() {
  const { profile, search } = state;
  const [{ all }, found] = [tally(), matches()];
  const what = profile.series?.timing === "held" && !isWholeRange() ? "Taken in this range and held at its end" : profile.title;
  const colours = profile.sides ? "Red is more after the change, and blue is less." : "Blue is native code, green a script, and orange the kernel.";
  byId("weight").textContent = `${what}: ${amount(profile.unit, all)}. Click a box to zoom, and the top one to zoom out. ${colours}`;
  const matched = search.trim() ? (sumBy((node) => found[functionOf(profile, node)] || undefined).get(true)?.total ?? 0) : null;
  byId("matched").textContent = matched === null ? "" : `${amount(profile.unit, matched)} (${percent(matched, all)}) match`;
}

watch(["from", "to", "profile", "thread", "inverted", "search", "zoom"], drawFlame);
watch(["from", "to", "profile", "thread", "search"], describeFlame);
