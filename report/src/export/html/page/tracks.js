// The rows of the timeline. Each draws itself, and says what is at a point.
import { edges, sliceCount } from "./data.js";
import { amount, percent, shade, time } from "./format.js";
import { edgeBefore } from "./state.js";

/**
 * A canvas that shows the time from `start` to `end`.
 * @typedef {{pen: CanvasRenderingContext2D, width: number, start: number, end: number, x: (ns: number) => number,
 *   style: (name: string) => string}} View
 * Something under the pointer. A click selects its range and its thread.
 * @typedef {{text: string, range?: [number, number], thread?: string | null}} Hit
 * `slack` is the time that a few pixels stand for.
 * @typedef {{label: string, height: number, draw: (view: View) => void,
 *   hit?: (ns: number, y: number, slack: number) => Hit | undefined}} Track
 * @typedef {import("./data.js").Timeline} TimelineData
 */

const STATES = ["running", "ready", "blocked"];
const [STATE_HEIGHT, BOX_HEIGHT, PLOT_HEIGHT] = [14, 17, 40];
/** Deeper zones are not drawn. */
const MAX_ZONE_ROWS = 12;

/**
 * Draws a box with as much of its text as fits.
 * @param {View} view
 * @param {[number, number]} range
 * @param {number} y
 * @param {number} hue
 * @param {string} text
 */
function drawBox({ pen, width, x, style }, [start, end], y, hue, text) {
  const [left, right] = [Math.max(x(start), 0), Math.min(x(end), width)];
  if (right < 0 || left > width) return;
  pen.fillStyle = `hsl(${hue} ${style("box-colour")} ${style("box-light")})`;
  pen.fillRect(left, y, Math.max(right - left - 1, 0.7), BOX_HEIGHT - 1);
  pen.fillStyle = style("text");
  if (right - left > 30) pen.fillText(text.slice(0, (right - left - 6) / 6.7), left + 3, y + 12);
}

/**
 * Adds up a lane's states, or those of all lanes, in each slice.
 * @param {TimelineData} timeline
 * @param {number} [lane]
 */
function statesBySlice({ states: { entries, scale } }, lane) {
  const sums = STATES.map(() => new Float64Array(sliceCount));
  for (let at = 0; at < entries.length; at += 6) {
    if (lane !== undefined && entries[at + 2] !== lane) continue;
    const [first, last] = [entries[at], entries[at] + entries[at + 1]];
    for (const [state, shares] of sums.entries()) {
      const share = (entries[at + 3 + state] * scale) / (edges[last + 1] - edges[first]);
      for (let slice = first; share > 0 && slice <= last; slice++) shares[slice] += share;
    }
  }
  return sums;
}

/**
 * Returns the mean of each state in each column of pixels.
 * @param {View} view
 * @param {Float64Array[]} states
 */
function byColumn({ width, start, end, x }, states) {
  const columns = states.map(() => new Float64Array(Math.ceil(width)));
  for (let slice = edgeBefore(start); slice < sliceCount && edges[slice] < end; slice++) {
    const [left, right] = [x(edges[slice]), x(edges[slice + 1])];
    for (let column = Math.max(Math.floor(left), 0); column < Math.min(right, width); column++) {
      const cover = Math.min(right, column + 1) - Math.max(left, column);
      states.forEach((shares, state) => (columns[state][column] += shares[slice] * cover));
    }
  }
  return columns;
}

/**
 * Stacks the states of each column from the bottom up. The value `full` fills the height.
 * @param {View} view
 * @param {Float64Array[]} columns
 * @param {number} height
 * @param {number} full
 */
function drawStates({ pen, style }, columns, height, full) {
  const bottoms = new Float64Array(columns[0].length).fill(height);
  columns.forEach((values, state) => {
    pen.fillStyle = style(STATES[state]);
    values.forEach((value, column) => {
      const part = (value / full) * (height - 1);
      if (part > 0) pen.fillRect(column, (bottoms[column] -= part), 1, part);
    });
  });
}

/** @type {(values: Iterable<number>) => number} */
const highest = (values) => [...values].reduce((most, it) => Math.max(most, it), 0);

/** @type {(timeline: TimelineData) => Track} */
export function cpuTrack(timeline) {
  const states = statesBySlice(timeline).slice(0, 2);
  return {
    label: "CPU use",
    height: PLOT_HEIGHT,
    draw(view) {
      const [running, ready] = byColumn(view, states);
      drawStates(view, [running, ready], PLOT_HEIGHT, Math.max(highest(running.map((it, at) => it + ready[at])), 0.01));
    },
    hit(ns) {
      const [running, ready] = states.map((it) => it[Math.min(edgeBefore(ns), sliceCount - 1)].toFixed(2));
      return { text: `${running} threads running, ${ready} waiting for a CPU` };
    },
  };
}

