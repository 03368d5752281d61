// The buttons above the planes, and their keys.

import { $, element } from "./dom.js";
import { CT_PRESETS } from "./view.js";

const TOOL_KEYS = { v: "move", w: "window", b: "brush", e: "eraser", x: "remove" };
const AUTOMATIC = "Whole range";
const ZOOM = 1.25;

/** Connect the buttons to the view. Returns the actions by their keys. */
export function connectToolbar(view) {
  const acting = (action) => () => {
    if (!view.slices || view.isLocked) return;
    action();
    view.changed();
  };
  const resize = (step) => acting(() => (view.brushMm = Math.max(1, Math.min(view.brushMm + step, $("brush").max))));
  const keys = {
    z: ($("undo-edit").onclick = acting(() => view.mask.undo())),
    o: ($("overlay").onclick = acting(() => (view.overlay = !view.overlay))),
    p: ($("next-piece").onclick = acting(() => view.nextPiece())),
    f: ($("fit").onclick = acting(() => view.fit())),
    "+": ($("zoom-in").onclick = acting(() => view.zoom(ZOOM))),
    "=": $("zoom-in").onclick,
    "-": ($("zoom-out").onclick = acting(() => view.zoom(1 / ZOOM))),
    "?": ($("show-keys").onclick = () => $("keys").showModal()),
    s: acting(() => (view.channel = (view.channel + 1) % view.volume.channels.length)),
    "[": resize(-1),
    "]": resize(1),
    arrowup: acting(() => view.scroll(view.active, 1)),
    arrowdown: acting(() => view.scroll(view.active, -1)),
  };
  for (const [key, tool] of Object.entries(TOOL_KEYS)) {
    keys[key] = document.querySelector(`[data-tool=${tool}]`).onclick = acting(() => (view.tool = tool));
  }
  for (let label = 1; label <= 9; label++) {
    keys[label] = acting(() => label <= view.volume.labels.length && (view.label = label));
  }
  $("brush").oninput = acting(() => (view.brushMm = $("brush").valueAsNumber));
  $("channel").onchange = acting(() => (view.channel = $("channel").selectedIndex));
  $("preset").onchange = acting(() => view.choosePreset($("preset").value));
  $("width").onchange = $("level").onchange = acting(() => view.setWindow($("width").valueAsNumber, $("level").valueAsNumber));
  return keys;
}

export function showToolbar(view) {
  for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = button.dataset.tool === view.tool;
  $("overlay").ariaPressed = view.overlay;
  $("brush").value = view.brushMm;
  $("brush-mm").value = `${view.brushMm} mm`;
  $("undo-edit").disabled = !view.mask?.isEdited;
  if (!view.slices) return;
  const { channels } = view.volume;
  offer($("channel"), channels.map((channel) => channel.name));
  Object.assign($("channel"), { selectedIndex: view.channel, hidden: channels.length === 1 });
  const [low, high] = view.windows[view.channel];
  const rounded = (value) => (high - low > 50 ? Math.round(value) : Number(value.toPrecision(3)));
  [$("width").value, $("level").value] = [rounded(high - low), rounded((low + high) / 2)];
  const presets = channels[view.channel].ct ? Object.keys(CT_PRESETS) : [];
  offer($("preset"), [...presets, AUTOMATIC, "Custom"]);
  $("preset").lastChild.hidden = true;
  const preset = presets.find((name) => CT_PRESETS[name].join() === [high - low, (low + high) / 2].join());
  $("preset").value = preset ?? (view.windows[view.channel] === channels[view.channel].window ? AUTOMATIC : "Custom");
}

function offer(select, names) {
  if ([...select.options].map((option) => option.text).join("\n") === names.join("\n")) return;
  select.replaceChildren(...names.map((name) => element("option", {}, name)));
}
