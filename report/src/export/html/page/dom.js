// Makes elements. Text only ever becomes text nodes, since a name may hold any markup.

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(id: string) => HTMLInputElement} */
export const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Shows text beside the pointer, or hides it if the text is empty.
 * @param {string} text
 * @param {{clientX: number, clientY: number}} at
 */
export function showTooltip(text, { clientX, clientY }) {
  const tooltip = Object.assign(byId("tooltip"), { textContent: text, hidden: !text });
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${clientY + (clientY > innerHeight - 100 ? -12 - tooltip.offsetHeight : 18)}px`;
}

/**
 * @typedef {{value: number | string, text: string}} Cell
 * @typedef {{cells: Cell[], name: string, share: number, choose?: () => void}} Row
 */

/** A table has this many rows at a time. Sorting and searching go by all of them. */
const SHOWN_ROWS = 200;

/** The column by which each table is sorted, and its direction. It outlasts the table's elements. */
const orders = /** @type {Map<string, [number, number]>} */ (new Map());

/**
 * Makes a card with a table that sorts by any column. The rows' names are the last column.
 * @param {string} heading
 * @param {string[]} titles
 * @param {Row[]} rows
 */
export function table(heading, titles, rows) {
  const body = element("tbody", {});
  const headers = titles.map((title, column) => element("th", {}, element("button", { onclick: () => sortBy(column) }, title)));

  /** @param {number} column */
  function sortBy(column) {
    const [sorted, direction] = orders.get(heading) ?? [0, -1];
    orders.set(heading, [column, column === sorted ? -direction : column === titles.length - 1 ? 1 : -1]);
    fill();
  }

  function fill() {
    const [column, direction] = orders.get(heading) ?? [0, -1];
    /** @type {(row: Row) => number | string} */
    const value = (row) => row.cells[column]?.value ?? row.name;
    rows.sort((a, b) => (Number(value(a) > value(b)) - Number(value(a) < value(b))) * direction);
    headers.forEach((it, at) => (it.ariaSort = at !== column ? null : direction < 0 ? "descending" : "ascending"));
    body.replaceChildren(...rows.slice(0, SHOWN_ROWS).map(tableRow));
  }

  fill();
  const grid = element("table", {}, element("thead", {}, element("tr", {}, ...headers)), body);
  const count = rows.length > SHOWN_ROWS ? ` (${SHOWN_ROWS} of ${rows.length})` : "";
  const rowsOrNone = rows.length ? element("div", { className: "rows" }, grid) : element("p", { className: "hint" }, "None");
  return element("div", { className: "card" }, element("h3", {}, heading + count), rowsOrNone);
}

/** @param {Row} row */
function tableRow({ cells, name, share, choose }) {
  const last = element("td", { title: name }, choose ? element("button", { onclick: choose }, name) : name);
  last.style.setProperty("--share", `${share * 100}%`);
  return element("tr", {}, ...cells.map((it) => element("td", {}, it.text)), last);
}
