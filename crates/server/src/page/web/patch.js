// Brings rendered HTML into the page by changing as little as it can, so that selections, focus and scrolling hold.
//
// The server escapes what a model writes. As a second guard the HTML is parsed where nothing runs or loads, and only the
// elements and attributes that the renderer makes are copied from there.

import { copyButton } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const ELEMENTS = /^(a|b|blockquote|br|code|del|div|em|h[2-6]|hr|i|li|ol|p|pre|s|span|strong|table|tbody|td|th|thead|tr|u|ul)$/;
const MATH_ELEMENTS = /^m[a-z]+$/;
const ATTRIBUTES = /^(class|data-language|start|style|title)$/;
const UNSAFE_MATH_ATTRIBUTES = /^(on.*|.*href|id|autofocus)$/;
const LINKS = /^(https?|mailto):/i;

export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return [...template.content.childNodes].map(copyOf);
}

function copyOf(node) {
  const isMath = node.namespaceURI === MATHML;
  const isKnown = node instanceof Element && (isMath ? MATH_ELEMENTS : ELEMENTS).test(node.localName);
  if (!isKnown) return new Text(node.textContent);
  const copy = document.createElementNS(node.namespaceURI, node.localName);
  for (const { name, value } of node.attributes) {
    if (isMath ? !UNSAFE_MATH_ATTRIBUTES.test(name) : ATTRIBUTES.test(name)) copy.setAttribute(name, value);
  }
  if (node.localName === "a" && LINKS.test(node.getAttribute("href"))) {
    Object.assign(copy, { href: node.getAttribute("href"), target: "_blank", rel: "noreferrer" });
  }
  for (const child of node.childNodes) copy.append(copyOf(child));
  if (copy.matches("div.code")) copy.append(copyButton("Copy code", () => copy.querySelector("code").textContent));
  return copy;
}

// Makes `nodes` the children of `parent`. A block in which that would disturb the selection is left as it is, and then
// the result is false.
export function patch(parent, nodes) {
  const selection = getSelection();
  const isSelected = (node) => !selection.isCollapsed && selection.containsNode(node, true);
  return patchChildren(parent, nodes, (old, wanted) => !isSelected(old) || onlyGrows(old, wanted));
}

function patchChildren(parent, nodes, mayChange = () => true) {
  const olds = [...parent.childNodes];
  let isComplete = true;
  olds.forEach((old, index) => {
    if (mayChange(old, nodes[index])) patchNode(old, nodes[index]);
    else isComplete = false;
  });
  for (const node of nodes.slice(olds.length)) parent.append(node);
  return isComplete;
}

function patchNode(old, wanted) {
  if (!wanted) old.remove();
  else if (!isAlike(old, wanted)) old.replaceWith(wanted);
  else if (old instanceof Text) setText(old, wanted.data);
  else if (!old.isEqualNode(wanted)) patchChildren(old, [...wanted.childNodes]);
}

function setText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function isAlike(old, wanted) {
  return old instanceof Text ? wanted instanceof Text : old.cloneNode().isEqualNode(wanted.cloneNode());
}

function onlyGrows(old, wanted) {
  if (!wanted || !isAlike(old, wanted)) return false;
  if (old instanceof Text) return wanted.data.startsWith(old.data);
  return [...old.childNodes].every((child, index) => onlyGrows(child, wanted.childNodes[index]));
}
