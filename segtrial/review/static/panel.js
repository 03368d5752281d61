// What is said of the open case: its state, flags, volumes, history, and the last retraining's use of it.

import { $, element } from "./dom.js";

const when = (time) => (time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "");
const ml = (volume) => volume.toLocaleString([], volume < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: volume < 100 ? 1 : 0 });

/** `record` is null if no case is open. `actions` has `restore` and `download`, which take an event's number. */
export function showCase(record, schedule, actions) {
  $("case").textContent = record?.case ?? "";
  Object.assign($("state"), { textContent: record?.state ?? "", className: `badge ${record?.state}` });
  $("about").textContent = record?.mask ? `Confidence ${record.confidence.toFixed(2)} · ${record.model}` : (record?.scan ?? "");
  $("flags").replaceChildren(...(record?.flags ?? []).map((flag) => element("span", { className: "badge flag" }, flag)));
  const notes = (record?.assessment.notes ?? []).map((note) => `The scan ${note}`);
  if (record?.mask && record.note) notes.unshift(`Note: ${record.note}`);
  $("notes").replaceChildren(...notes.map((note) => element("p", {}, note)));
  $("retraining").textContent = record?.mask ? retraining(record, schedule) : "";
  const events = record?.mask ? record.history : [];
  $("history").replaceChildren(...events.map((event, index) => historyItem(event, index, events.length, actions)));
}

function retraining(record, schedule) {
  if (!schedule) return "";
  if (record.use) return `The retraining of ${when(schedule.at)}: ${record.use}. ${record.reason}`;
  if (record.state === "waiting") return `Once it is accepted, ${schedule.model} learns from it.`;
  return `No retraining of ${schedule.model} has seen this decision yet.`;
}

function historyItem(event, index, count, actions) {
  const buttons = event.version ? [element("button", { onclick: () => actions.download(index) }, "Download")] : [];
  if (event.version && index < count - 1) buttons.push(element("button", { onclick: () => actions.restore(index) }, "Restore"));
  const text = [`${event.action} by ${event.by}`, when(event.at), event.note].filter(Boolean).join(", ");
  return element("li", {}, text, element("br"), ...buttons);
}

/** The volumes of the mask as it is now, edits included, beside those of the training masks. */
export function showLabels(record, view) {
  if (!view.slices) return $("labels").replaceChildren();
  const { labels, spacing } = view.volume;
  const { labels: scored, members, usual_ml: usual } = record.assessment;
  const voxelMl = (spacing[0] * spacing[1] * spacing[2]) / 1000;
  const row = (name, values, number) => {
    const volume = view.mask.count(values.map((value) => 1 + labels.findIndex((label) => label.value === value))) * voxelMl;
    const [least, most] = usual[number] ?? [];
    return element(
      "tr",
      {},
      element("td", {}, name),
      element("td", { className: volume < least / 2 || volume > 2 * most ? "unusual" : "" }, ml(volume)),
      element("td", { className: "muted" }, most === undefined ? "" : `${ml(least)} to ${ml(most)}`),
    );
  };
  const rows = labels.map((label, index) => {
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = label.colour;
    const choose = () => {
      view.label = index + 1;
      // While painting, the slice must stay.
      if (view.tool !== "brush" && view.tool !== "eraser") view.nextPiece(index + 1);
      view.changed();
    };
    const properties = { ariaPressed: view.label === index + 1, title: "Go to this label, and paint with it", onclick: choose };
    const number = Object.keys(members).find((each) => members[each].join() === `${label.value}`);
    return row(element("button", properties, swatch, label.name), [label.value], number);
  });
  const regions = scored.filter(({ label }) => members[label]?.length > 1);
  $("labels").replaceChildren(
    element("tr", {}, ...["Label", "ml", "Usual ml"].map((heading) => element("th", {}, heading))),
    ...rows,
    ...regions.map((region) => row(region.label_name, members[region.label], region.label)),
  );
}
