// The controls above the flame graph.
import { data } from "./data.js";
import { byId, element, inputById } from "./dom.js";
import { ACTIVE_THREADS, ALL_THREADS, state, update, watch } from "./state.js";
import { isRoot } from "./sums.js";

const tabs = data.profiles.map((profile) => element("button", { onclick: () => update({ profile }) }, profile.title));
byId("profiles").append(...tabs);

const threadChoice = /** @type {HTMLSelectElement} */ (byId("thread"));
threadChoice.onchange = () => update({ thread: threadChoice.value });

watch(["profile", "thread"], () => {
  tabs.forEach((it, at) => (it.ariaPressed = String(data.profiles[at] === state.profile)));
  const roots = state.profile.functions.filter(isRoot);
  const hasIdle = roots.some((it) => it.kind === "idle");
  const labels = new Set([...roots.map((it) => it.label), state.thread].filter((it) => it !== ALL_THREADS && it !== ACTIVE_THREADS));
  const options = [
    [ACTIVE_THREADS, hasIdle ? "All threads, unless idle" : "All threads"],
    ...(hasIdle ? [[ALL_THREADS, "All threads"]] : []),
    ...[...labels].sort().map((it) => [it, it]),
  ];
  threadChoice.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  threadChoice.value = state.thread === ALL_THREADS && !hasIdle ? ACTIVE_THREADS : state.thread;
});

inputById("inverted").onchange = () => update({ inverted: inputById("inverted").checked });
inputById("search").oninput = () => update({ search: inputById("search").value });
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  byId("search").focus();
});
