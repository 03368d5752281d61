// Requests to the server. Their paths are relative, so each carries the token that the page's own path has.

/** Fetch from the API. A body is sent as JSON, unless it is a form. A refusal is thrown with the server's words. */
export async function request(path, body) {
  const options = body === undefined ? {} : { method: "POST", body };
  if (body && !(body instanceof FormData)) {
    Object.assign(options, { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
  }
  const reply = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server does not answer. Your edits stay on this page; try again once it runs.");
  });
  if (reply.ok) return reply;
  const { detail } = await reply.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server answered with the error ${reply.status}.`);
}

export const json = async (path, body) => (await request(path, body)).json();
export const bytes = async (path) => (await request(path)).arrayBuffer();

const KEPT_BYTES = 2 ** 28;

/** The slices of one scan. Each is fetched when it is first shown, and the latest are kept. */
export class Slices {
  #kept = new Map();
  #bytes = 0;

  constructor(ticket) {
    this.ticket = ticket;
  }

  /** The slice's intensities, with the first of its two axes varying fastest. */
  async get(channel, axis, index) {
    const query = `slice?channel=${channel}&axis=${axis}&index=${index}`;
    if (this.#kept.has(query)) return this.#kept.get(query);
    const slice = new Float32Array(await bytes(`${this.ticket}/${query}`));
    this.#kept.set(query, slice);
    this.#bytes += slice.byteLength;
    for (const [oldest, values] of this.#kept) {
      if (this.#bytes < KEPT_BYTES) break;
      this.#kept.delete(oldest);
      this.#bytes -= values.byteLength;
    }
    return slice;
  }
}
