// The Markdown that models write, as elements. No HTML is ever parsed, and no image is loaded.
// Each piece of text keeps its offset `at` in the reply, so that `paint(start, end)` can colour it by its tokens.
import { copyButton, make } from "./dom.js";

const DEEPEST = 8;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, so that a reply full of stray marks takes no quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /(?<![\w*])(?<pair>\*\*|__)(?<strong>\S.{0,999}?)(?<!\s)\k<pair>(?![*_])/,
    /(?<![\w*])(?<single>[*_])(?<em>[^\s*_].{0,999}?)(?<![\s*_])\k<single>(?![\w*])/,
    /~~(?<del>\S.{0,999}?)~~/,
    /!?\[(?<a>[^\]]{1,999})\]\((?<href>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
  ].map((part) => part.source).join("|"),
  "gd",
);

const cut = (piece, start, end) => ({ text: piece.text.slice(start, end), at: piece.at + start });
const isBlank = (line) => !line.text.trim();
const indentOf = (line) => line.text.search(/[^ ]|$/);
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line.text));

export function renderMarkdown(text, paint) {
  const lines = [...text.matchAll(/^.*/gm)].map((match) => ({ text: match[0], at: match.index }));
  return new Renderer(paint).blocks(lines, 0);
}

class Renderer {
  constructor(paint) {
    this.paint = paint;
  }

  // Each kind of block takes its lines off the front of `lines`, or returns nothing.
  blocks(lines, depth) {
    const elements = [];
    while (lines.length) {
      if (isBlank(lines[0])) {
        lines.shift();
        continue;
      }
      const nested = () => depth < DEEPEST && (this.quote(lines, depth + 1) || this.list(lines, depth + 1));
      elements.push(this.code(lines) || this.heading(lines) || this.rule(lines) || nested() || this.table(lines) || this.paragraph(lines));
    }
    return elements;
  }

  code(lines) {
    const match = FENCE.exec(lines[0].text);
    if (!match) return null;
    const [, indent, fence, language] = match;
    const closes = ({ text }) => text.trim().startsWith(fence) && !text.replaceAll(fence[0], "").trim();
    lines.shift();
    const body = takeWhile(lines, (line) => !closes(line)).map((line) => cut(line, Math.min(indent.length, indentOf(line))));
    lines.shift();
    const code = make("code", {}, joined(body.map((line) => this.plain(line))));
    const caption = make("figcaption", { className: "note" }, make("span", {}, language), copyButton(() => code.textContent));
    return make("figure", {}, caption, make("pre", {}, code));
  }

  heading(lines) {
    const match = HEADING.exec(lines[0].text);
    return match && make(`h${Math.min(6, match[1].length + 2)}`, {}, this.inline(cut(lines.shift(), match[0].length)));
  }

  rule(lines) {
    return RULE.test(lines[0].text) && lines.shift() && make("hr");
  }

  quote(lines, depth) {
    const inner = takeWhile(lines, (line) => QUOTE.test(line.text)).map((line) => cut(line, QUOTE.exec(line.text)[0].length));
    return inner.length && make("blockquote", {}, this.blocks(inner, depth));
  }

  list(lines, depth) {
    const first = ITEM.exec(lines[0].text);
    if (!first) return null;
    const list = first[2] ? make("ol", { start: Number(first[2]) }) : make("ul");
    for (let item = first; item && !item[2] === !first[2]; item = lines.length && ITEM.exec(lines[0].text)) {
      const width = item[0].length;
      const head = cut(lines.shift(), width);
      const rest = takeWhile(lines, (line) => isBlank(line) || indentOf(line) > item[1].length + 1);
      const inner = [head, ...rest.map((line) => cut(line, Math.min(width, indentOf(line))))];
      list.append(make("li", item[2] && item[2] !== first[2] ? { value: Number(item[2]) } : {}, this.blocks(inner, depth)));
    }
    return list;
  }

  table(lines) {
    if (!startsTable(lines[0], lines[1])) return null;
    const [head, , ...body] = takeWhile(lines, (line) => line.text.includes("|"));
    const row = (line, tag) => make("tr", {}, cellsOf(line).map((cell) => make(tag, {}, this.inline(cell))));
    return make("table", {}, row(head, "th"), body.map((line) => row(line, "td")));
  }

  paragraph(lines) {
    const goesOn = (line, next) => !isBlank(line) && !startsBlock(line) && !startsTable(line, next);
    const own = [lines.shift(), ...takeWhile(lines, goesOn)];
    return make("p", {}, joined(own.map((line) => this.inline(line))));
  }

  inline(piece, depth = 0) {
    const nodes = [];
    let done = 0;
    for (const match of depth < DEEPEST ? piece.text.matchAll(INLINE) : []) {
      const kind = ["escaped", "code", "strong", "em", "del", "a"].find((name) => match.groups[name] !== undefined);
      const inner = cut(piece, ...match.indices.groups[kind]);
      const link = kind === "a" ? { href: match.groups.href, title: match.groups.href, target: "_blank", rel: "noreferrer" } : {};
      const content = kind === "escaped" || kind === "code" ? this.plain(inner) : this.inline(inner, depth + 1);
      nodes.push(this.plain(cut(piece, done, match.index)), kind === "escaped" ? content : make(kind, link, content));
      done = match.index + match[0].length;
    }
    return [...nodes, this.plain(cut(piece, done))].flat();
  }

  plain(piece) {
    return this.paint(piece.at, piece.at + piece.text.length);
  }
}

function takeWhile(lines, holds) {
  const end = lines.findIndex((line, index) => !holds(line, lines[index + 1]));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function joined(lines) {
  return lines.flatMap((nodes, index) => (index ? ["\n", ...nodes] : nodes));
}

function startsTable(line, next) {
  return line.text.includes("|") && next !== undefined && TABLE_RULE.test(next.text);
}

function cellsOf(line) {
  const row = cut(line, indentOf(line), line.text.trimEnd().length);
  return [...row.text.matchAll(/(?:\\.|[^|])+/g)].map((match) => cut(row, match.index, match.index + match[0].length));
}
