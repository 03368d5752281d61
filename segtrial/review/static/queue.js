// The list of cases: those that wait, the least trusted first, then the failed and the decided.

import { $, element } from "./dom.js";
import { json } from "./requests.js";

const RANKS = { waiting: 0, failed: 1 };

export class Queue {
  cases = [];
  #current = null;
  /** Each case's button, with the values that it shows. */
  #buttons = new Map();

  constructor(onChoose) {
    this.onChoose = onChoose;
    $("search").oninput = $("filter").onchange = () => this.#show();
    $("show-queue").onclick = () => $("queue").classList.toggle("open");
  }

  async refresh() {
    const { folder, reviewer, schedule, cases } = await json("cases");
    Object.assign(this, { schedule, reviewer, cases });
    $("folder").textContent = schedule?.model ?? folder;
    document.title = `${$("folder").textContent}: segtrial review`;
    this.#show();
  }

  /** Take over what the server has just said of one case. */
  update({ key, state, use }) {
    Object.assign(this.cases.find((row) => row.key === key) ?? {}, { state, use });
    this.#show();
  }

  select(key) {
    this.#current = key;
    this.#show();
    this.#buttons.get(key)?.button.scrollIntoView({ block: "nearest" });
    $("queue").classList.remove("open");
  }

  /** The case that is listed so many places after the selected one. */
  beside(step) {
    const rows = this.#listed();
    return rows[rows.findIndex((row) => row.key === this.#current) + step]?.key;
  }

  /** The next waiting case after this one in the order of trust, or else the first. */
  nextWaiting(key) {
    const place = this.cases.findIndex((row) => row.key === key);
    const listed = new Set(this.#listed());
    const others = [...this.cases.slice(place + 1), ...this.cases.slice(0, Math.max(place, 0))];
    return others.find((row) => row.state === "waiting" && listed.has(row))?.key;
  }

  #listed() {
    const [words, filter] = [$("search").value.trim().toLowerCase(), $("filter").value];
    const fits = (row) => !filter || row.state === filter || (filter === "flagged" && row.flags.length);
    const rows = this.cases.filter((row) => fits(row) && row.case.toLowerCase().includes(words));
    return rows.sort((one, other) => (RANKS[one.state] ?? 2) - (RANKS[other.state] ?? 2));
  }

  #show() {
    const count = (state) => this.cases.filter((row) => row.state === state).length;
    const failed = count("failed") ? `, ${count("failed")} failed` : "";
    $("progress").textContent = `${count("waiting")} of ${this.cases.length - count("failed")} waiting${failed}`;
    const buttons = this.#listed().map((row) => this.#button(row));
    const shown = $("cases").children;
    if (buttons.length !== shown.length || buttons.some((button, index) => button !== shown[index])) {
      $("cases").replaceChildren(...buttons);
    }
  }

  #button(row) {
    const values = JSON.stringify(row);
    if (this.#buttons.get(row.key)?.values !== values) {
      const remarks = [row.confidence?.toFixed(2), ...row.flags, row.use].filter(Boolean).join(" · ");
      const button = element(
        "button",
        { title: [row.case, remarks, row.model].filter(Boolean).join("\n"), onclick: () => this.onChoose(row.key) },
        element("span", {}, row.case),
        element("span", { className: `badge ${row.state}` }, row.state),
        element("small", { className: row.flags.length ? "flagged" : "" }, remarks),
      );
      this.#buttons.set(row.key, { values, button });
    }
    const { button } = this.#buttons.get(row.key);
    button.ariaCurrent = row.key === this.#current;
    return button;
  }
}
