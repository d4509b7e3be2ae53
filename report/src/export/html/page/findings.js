// Shows the title, the findings, and the cause of the selected slow frame or call.
import { data } from "./data.js";
import { byId, element } from "./dom.js";
import { follow, state, watch } from "./state.js";

/** A card shows this many lines until it is unfolded. A crash and the selected frame show twice as many. */
const FOLDED_LINES = 14;

/**
 * @param {import("./data.js").Finding} finding
 * @param {import("./data.js").Focus | null} focus
 * @param {boolean} isTall
 */
function card({ title, is_bad: isBad, lines }, focus, isTall) {
  const top = element("div", { className: "top" }, element("h3", {}, title));
  if (focus) {
    const explore = () => {
      follow(focus);
      byId(focus.range ? "range" : "profiles").scrollIntoView();
      byId(focus.range ? "overview" : "search").focus({ preventScroll: true });
    };
    top.append(element("button", { onclick: explore, ariaLabel: `Explore: ${title}` }, "Explore"));
  }
  const least = Math.min(...lines.map((it) => it.depth));
  const spans = lines.map((it) => element("span", { className: it.tone }, `${"  ".repeat(it.depth - least)}${it.text}\n`));
  const made = element("article", { className: isBad ? "card bad" : "card" }, top);
  if (lines.length) made.append(element("pre", { tabIndex: 0 }, ...spans));
  const folded = spans.slice(FOLDED_LINES * (isTall ? 2 : 1));
  if (folded.length > 2) {
    const toggle = element("button", { className: "fold" });
    toggle.onclick = () => {
      const hidden = !folded[0].hidden;
      folded.forEach((it) => (it.hidden = hidden));
      Object.assign(toggle, { textContent: hidden ? `Show ${folded.length} more lines` : "Show less", ariaExpanded: String(!hidden) });
    };
    made.appendChild(toggle).click();
  }
  return made;
}

document.title = `${data.title} – tracyd`;
byId("title").textContent = data.title;
byId("facts").append(...data.facts.map((it) => element("div", {}, it)));
byId("findings").append(...data.findings.map((it) => card(it, it.focus, it.is_bad || !data.timeline)));
byId("summaries").append(...data.summaries.map((it) => element("li", {}, it)));

const slowButtons = data.slowest.map(({ focus }) => element("button", { onclick: () => focus && follow(focus) }, focus?.label ?? ""));
byId("slowest").append(...(slowButtons.length ? ["Slowest:"] : []), ...slowButtons);

watch(["explained"], () => {
  slowButtons.forEach((it, at) => (it.ariaPressed = String(data.slowest[at] === state.explained)));
  byId("explanation").replaceChildren(...(state.explained ? [card(state.explained, null, true)] : []));
});