/** @type {(timeline: TimelineData) => Track} */
export function memoryTrack({ memory }) {
  const peak = highest(memory.map((it) => it[1]));
  return {
    label: "Resident memory",
    height: PLOT_HEIGHT,
    draw({ pen, x, style }) {
      pen.beginPath();
      pen.moveTo(x(memory[0][0]), PLOT_HEIGHT);
      for (const [ns, bytes] of memory) pen.lineTo(x(ns), PLOT_HEIGHT - (bytes / peak) * (PLOT_HEIGHT - 3));
      pen.lineTo(x(memory[memory.length - 1][0]), PLOT_HEIGHT);
      pen.fillStyle = `hsl(265 ${style("box-colour")} ${style("box-light")})`;
      pen.fill();
    },
    hit: (ns) => ({ text: amount("bytes", memory.findLast((it) => it[0] <= ns)?.[1] ?? 0) }),
  };
}

/** @type {(timeline: TimelineData) => (ns: number, y: number, slack: number) => Hit | undefined} */
const frameAt = ({ frames, frame_thread: thread }) => (ns, _, slack) => {
  const under = frames.filter(([, start, length]) => start <= ns + slack && ns - slack < start + length);
  const [number, start, length] = under.sort((a, b) => b[2] - a[2])[0] ?? [];
  return under.length ? { text: `Frame ${number}: ${time(length)}`, range: [start, start + length], thread } : undefined;
};

/** @type {(timeline: TimelineData) => number} */
const slowFrom = ({ frames }) => 2 * Float64Array.from(frames, (it) => it[2]).sort()[frames.length >> 1];

/** @type {(timeline: TimelineData) => Track} */
export function frameBars(timeline) {
  const [longest, slow, height] = [highest(timeline.frames.map((it) => it[2])), slowFrom(timeline), 56];
  return {
    label: "Frame times",
    height,
    draw({ pen, x, style }) {
      for (const isSlow of [false, true]) {
        pen.fillStyle = style(isSlow ? "bad" : "accent");
        for (const [, start, length] of timeline.frames.filter((it) => it[2] > slow === isSlow)) {
          const [bar, span] = [Math.max((length / longest) * (height - 3), 1), x(start + length) - x(start)];
          pen.fillRect(x(start), height - bar, Math.max(span - Number(span > 3), isSlow ? 2 : 1), bar);
        }
      }
    },
    hit: frameAt(timeline),
  };
}

/** @type {(timeline: TimelineData) => Track} */
export function frameBoxes(timeline) {
  const slow = slowFrom(timeline);
  return {
    label: "Frames",
    height: BOX_HEIGHT + 1,
    draw(view) {
      for (const [number, start, length] of timeline.frames) {
        drawBox(view, [start, start + length], 1, length > slow ? 0 : 215, `${number}: ${time(length)}`);
      }
    },
    hit: frameAt(timeline),
  };
}

/** @type {(timeline: TimelineData, index: number) => Track} */
export function threadTrack(timeline, index) {
  const { label, tid, zones } = timeline.threads[index];
  const states = statesBySlice(timeline, index);
  const rows = Math.min(highest(zones.map((it) => it[0] + 1)), MAX_ZONE_ROWS);
  const hues = timeline.zone_names.map((it) => 170 + shade(it) * 150);
  return {
    label: timeline.threads.some((it) => it.label === label && it.tid !== tid) ? `${tid} ${label}` : label,
    height: STATE_HEIGHT + 3 + rows * BOX_HEIGHT,
    draw(view) {
      const columns = byColumn(view, states);
      const full = highest(columns[0].map((it, at) => it + columns[1][at] + columns[2][at]));
      drawStates(view, columns, STATE_HEIGHT + 1, Math.max(full, 1));
      for (const [depth, name, start, length] of zones) {
        const y = STATE_HEIGHT + 2 + depth * BOX_HEIGHT;
        if (depth < rows) drawBox(view, [start, start + length], y, hues[name], timeline.zone_names[name]);
      }
    },
    hit(ns, y, slack) {
      const row = Math.floor((y - STATE_HEIGHT - 2) / BOX_HEIGHT);
      const under = zones.filter(([depth, , start, length]) => depth === row && start <= ns + slack && ns - slack < start + length);
      const [, name, start, length] = under.sort((a, b) => b[3] - a[3])[0] ?? [];
      if (under.length) return { text: `${timeline.zone_names[name]}: ${time(length)}`, range: [start, start + length], thread: tid ? label : null };
      const shares = states.map((it, state) => `${STATES[state]} ${percent(it[Math.min(edgeBefore(ns), sliceCount - 1)], 1)}`);
      return { text: `${label}${tid ? ` (${tid})` : ""}\n${shares.join(", ")}` };
    },
  };
}

/** @type {Track} */
export const axisTrack = {
  label: "",
  height: 16,
  draw({ pen, width, start, end, x, style }) {
    const least = Math.max(((end - start) * 110) / width, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * ([1, 2, 5].find((it) => it * power >= least) ?? 10);
    const decimals = Math.max(0, 9 - Math.floor(Math.log10(step)));
    pen.fillStyle = style("faint");
    for (let tick = Math.ceil(start / step), count = 0; tick * step < end && count < 100; tick++, count++) {
      pen.fillRect(x(tick * step), 2, 1, 14);
      pen.fillText(`${((tick * step) / 1e9).toFixed(decimals)} s`, x(tick * step) + 4, 12);
    }
  },
};
