// Requests to the server, with its key. Each error's message is fit to show.

import { byId } from "./dom.js";
import { memory } from "./memory.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN_OFF = "The connection to the server broke off.";
const STATUS_TIMEOUT_MS = 15_000; // A connection may have died without a word, and a new one may work.

const keyMemory = memory("sessionStorage", "key");
let key = keyMemory.recall() ?? "";
let asking = null; // All requests that are refused meanwhile wait for the one answer.

/** The last answer to `readStatus`, or null. Its `owner` stands for the key that was accepted, and is 0 for none. */
export let served = null;

/** When the server last took a request, or asked for a key. */
export let answeredAt = 0;

/** `status` is HTTP's, or 0 if the connection failed. `field` is the part of the request that the server blames. */
export class ServerError extends Error {
  constructor(message, status = 0, field = null) {
    super(message);
    Object.assign(this, { status, field });
  }
}

export async function readStatus() {
  const offered = key;
  const response = await request("status", { cache: "no-store", signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  const status = await response.json().catch(() => Promise.reject(new ServerError(UNREACHABLE)));
  return (served = { ...status, owner: status.has_keys ? checksum(offered) : 0 });
}

export async function countTokens(messages) {
  return (await (await post("tokenize", { messages })).json()).count;
}

/** Yields the chunks of a reply, in lists of those that arrived together. */
export async function* streamChat(body, signal) {
  const response = await post("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(BROKEN_OFF);
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    const data = events.filter((event) => event.startsWith("data: ")).map((event) => event.slice("data: ".length));
    const chunks = data.filter((each) => each !== "[DONE]").map((each) => JSON.parse(each));
    yield chunks.filter((chunk) => !chunk.error);
    const failure = chunks.find((chunk) => chunk.error)?.error;
    if (failure) throw new ServerError(failure.message, failure.code ?? 500);
    if (data.includes("[DONE]")) return;
  }
}

export function askForKey() {
  return (asking ??= promptForKey().finally(() => (asking = null)));
}

async function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  for (;;) {
    try {
      return await request(path, options);
    } catch (error) {
      if (error.status !== 401) throw error;
      await askForKey();
    }
  }
}

async function request(path, options) {
  const offered = key;
  // A header holds bytes. This one leaves `Authorization` to a proxy's own login.
  const headers = { ...options.headers, "x-api-key": String.fromCharCode(...new TextEncoder().encode(offered)) };
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(new ServerError(UNREACHABLE)));
  if (response.ok || response.status === 401) answeredAt = performance.now();
  if (response.ok) return response;
  if (response.status === 401 && offered !== key) return request(path, options); // The new key has not been refused.
  const refusal = (await response.json().catch(() => null))?.error; // A proxy's is not JSON.
  const message = refusal?.message ?? `The server, or a proxy, answered with status ${response.status}.`;
  throw new ServerError(message, response.status, refusal?.param);
}

async function promptForKey() {
  const [prompt, field] = [byId("key-prompt"), byId("key")];
  byId("key-refused").hidden = !key;
  field.oninput = () => (byId("key-refused").hidden = true);
  prompt.showModal();
  await new Promise((resolve) => (prompt.onclose = resolve));
  [key, field.value] = [field.value.trim(), ""];
  keyMemory.keep(key);
}

/** FNV-1a, cut to 16 bits. That tells one user's key from another's, and is too little to give a key away. */
function checksum(text) {
  const hash = new TextEncoder().encode(text).reduce((sum, byte) => Math.imul(sum ^ byte, 0x01000193), 0x811c9dc5);
  return 1 + ((hash ^ (hash >>> 16)) & 0xffff);
}
