// Lays the tracks out, and turns drags, clicks and keys into a selected range.
import { data, edges, sliceCount } from "./data.js";
import { byId, element, inputById, showTooltip } from "./dom.js";
import { time } from "./format.js";
import { ACTIVE_THREADS, isWholeRange, selectAll, selectRange, state, watch } from "./state.js";
import { axisTrack, cpuTrack, frameBars, frameBoxes, memoryTrack, threadTrack } from "./tracks.js";

/** The pointer may move this many pixels in a click, and hits what is as close. */
const CLICK_PIXELS = 3;

/** @type {[number, number] | null} */
let dragged = null;
/** @type {(() => void)[]} */
const painters = [];
const paintAll = () => painters.forEach((paint) => paint());

/** @type {() => [number, number]} */
const selectedRange = () => [edges[state.from], edges[state.to]];

/**
 * @param {string} parent
 * @param {import("./tracks.js").Track} track
 */
function addTrack(parent, track) {
  const canvas = element("canvas", { role: "img", ariaLabel: track.label || "Time" });
  canvas.style.height = `${track.height}px`;
  byId(parent).append(element("div", { className: "track" }, element("span", { title: track.label }, track.label), canvas));
  const isOverview = parent === "overview";
  const shownRange = () => (isOverview ? [edges[0], edges[sliceCount]] : selectedRange());

  painters.push(() => {
    const [[start, end], width, pen] = [shownRange(), canvas.clientWidth, canvas.getContext("2d")];
    if (!pen || !width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: track.height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px ui-monospace, monospace";
    const [computed, styles] = [getComputedStyle(canvas), /** @type {Record<string, string>} */ ({})];
    /** @type {import("./tracks.js").View} */
    const view = {
      pen, width, start, end,
      x: (ns) => ((ns - start) / (end - start)) * width,
      style: (name) => (styles[name] ??= computed.getPropertyValue(`--${name}`)),
    };
    track.draw(view);
    const marked = dragged ?? (isOverview && !isWholeRange() ? selectedRange() : null);
    if (!marked) return;
    const [left, right] = [view.x(Math.min(...marked)), view.x(Math.max(...marked))];
    Object.assign(pen, { fillStyle: view.style("page"), globalAlpha: 0.65 });
    pen.fillRect(0, 0, left, track.height);
    pen.fillRect(right, 0, width - right, track.height);
    Object.assign(pen, { fillStyle: view.style("text"), globalAlpha: 1 });
    for (const edge of [left - 1, right]) pen.fillRect(edge, 0, 1, track.height);
  });

  /** @param {PointerEvent} event */
  function locate(event) {
    const [[start, end], box] = [shownRange(), canvas.getBoundingClientRect()];
    const perPixel = (end - start) / box.width;
    const ns = Math.min(Math.max(start + (event.clientX - box.left) * perPixel, start), end);
    return { ns, slack: CLICK_PIXELS * perPixel, hit: track.hit?.(ns, event.clientY - box.top, CLICK_PIXELS * perPixel) };
  }

  /** @type {number | null} */
  let pressedAt = null;
  canvas.onpointerdown = (event) => {
    pressedAt = event.button === 0 ? locate(event).ns : null;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const { ns, slack, hit } = locate(event);
    if (pressedAt !== null && (dragged || Math.abs(ns - pressedAt) > slack)) {
      dragged = [pressedAt, ns];
      paintAll();
    }
    showTooltip(dragged ? time(Math.abs(dragged[1] - dragged[0])) : (hit?.text ?? ""), event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const [range, { hit }, wasPressed] = [dragged, locate(event), pressedAt !== null && event.type === "pointerup"];
    [dragged, pressedAt] = [null, null];
    if (wasPressed && range) selectRange(Math.min(...range), Math.max(...range));
    else if (wasPressed && hit?.range) selectRange(...hit.range, { thread: hit.thread ?? ACTIVE_THREADS });
    paintAll();
  };
  canvas.onpointerleave = (event) => showTooltip("", event);
}

/** @param {KeyboardEvent} event */
function moveRange(event) {
  const [start, end] = selectedRange();
  const quarter = (end - start) / 4;
  const [left, right] = [Math.min(2 * quarter, start - edges[0]), Math.min(2 * quarter, edges[sliceCount] - end)];
  /** @type {Record<string, [number, number]>} */
  const ranges = {
    "+": [start + quarter, end - quarter],
    "=": [start + quarter, end - quarter],
    "-": [start - 2 * quarter, end + 2 * quarter],
    ArrowLeft: [start - left, end - left],
    ArrowRight: [start + right, end + right],
  };
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") selectAll();
  else if (event.key in ranges) selectRange(...ranges[event.key]);
  else return;
  event.preventDefault();
}

/** @param {import("./data.js").Timeline} timeline */
function showTimeline(timeline) {
  if (timeline.frames.length) {
    addTrack("overview", frameBars(timeline));
    addTrack("lanes", frameBoxes(timeline));
  }
  addTrack("overview", cpuTrack(timeline));
  if (timeline.memory.length > 1) addTrack("overview", memoryTrack(timeline));
  addTrack("axis", axisTrack);
  timeline.threads.forEach((_, index) => addTrack("lanes", threadTrack(timeline, index)));

  const inputs = [inputById("from"), inputById("to")];
  const showRange = () => inputs.forEach((it, at) => (it.value = (selectedRange()[at] / 1e9).toFixed(9).replace(/\.?0+$/, "")));
  for (const input of inputs) {
    input.onchange = () => {
      const [start, end] = inputs.map((it) => Math.round(parseFloat(it.value.replace(",", ".")) * 1e9));
      if (start < end) selectRange(start, end);
      else if (start >= end) selectRange(input === inputs[0] ? start : edges[0], input === inputs[0] ? edges[sliceCount] : end);
      showRange();
    };
  }
  byId("whole").onclick = selectAll;
  byId("overview").onkeydown = moveRange;
  watch(["from", "to"], () => {
    showRange();
    byId("length").textContent = time(edges[state.to] - edges[state.from]);
    paintAll();
  });
  addEventListener("resize", paintAll);
  matchMedia("(prefers-color-scheme: dark)").onchange = paintAll;
}

if (data.timeline) showTimeline(data.timeline);
else for (const id of ["range", "timeline", "thread"]) byId(id).hidden = true;
