// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, so it cannot run as HTML.
// An unfinished fence is shown as code, which suits a reply that is still coming.

const MAX_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const SPAN = /(`+)(.+?)\1|\*\*(\S.*?)\*\*|\*([^\s*][^*]*)\*|~~(.+?)~~|\[([^\]]+)\]\((https?:\/\/[^\s)]+)\)|\\([\\`*_[\]#|])/;

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function spans(text) {
  const nodes = [];
  for (let found; (found = SPAN.exec(text)); text = text.slice(found.index + found[0].length)) {
    const [, , code, strong, emphasis, struck, label, href, escaped] = found;
    nodes.push(text.slice(0, found.index));
    if (code) nodes.push(element("code", code));
    else if (strong) nodes.push(element("strong", ...spans(strong)));
    else if (emphasis) nodes.push(element("em", ...spans(emphasis)));
    else if (struck) nodes.push(element("del", ...spans(struck)));
    else if (label) nodes.push(Object.assign(element("a", label), { href, target: "_blank", rel: "noreferrer" }));
    else nodes.push(escaped);
  }
  return [...nodes, text];
}

// Removes and returns the leading lines that pass the test.
function take(lines, test) {
  const end = lines.findIndex((line) => !test(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const indent = (line) => line.search(/\S|$/);
const outdent = (line, width) => line.slice(Math.min(width, indent(line)));

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else take(lines, (line) => !line.trim());
  }
  return nodes;
}

function block(lines, depth) {
  let found;
  if ((found = FENCE.exec(lines[0]))) {
    lines.shift();
    const code = take(lines, (line) => !line.trim().startsWith(found[2]));
    lines.shift();
    return element("pre", element("code", code.map((line) => outdent(line, found[1].length)).join("\n")));
  }
  if (HEADING.test(lines[0])) {
    const [, marks, title] = HEADING.exec(lines.shift());
    return element(`h${Math.min(marks.length + 1, 6)}`, ...spans(title));
  }
  if (RULE.test(lines[0])) {
    lines.shift();
    return element("hr");
  }
  if (QUOTE.test(lines[0])) {
    const quoted = take(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", ...blocks(quoted, depth + 1));
  }
  if (ITEM.test(lines[0])) return list(lines, depth);
  if (lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "")) return table(lines);
  const continues = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  return element("p", ...spans([lines.shift(), ...take(lines, continues)].join("\n")));
}

function list(lines, depth) {
  const [, margin, number] = ITEM.exec(lines[0]);
  const node = number ? Object.assign(element("ol"), { start: number }) : element("ul");
  for (let found; (found = ITEM.exec(lines[0] ?? "")) && !found[2] === !number; ) {
    const first = lines.shift().slice(found[0].length);
    const rest = take(lines, (line) => !line.trim() || indent(line) > margin.length);
    node.append(element("li", ...blocks([first, ...rest.map((line) => outdent(line, found[0].length))], depth + 1)));
  }
  return node;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", ...cells(line).map((cell) => element(tag, ...spans(cell.trim()))));
  const [head] = lines.splice(0, 2);
  return element("table", row(head, "th"), ...take(lines, (line) => line.includes("|")).map((line) => row(line, "td")));
}
