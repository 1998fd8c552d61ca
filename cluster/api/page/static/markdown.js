// The Markdown that models commonly write. HTML, links and images are left as text, so a reply can load nothing.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^(#{1,6}) +(.*)/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const QUOTE = /^> ?/;
const RULE = /^([-*_])\1{2,} *$/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// A star inside a word, as in 2*3*4 or a**b, is no emphasis.
const SPAN = /``(.{1,500}?)``|`([^`\n]+)`|(?<![\w*])\*\*(?=\S)(.{1,500}?)(?<=\S)\*\*(?!\*)|(?<![\w*])\*([^\s*][^*\n]*)(?<=\S)\*(?![\w*])/g;
const MAX_DEPTH = 8; // Of lists and quotes. Deeper ones stay text.

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

/** Each kind of block takes its own lines from the start of `lines`. */
function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((kindAt(lines, depth) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

function kindAt([line, next = ""], depth) {
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (line.includes("|") && TABLE_RULE.test(next)) return table;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  return null;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines, depth) {
  const own = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !kindAt(lines, depth))];
  return element("p", { dir: "auto" }, spans(own.join("\n")));
}

/** A block with no closing fence runs to the end, as it does while it streams. */
function code(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.shift());
  const closing = new RegExp(`^\\s{0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const own = takeWhile(lines, (line) => !closing.test(line)).map((line) => dedent(line, indent.length));
  lines.shift();
  const caption = element("figcaption", {}, element("span", {}, language), element("button", { class: "copy" }, "Copy"));
  return element("figure", {}, caption, element("pre", { tabindex: 0 }, element("code", {}, own.join("\n"))));
}

function heading(lines) {
  const [, marks, text] = HEADING.exec(lines.shift());
  return element(`h${Math.min(marks.length + 2, 6)}`, { dir: "auto" }, spans(text));
}

function rule(lines) {
  lines.shift();
  return element("hr", {});
}

function quote(lines, depth) {
  const own = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(own, depth + 1));
}

function list(lines, depth) {
  const isNumbered = Boolean(ITEM.exec(lines[0])[2]);
  const items = [];
  for (let match; (match = ITEM.exec(lines[0] ?? "")) && Boolean(match[2]) === isNumbered; ) {
    const [marker, indent, number] = match;
    const first = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    const own = [first, ...rest.map((line) => dedent(line, marker.length))];
    items.push(element("li", number ? { value: number } : {}, blocks(own, depth + 1)));
  }
  return element(isNumbered ? "ol" : "ul", {}, items);
}

function table(lines) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim().replaceAll("\\|", "|")))));
  };
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes("|")).map((line) => row("td", line));
  return element("table", {}, row("th", head), body);
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, doubleTicked, ticked, strong, emphasized] = match;
    nodes.push(text.slice(end, match.index));
    if (strong || emphasized) nodes.push(element(strong ? "strong" : "em", {}, spans(strong ?? emphasized)));
    else nodes.push(element("code", {}, doubleTicked ?? ticked));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}
