// The list of earlier chats, which an empty chat shows.

import { byId, element } from "./dom.js";
import { served } from "./server.js";
import { deleteChats, listChats } from "./store.js";

const list = byId("earlier").querySelector("ul");
let listed = "";

/** A chat that was held under a key is listed only once the server has accepted that key. */
export async function showEarlier(open) {
  const chats = (await listChats()).filter(({ owner }) => served && (!owner || owner === served.owner));
  const signature = JSON.stringify(chats.map(({ id, time }) => [id, time]));
  if (signature === listed) return; // The focus stays where it is.
  listed = signature;
  const remove = (some) => deleteChats(some.map(({ id }) => id)).then(() => showEarlier(open));
  list.replaceChildren(...chats.map((chat) => row(chat, () => open(chat.id), () => remove([chat]))));
  byId("delete-all").onclick = () => confirm("Delete all the chats in this list?") && remove(chats);
  byId("earlier").hidden = !chats.length;
}

function row({ title, time }, open, remove) {
  const date = new Date(time).toLocaleDateString("en", { month: "short", day: "numeric" });
  const name = element("button", { onclick: open }, element("span", { dir: "auto" }, title), element("time", {}, date));
  const cross = { className: "quiet", ariaLabel: `Delete “${title}”`, title: "Delete", onclick: remove };
  return element("li", {}, name, element("button", cross, "×"));
}
