// Switches between the two views, and keeps both up to date with the server.

import * as chat from "./chat.js";
import { byId, changed, say } from "./dom.js";
import { askForKey, readStatus } from "./server.js";
import { forgetLoad, showStatus } from "./status.js";

const POLL_SECONDS = { chat: 5, status: 1 };
const PATIENCE_SECONDS = 2.5;
const DOUBLE_PRESS_MS = 500;
const SILENT = "The server is not answering. It may be suspended or overloaded, or the network may be down.";

let view;
let wake = () => {};
let lastClicked = null;
let stoppedAt = -Infinity; // When Enter last pressed Stop, unless something has been typed since.

function showView(name) {
  view = name;
  for (const each of Object.keys(POLL_SECONDS)) {
    byId(each).hidden = each !== name;
    byId(`show-${each}`).ariaCurrent = each === name;
  }
  history.replaceState(null, "", location.pathname + (name === "status" ? "#status" : ""));
  wake();
}

async function refresh() {
  const watchdog = setTimeout(showTrouble, 1000 * PATIENCE_SECONDS, SILENT);
  try {
    const status = await readStatus().finally(() => clearTimeout(watchdog));
    document.title = `${status.model.name} · Nybble`;
    chat.showServer();
    showStatus(status);
    say(byId("trouble"), status.trouble ?? "");
  } catch (error) {
    if (error.status !== 401) return showTrouble(error.message);
    showTrouble("");
    changed();
    await askForKey();
    await refresh();
  }
}

function showTrouble(text) {
  forgetLoad();
  say(byId("trouble"), text);
}

/** A button may give its place or the focus to another, as Stop does to Send. One gesture must not work both. */
function ignoreRepeat(event) {
  const button = event.target.closest("button");
  const isEnter = event.key === "Enter" && !event.shiftKey && event.target.name !== "system";
  const isEnterAgain = isEnter && (event.repeat || event.timeStamp < stoppedAt + DOUBLE_PRESS_MS);
  if (isEnter && button === byId("stop")) stoppedAt = event.timeStamp;
  if (event.detail === 1) lastClicked = button;
  if (!isEnterAgain && !(event.detail > 1 && button && button !== lastClicked)) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["click", "keydown"]) document.body.addEventListener(type, ignoreRepeat, { capture: true });
document.body.oninput = () => (stoppedAt = -Infinity);
byId("show-chat").onclick = () => showView("chat");
byId("show-status").onclick = () => showView("status");
byId("new-chat").onclick = () => {
  showView("chat");
  chat.startOver();
};
window.onhashchange = () => showView(location.hash === "#status" ? "status" : "chat");
document.onvisibilitychange = () => {
  forgetLoad(); // Nothing is read while the tab is hidden.
  wake();
};

window.onhashchange();
forgetLoad();
for (;;) {
  await refresh();
  await new Promise((resolve) => {
    wake = resolve;
    if (!document.hidden) setTimeout(resolve, 1000 * POLL_SECONDS[view]);
  });
}
