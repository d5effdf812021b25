// Follows the end of the conversation for as long as the reader stays there.

import { byId } from "./dom.js";

const NEAR_PIXELS = 40;
const UPWARD_KEYS = ["ArrowUp", "PageUp", "Home"];

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function follow(wanted = true) {
  const isEmpty = !byId("transcript").hasChildNodes(); // The list of earlier chats is read from its top.
  isFollowing = wanted;
  if (isFollowing && !isEmpty) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-latest").hidden = isFollowing || isEmpty || distanceToEnd() < NEAR_PIXELS;
}

scroller.onscroll = () => {
  const moved = scroller.scrollTop - lastTop;
  if (moved > 0) follow(isFollowing || distanceToEnd() < NEAR_PIXELS);
  if (moved < 0) follow(isFollowing && distanceToEnd() < 2); // Text that shrinks moves the view, but not off the end.
};

// A smooth scroll starts so gently that the next token would undo it, so these let go at once.
const letGoIf = (isUpward) => isUpward && scroller.scrollTop > 0 && follow(false);
scroller.addEventListener("keydown", (event) => letGoIf(UPWARD_KEYS.includes(event.key)));
scroller.addEventListener("wheel", (event) => letGoIf(event.deltaY < 0), { passive: true });

byId("to-latest").onclick = () => {
  follow();
  scroller.focus();
};

const sizes = new ResizeObserver(() => follow(isFollowing));
sizes.observe(scroller);
sizes.observe(byId("transcript"));
