// The data that tracyd has put in the page. The Rust files in the folder above describe each field.

/**
 * @typedef {"nanoseconds" | "bytes" | "events"} Unit
 * @typedef {{profile: string, range: [number, number] | null, thread: string | null, label: string | null}} Focus
 * @typedef {{title: string, is_bad: boolean, lines: {depth: number, tone: string, text: string}[], focus: Focus | null}} Finding
 * @typedef {{timing: "spread" | "held", width: number, scale: number, entries: number[]}} Series
 * @typedef {"native" | "kernel" | "script" | "thread" | "idle" | "marker"} Kind
 * @typedef {{label: string, process?: string, kind: Kind, own: number, total: number}} TreeFunction
 * @typedef {{label: string, tid: number, zones: [number, number, number, number][]}} Lane
 * @typedef {{name: string, is_partial: boolean, p50_ns: number, p90_ns: number, p99_ns: number, max_ns: number}} ZoneRow
 */

/**
 * @typedef {object} Profile
 * @property {string} title
 * @property {Unit} unit
 * @property {TreeFunction[]} functions
 * @property {[number, number, number, number][]} places
 * @property {string[]} texts
 * @property {number[]} parents
 * @property {number[]} node_places
 * @property {number[]} weights
 * @property {[string, number][]} modules
 * @property {Series | null} series
 * @property {[number[], number[]] | null} sides
 */

/**
 * @typedef {object} Timeline
 * @property {number[]} edges
 * @property {[number, number, number][]} frames
 * @property {string | null} frame_thread
 * @property {Lane[]} threads
 * @property {Series} states
 * @property {ZoneRow[]} zone_rows
 * @property {Series} zone_sums
 * @property {string[]} zone_names
 * @property {[number, number][]} memory
 */

/**
 * @type {{title: string, facts: string[], findings: Finding[], slowest: Finding[], timeline: Timeline | null,
 *   profiles: Profile[], first_profile: number, summaries: string[]}}
 */
export const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

/** The times between the slices. A comparison has one slice. */
export const edges = data.timeline?.edges ?? [0, 1];
export const sliceCount = edges.length - 1;
