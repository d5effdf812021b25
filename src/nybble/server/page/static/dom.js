// Every element that a script adds is made here, from nodes and plain text. No string is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

let listener = () => {};

/** Whatever changes the draft or the settings calls `changed`, and the chat is then shown and saved. */
export const changed = () => listener();
export const onChange = (given) => (listener = given);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves text that is the same alone, so that it stays selected and is not read out again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** For an element that is seen only while it has something to say. */
export function say(node, text) {
  setText(node, text);
  node.hidden = !text;
}

/** Keeps the nodes that are already right, and with them the reader's selection, focus and scrolling. */
export function updateChildren(parent, wanted) {
  const [present, fresh] = [[...parent.childNodes], [...wanted]];
  for (const [index, node] of fresh.entries()) {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (old instanceof Text && node.data?.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(node.cloneNode())) updateChildren(old, node.childNodes);
    else old.replaceWith(node);
  }
  for (const surplus of present.slice(fresh.length)) surplus.remove();
}

export function figure(value, decimals = 0) {
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}
