// The tables of functions, modules, threads and zones, and the chosen function's callers, callees and lines.
import { data } from "./data.js";
import { byId, element, table } from "./dom.js";
import { amount, percent, time } from "./format.js";
import { isWholeRange, state, update, watch } from "./state.js";
import { functionOf, isRoot, matches, parentOf, placeOf, sumBy, sumRange, tally } from "./sums.js";

/** @typedef {import("./dom.js").Cell} TableCell */

/** @type {(value: number) => TableCell} */
const weightCell = (value) => ({ value, text: amount(state.profile.unit, value) });
/** @type {(value: number, whole: number) => TableCell} */
const shareCell = (value, whole) => ({ value, text: percent(value, whole) });
/** @type {(value: number) => TableCell} */
const timeCell = (value) => ({ value, text: time(value) });

/** @param {number} id */
function chooser(id) {
  const choose = () => {
    update({ chosen: id });
    byId("function").querySelector("h2")?.focus();
  };
  const it = state.profile.functions[id];
  return isRoot(it) || it.kind === "marker" ? undefined : choose;
}

/** @returns {Map<number, {own: number, total: number}>} */
const functionSums = () => (tally().exact ? new Map(state.profile.functions.entries()) : sumBy((node) => functionOf(state.profile, node)));

function showFunctions() {
  const [{ functions }, { all }, found] = [state.profile, tally(), matches()];
  const hasProcesses = functions.some((it) => it.process);
  const listed = [...functionSums()].filter(([id, it]) => it.total > 0 && !isRoot(functions[id]) && (found[id] || !state.search.trim()));
  const rows = listed.sort((a, b) => b[1].total - a[1].total).map(([id, { own, total }]) => {
    const { label, process = "" } = functions[id];
    const cells = [shareCell(own, all), weightCell(own), shareCell(total, all), weightCell(total)];
    return { cells: hasProcesses ? [...cells, { value: process, text: process }] : cells, name: label, share: own / all, choose: chooser(id) };
  });
  const titles = ["self %", "self", "total %", "total", ...(hasProcesses ? ["process"] : []), "function"];
  byId("functions").replaceChildren(table("Functions", titles, rows));
}

function showModules() {
  const [{ profile }, { all, exact }] = [state, tally()];
  const moduleOf = (/** @type {number} */ node) => profile.texts[placeOf(profile, node)[3]] || "[unknown]";
  const sums = () => [...sumBy((node, callee) => (callee < 0 ? moduleOf(node) : undefined))];
  const modules = exact ? profile.modules : sums().map(([name, it]) => /** @type {[string, number]} */ ([name, it.own]));
  const rows = modules.filter((it) => it[1] > 0).map(([name, own]) => ({ cells: [shareCell(own, all), weightCell(own)], name, share: own / all }));
  byId("modules").replaceChildren(table("Modules", ["self %", "self", "module"], rows));
}

function showChosen() {
  const { profile, chosen } = state;
  if (chosen === null) return byId("function").replaceChildren();
  const { own, total } = functionSums().get(chosen) ?? { own: 0, total: 0 };
  const isChosen = (/** @type {number} */ node) => node >= 0 && functionOf(profile, node) === chosen;
  /** @type {(heading: string, sums: Map<number, {total: number}>) => HTMLElement} */
  const neighbours = (heading, sums) =>
    table(heading, ["total", "share", "function"], [...sums].map(([id, it]) => (
      { cells: [weightCell(it.total), shareCell(it.total, total)], name: profile.functions[id].label, share: it.total / total, choose: chooser(id) })));
  const callers = sumBy((node) => (isChosen(node) && profile.parents[node] ? functionOf(profile, parentOf(profile, node)) : undefined));
  const callees = sumBy((node, callee) => (isChosen(node) && callee >= 0 ? functionOf(profile, callee) : undefined));
  const lines = sumBy((node) => {
    const [id, file, line] = placeOf(profile, node);
    return id !== chosen ? undefined : line ? `${profile.texts[file]}:${line}` : "no line is known";
  });
  const lineRows = [...lines].map(([name, it]) => ({ cells: [weightCell(it.total), weightCell(it.own)], name, share: it.total / total }));
  const [totalText, ownText] = [total, own].map((it) => `${amount(profile.unit, it)} (${percent(it, tally().all)})`);
  byId("function").replaceChildren(
    element("h2", { tabIndex: -1 }, profile.functions[chosen].label),
    element("p", { className: "hint" }, `total ${totalText}, self ${ownText}`),
    element("div", { className: "lists" }, neighbours("Called by", callers), neighbours("Calls", callees), table("Lines", ["total", "self", "line"], lineRows)),
  );
}

/** @param {import("./data.js").Timeline} timeline */
function showThreads({ threads, states }) {
  const sums = sumRange(states, threads.length);
  const rows = threads.map(({ label, tid }, at) => {
    const times = [...sums.subarray(3 * at, 3 * at + 3)];
    const share = times[0] / (times[0] + times[1] + times[2]);
    return { cells: [...times.map(timeCell), { value: tid, text: tid ? String(tid) : "" }], name: label, share };
  });
  const titles = ["running", "ready", "blocked", "tid", "thread"];
  byId("threads").replaceChildren(table("Threads", titles, rows.filter((it) => !Number.isNaN(it.share))));
}

/** @param {import("./data.js").Timeline} timeline */
function showZones({ zone_rows: zones, zone_sums: series }) {
  const sums = sumRange(series, zones.length);
  const longest = Math.max(...zones.map((_, at) => sums[3 * at + 1]));
  const rows = zones.flatMap((it, at) => {
    const [count, total, own] = sums.subarray(3 * at, 3 * at + 3);
    // Percentiles cannot be added up from slices.
    const spread = isWholeRange() ? [it.p50_ns, it.p90_ns, it.p99_ns, it.max_ns] : [];
    const cells = [timeCell(total), timeCell(own), { value: count, text: String(count) }, ...spread.map(timeCell)];
    return count || total ? [{ cells, name: it.is_partial ? `${it.name} (partial)` : it.name, share: total / longest }] : [];
  });
  const titles = ["total", "self", "count", ...(isWholeRange() ? ["median", "p90", "p99", "max"] : []), "zone"];
  byId("zones").replaceChildren(...(zones.length ? [table(isWholeRange() ? "Zones" : "Zones that begin in this range", titles, rows)] : []));
}

/** @param {import("./data.js").Timeline} timeline */
function showTables(timeline) {
  watch(["from", "to", "profile", "thread", "search"], showFunctions);
  watch(["from", "to", "profile", "thread"], showModules);
  watch(["from", "to", "profile", "thread", "chosen"], showChosen);
  watch(["from", "to"], () => showThreads(timeline));
  watch(["from", "to"], () => showZones(timeline));
}

// A comparison has its tables among its findings.
if (data.timeline) showTables(data.timeline);
