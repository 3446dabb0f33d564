// Helpers for building the page. Strings only ever become text nodes.

export const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

const SVG = "http://www.w3.org/2000/svg";
const COPIED_MS = 1500;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS(SVG, tag));
  use.setAttribute("href", `#${name}-icon`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", className: "icon", title: label, ariaLabel: label, onclick }, icon(name));
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(getText()))) return notify("The browser did not allow copying. Select the text instead.");
    announce("Copied.");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), COPIED_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that comes from another machine without TLS has no `navigator.clipboard`.
    const focused = document.activeElement;
    const field = element("textarea", { className: "unseen", value: text, readOnly: true });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused?.focus();
    return isCopied;
  }
}

// Shows a line above the message box.
export function notify(text) {
  page.notice.textContent = text;
}

// Says something to a screen reader only.
export function announce(text) {
  page.announcement.textContent = text;
}

export function plural(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function hasTouchKeyboard() {
  return matchMedia("(pointer: coarse)").matches;
}

// Makes a text area grow with its text, and Enter submit its form.
export function behaveAsMessageBox(field) {
  field.addEventListener("input", () => fitHeight(field));
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before it sends the Enter that did so, and then only the key code tells.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export function fitHeight(field) {
  if (CSS.supports("field-sizing", "content")) return;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
}
