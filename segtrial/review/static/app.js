// Open a case, decide on it, and go on to the next.

import { $, element } from "./dom.js";
import { Mask } from "./mask.js";
import { showCase, showLabels } from "./panel.js";
import { Queue } from "./queue.js";
import { Slices, bytes, json, request } from "./requests.js";
import { connectToolbar, showToolbar } from "./toolbar.js";
import { View } from "./view.js";

const REFRESH_MS = 30_000;

/** The open case as the server described it, with the ticket that a decision on it needs. */
let record = null;
/** Counts the openings, so that a slow one cannot replace a later one. */
let opening = 0;
/** This reviewer's decisions, the latest last, each with the event before it. */
const decisions = [];
const view = new View($("planes"), showState, showError);
const queue = new Queue((key) => mayLeave() && open(key));

function showError(error) {
  $("error").textContent = error.message;
}

function showState() {
  showToolbar(view);
  showLabels(record, view);
  $("accept").replaceChildren(view.mask?.isEdited ? "Save and accept " : "Accept ", element("kbd", {}, "A"));
  $("accept").disabled = !view.slices || Boolean($("cover").textContent) || view.isLocked;
  for (const id of ["reject", "download", "upload", "note"]) $(id).disabled = !record?.ticket || view.isLocked;
  $("last").hidden = !decisions.length;
  $("last-text").textContent = decisions.at(-1)?.text ?? "";
}

const hasWork = () => Boolean(view.mask?.isEdited || $("note").value.trim());
const mayLeave = () => !view.isLocked && (!hasWork() || confirm(`Discard your unsaved work on ${record.case}?`));

/** Open a case, or none. */
async function open(key) {
  const own = ++opening;
  record = null;
  $("note").value = $("error").textContent = "";
  $("cover").textContent = key ? "Opening…" : "No case is waiting.";
  view.close();
  showCase(null);
  queue.select(key);
  history.replaceState(null, "", `#${key ?? ""}`);
  if (!key) return;
  try {
    const found = await json(`cases/${key}`);
    if (own !== opening) return;
    queue.update((record = found));
    showCase(record, queue.schedule, { restore, download });
    if (!record.ticket) throw new Error(record.note);
    const [volume, classes] = await Promise.all([json(`${found.ticket}/volume`), bytes(`${found.ticket}/classes`)]);
    if (own !== opening) return;
    await view.open(volume, new Mask(new Uint8Array(classes), volume), new Slices(found.ticket));
    if (own !== opening) return;
    $("cover").textContent = "";
    readAhead(queue.nextWaiting(key));
  } catch (error) {
    if (own === opening) $("cover").textContent = error.message;
  }
  showState();
}

/** Have the server read the next scan while this one is looked at. Its faults show when it is opened. */
async function readAhead(key) {
  const next = key && (await json(`cases/${key}`).catch(() => null));
  if (next?.ticket) request(`${next.ticket}/slice?axis=2&index=0`).catch(() => {});
}

/** Send one request at a time. If it is refused, the edits and the note stay. */
async function sending(path, body) {
  view.isLocked = true;
  showState();
  try {
    return await json(path, body);
  } catch (error) {
    showError(error);
    if (view.mask?.isEdited) $("error").append(" Download the mask first to keep your edits.");
    return null;
  } finally {
    view.isLocked = false;
    showState();
  }
}

const signature = () => ({ by: $("reviewer").value.trim() || queue.reviewer, note: $("note").value.trim() });

/** Send a decision on the open case, and then open the next case or, with `stay`, the same one. */
async function decide(path, body, stay) {
  const before = record;
  const after = await sending(`${before.ticket}/${path}`, body);
  if (!after) return;
  decisions.push({ ...after, event: before.history.length - 1, text: `${after.case}: ${after.state}` });
  queue.update(after);
  open(stay ? after.key : queue.nextWaiting(after.key));
}

function accept() {
  if (!$("accept").disabled) decide("decision", { verdict: "accept", ...view.mask.edits(), ...signature() });
}

function reject() {
  if ($("reject").disabled || (view.mask?.isEdited && !confirm("Reject this mask, and discard your edits?"))) return;
  decide("decision", { verdict: "reject", ...signature() });
}

function restore(event) {
  if (mayLeave()) decide("decision", { verdict: "restore", event, by: signature().by }, true);
}

async function undo() {
  if (!decisions.length || !mayLeave()) return;
  const { ticket, event, key } = decisions.at(-1);
  const after = await sending(`${ticket}/decision`, { verdict: "restore", event, by: signature().by });
  if (!after) return;
  decisions.pop();
  // The case is again as this reviewer's decision before left it, so that can be undone too.
  const earlier = decisions.findLast((each) => each.key === key);
  if (earlier?.history.length === event + 1) earlier.ticket = after.ticket;
  open(key);
}

/** Download an earlier event's version, or else the mask as it is on the screen. */
async function download(event) {
  const { ticket, mask: name } = record;
  const isEarlier = event !== undefined;
  const path = `${isEarlier ? ticket.replace(/\d+$/, event + 1) : ticket}/download`;
  try {
    const file = await (await request(path, (!isEarlier && view.mask?.edits()) || {})).blob();
    const link = element("a", { href: URL.createObjectURL(file), download: file.type.endsWith("zip") ? `${name}.zip` : name });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    showError(error);
  }
}

function upload() {
  const form = new FormData();
  for (const [name, value] of Object.entries({ file: $("file").files[0], ...signature() })) form.append(name, value);
  $("file").value = "";
  if (!view.mask?.isEdited || confirm("Replace your unsaved edits with this file?")) decide("upload", form, true);
}

function step(places) {
  const key = queue.beside(places);
  if (key && mayLeave()) open(key);
}

const viewKeys = connectToolbar(view);
const caseKeys = { a: accept, r: reject, u: undo, j: () => step(1), k: () => step(-1), n: () => $("note").focus() };
$("accept").onclick = accept;
$("reject").onclick = reject;
$("undo").onclick = undo;
$("download").onclick = () => download();
$("upload").onclick = () => $("file").click();
$("file").onchange = upload;
$("reviewer").onchange = () => localStorage.setItem("reviewer", $("reviewer").value);
// Otherwise a letter would choose an option, and not reach its own action.
$("tools").addEventListener("change", (event) => event.target.blur());
addEventListener("beforeunload", (event) => hasWork() && event.preventDefault());
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target.matches("textarea, select, input:not([type=range])")) {
    if (key === "escape") event.target.blur();
    return;
  }
  const isShortcut = (event.metaKey || (event.ctrlKey && !event.altKey)) && key !== "z";
  // A key that is held down must not decide on cases that nobody has seen.
  const action = viewKeys[key] ?? (event.repeat ? null : caseKeys[key]);
  if (!action || isShortcut || $("keys").open) return;
  event.preventDefault();
  action();
});

localStorage.setItem("token", location.pathname.split("/").at(-2));
// Before the first answer, which must not replace a name that was typed meanwhile.
$("reviewer").value ||= localStorage.getItem("reviewer") ?? "";
try {
  await queue.refresh();
  $("reviewer").placeholder = queue.reviewer;
  const asked = queue.cases.find((row) => `#${row.key}` === location.hash)?.key;
  open(asked ?? queue.nextWaiting());
  setInterval(() => queue.refresh().catch(showError), REFRESH_MS);
} catch (error) {
  $("cover").textContent = error.message;
}
