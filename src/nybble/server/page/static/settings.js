// The model, the system prompt and the sampling settings. The form's fields have the API's names.
// A chat keeps what was set or used in it. Its other fields follow the latest value that was set in any tab.

import { byId, changed, updateChildren } from "./dom.js";
import { memory } from "./memory.js";
import { served } from "./server.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = form.elements;
const numbers = [...form.querySelectorAll("input")];
const allFields = [fields.model, fields.system, ...numbers];
const shared = memory("localStorage", "settings");

/** The values that belong to the open chat. */
export let own = {};
/** Whether the last change will outlast the tab. */
export let areKept = true;

export function use(values) {
  own = values;
  show();
}

/** From here on, no other tab changes this chat's model, or a setting that it has used. */
export function pin() {
  const used = allFields.filter((field) => field.value || field === fields.model);
  own = { ...own, ...Object.fromEntries(used.map((field) => [field.name, field.value])) };
}

export const modelInUse = () => fields.model.value || (served?.model.name ?? "");

export const isMissing = (name) => Boolean(served) && ![served.model.name, ...served.adapters].includes(name);

export function show() {
  const values = { ...shared.recall(), ...own };
  const adapters = [...new Set([...(served?.adapters ?? []), values.model].filter(Boolean))];
  const option = (name) => new Option(isMissing(name) ? `${name} (not on this server)` : name, name);
  updateChildren(fields.model, [new Option(served?.model.name ?? "The base model", ""), ...adapters.map(option)]);
  if (adapters.length || !dialog.open) fields.model.parentElement.hidden = !adapters.length; // Not while in use.
  for (const field of allFields) {
    if (field.value !== (values[field.name] ?? "")) field.value = values[field.name] ?? "";
  }
  for (const field of numbers) field.placeholder = served?.model.defaults[field.name] ?? field.dataset.default;
  fields.max_tokens.max = served?.model.context_length ?? "";
  // Settings outlast the chat that they were made for, and must not act unseen.
  byId("show-settings").classList.toggle("in-use", allFields.some((field) => field.value));
}

/** If a setting is out of range, shows it and returns false. */
export function check() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

/** It names even the base model, so that a server that has come back with another one refuses it. */
export function requestFor(messages) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const sampling = numbers.filter((field) => field.value).map((field) => [field.name, field.valueAsNumber]);
  return { model: modelInUse(), messages: [...system, ...messages], ...Object.fromEntries(sampling) };
}

function set(values) {
  areKept = shared.keep({ ...shared.recall(), ...values });
  use({ ...own, ...values });
  changed();
}

form.oninput = ({ target }) => set({ [target.name]: target.value });
form.onreset = () => set(Object.fromEntries(allFields.map((field) => [field.name, ""])));
window.onstorage = () => {
  show();
  changed();
};
byId("show-settings").onclick = () => dialog.showModal();
dialog.onmousedown = (event) => event.target === dialog && event.detail < 2 && form.requestSubmit(); // The backdrop.

show();
