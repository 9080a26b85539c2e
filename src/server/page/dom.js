// Small helpers. Whatever the page shows is built from elements and text nodes, never from markup.

export const byId = (id) => document.getElementById(id);

// A child that is a string becomes a text node.
export function element(tag, className, children = []) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) made.append(child);
  return made;
}

// Leaves equal text alone, so that a selection survives and a screen reader does not repeat itself.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setTextOrHide(node, text) {
  setText(node, text ?? "");
  node.hidden = !text;
}

export const count = (number) => number.toLocaleString("en-US");

// Browsers offer the clipboard only to localhost and HTTPS. Elsewhere, a selection can still be copied.
export async function copy(button, text) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    const field = element("textarea", "offscreen", [text]);
    document.body.append(field);
    field.select();
    copied = document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// What outlasts a reload, and ends with the tab. Storage may be full or forbidden; the page works without.
// Returns whether the value was kept.
export function remember(name, value) {
  try {
    sessionStorage.removeItem(name);
    sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(name)) ?? fallback;
  } catch {
    return fallback;
  }
}
