// The Markdown that replies use: code, headings, lists, quotes, tables, rules, bold and italics.
// Links, images and HTML stay as they were written, so a reply cannot make the browser fetch anything.
import { copy, element } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^(#{1,6}) +(.*)/s;
const RULE = /^(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// Spans have a longest length, so that marks that never close cannot take quadratic time.
const SPAN = new RegExp(
  [
    /``(?<wide>.{1,500}?)``|`(?<code>[^`\n]{1,500})`/,
    /\\(?<escaped>[*`|_#])/,
    /(?<![\w*])\*\*(?<strong>\S.{0,500}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?<em>[^\s*][^*\n]{0,500})(?<!\s)\*(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    const { wide, code, escaped, strong, em } = match.groups;
    nodes.push(text.slice(done, match.index));
    if (escaped) nodes.push(escaped);
    else if (strong || em) nodes.push(element(strong ? "strong" : "em", "", spans(strong ?? em, depth + 1)));
    else nodes.push(element("code", "", [wide ?? code]));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

// ---- Blocks. A reader returns nothing unless its kind starts at line `at`. Otherwise it returns the line
// after the block, and a function that builds it.

function skipWhile(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, most) => line.slice(Math.min(indentOf(line), most));
const nested = (lines, depth) => split(lines, depth + 1).map((block) => block.build());

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const last = skipWhile(lines, at + 1, (line) => !closing.test(line));
  const build = () => {
    const text = lines.slice(at + 1, last).map((line) => unindent(line, indent.length)).join("\n");
    const button = element("button", "quiet", ["Copy"]);
    button.onclick = () => copy(button, text);
    const caption = element("figcaption", "row", [element("span", "", [language]), button]);
    return element("figure", "", [caption, element("pre", "", [text])]);
  };
  return [last + 1, build];
}

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return [at + 1, () => element(`h${Math.min(marks.length + 2, 6)}`, "", spans(text))];
}

function readRule(lines, at) {
  if (RULE.test(lines[at])) return [at + 1, () => element("hr")];
}

function readQuote(lines, at, depth) {
  if (depth >= MAX_DEPTH || !QUOTE.test(lines[at])) return;
  const end = skipWhile(lines, at, (line) => QUOTE.test(line));
  const inside = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [end, () => element("blockquote", "", nested(inside(), depth))];
}

// Each item is a list of its own, which keeps its number, and is not built again as later ones arrive.
function readItem(lines, at, depth) {
  const [marker, number] = ITEM.exec(lines[at]) ?? [];
  if (depth >= MAX_DEPTH || !marker) return;
  const end = skipWhile(lines, at + 1, (line) => !line.trim() || indentOf(line) >= indentOf(marker) + 2);
  const build = () => {
    const rest = lines.slice(at + 1, end).map((line) => unindent(line, marker.length));
    const item = element("li", "", nested([lines[at].slice(marker.length), ...rest], depth));
    const list = element(number ? "ol" : "ul", "", [item]);
    if (number) list.start = Number(number);
    return list;
  };
  return [end, build];
}

function readTable(lines, at) {
  if (!lines[at].includes("|") || !TABLE_RULE.test(lines[at + 1] ?? "")) return;
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", "", cells.map((cell) => element(tag, "", spans(cell.trim()))));
  };
  const rows = () => [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return [end, () => element("table", "", rows())];
}

const READERS = [readCode, readHeading, readRule, readQuote, readItem, readTable];

function readParagraph(lines, at, depth) {
  const goesOn = (line, i) => line.trim() && !READERS.some((read) => read(lines, i, depth));
  const end = skipWhile(lines, at + 1, goesOn);
  return [end, () => Object.assign(element("p", "", spans(lines.slice(at, end).join("\n"))), { dir: "auto" })];
}

function readBlock(lines, at, depth) {
  for (const read of READERS) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
  return readParagraph(lines, at, depth);
}

function split(lines, depth) {
  const blocks = [];
  for (let at = 0; (at = skipWhile(lines, at, (line) => !line.trim())) < lines.length; ) {
    const [end, build] = readBlock(lines, at, depth);
    blocks.push({ source: lines.slice(at, end).join("\n"), build });
    at = end;
  }
  return blocks;
}

const sources = new WeakMap();

// Makes `parent` show `text`. As a reply grows, blocks that have not changed are left in place.
export function showMarkdown(parent, text) {
  const blocks = split(text.split(/\r?\n/), 0);
  const shown = [...parent.children];
  let kept = 0;
  while (kept < blocks.length && sources.get(shown[kept]) === blocks[kept].source) kept++;
  for (const stale of shown.slice(kept)) stale.remove();
  for (const block of blocks.slice(kept)) sources.set(parent.appendChild(block.build()), block.source);
}
