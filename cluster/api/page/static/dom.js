// Building elements. A string always becomes a text node, so nothing from a model or a server is parsed as HTML.

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });

export function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const child of children.flat()) if (child) node.append(child);
  // These come last, since with dir="auto" each new child would have the text scanned again.
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Makes a node's children equal to these, with the fewest changes, so that focus, selection and scrolling survive. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Text && child instanceof Text && child.data.startsWith(old.data)) {
      old.appendData(child.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(child.cloneNode())) update(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** A screen reader announces a live region whenever its text is set, so this sets it only when it changes. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
