// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, so nothing in it
// can be markup. Images become links, since loading one would tell another site about the answer.

const MAX_DEPTH = 12;
const FENCE = /^ {0,3}(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])( ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// An escape, code, a link, bold, italics, or struck-out text. Lengths are bounded to keep it quick.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /!?\[(?<label>[^\[\]]{0,500})\]\((?<address>[^\s()]{1,2000})\)/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*(?!\*)/,
    /\*(?<em>[^\s*][^*]{0,2000})(?<=\S)\*/,
    /\b_(?<underscored>[^\s_][^_]{0,2000})_\b/,
    /~~(?<del>[^~]{1,2000})~~/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), span(match, depth + 1));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span(match, depth) {
  const { escaped, code, label, address, strong, em, underscored, del } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (strong) return element("strong", {}, inline(strong, depth));
  if (del) return element("del", {}, inline(del, depth));
  if (!address) return element("em", {}, inline(em ?? underscored, depth));
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return match[0];
  const link = { href: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", link, inline(label || address, depth));
}

function cells(tag, line) {
  const texts = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, texts.map((text) => element(tag, {}, inline(text.trim(), 0))));
}

class Blocks {
  constructor(lines, depth) {
    this.lines = lines;
    this.depth = depth;
    this.at = 0;
  }

  all() {
    if (this.depth > MAX_DEPTH) return [element("p", {}, [this.lines.join("\n")])];
    const nodes = [];
    for (this.skipBlanks(); this.at < this.lines.length; this.skipBlanks()) nodes.push(this.next());
    return nodes;
  }

  takeWhile(test) {
    const first = this.at;
    while (this.at < this.lines.length && test(this.lines[this.at])) this.at++;
    return this.lines.slice(first, this.at);
  }

  skipBlanks() {
    this.takeWhile((line) => !line.trim());
  }

  nested(tag, lines) {
    return element(tag, {}, new Blocks(lines, this.depth + 1).all());
  }

  atTable() {
    return this.lines[this.at].includes("|") && TABLE_RULE.test(this.lines[this.at + 1] ?? "");
  }

  next() {
    const line = this.lines[this.at];
    if (QUOTE.test(line)) {
      const quoted = this.takeWhile((one) => QUOTE.test(one));
      return this.nested("blockquote", quoted.map((one) => one.replace(QUOTE, "")));
    }
    if (ITEM.test(line) && !RULE.test(line)) return this.list();
    if (this.atTable()) {
      this.at += 2;
      const rows = this.takeWhile((one) => one.includes("|")).map((one) => cells("td", one));
      return element("table", { tabIndex: 0 }, [cells("th", line), ...rows]);
    }
    this.at++;
    if (RULE.test(line)) return element("hr", {});
    const [, marks, title] = HEADING.exec(line) ?? [];
    if (marks) return element(`h${Math.min(marks.length + 1, 6)}`, {}, inline(title, 0));
    const [, fence] = FENCE.exec(line) ?? [];
    if (fence) {
      const code = this.takeWhile((one) => !(one.trim().startsWith(fence) && /^[`~\s]+$/.test(one)));
      this.at++;
      return element("pre", { tabIndex: 0 }, [element("code", {}, [code.join("\n")])]);
    }
    const starts = [FENCE, HEADING, RULE, QUOTE, ITEM];
    const more = this.takeWhile(
      (one) => one.trim() && !starts.some((start) => start.test(one)) && !this.atTable(),
    );
    return element("p", {}, inline([line, ...more].join("\n"), 0));
  }

  // An item goes on over blank lines, and over lines that are indented further than its mark.
  list() {
    const [, indent, first] = ITEM.exec(this.lines[this.at]);
    const isNumber = (mark) => /\d/.test(mark);
    const list = isNumber(first) ? element("ol", { start: parseInt(first, 10) }) : element("ul", {});
    for (let item; (item = ITEM.exec(this.lines[this.at] ?? "")); ) {
      if (isNumber(item[2]) !== isNumber(first)) break;
      const head = this.lines[this.at++].slice(item[0].length);
      const rest = this.takeWhile((one) => !one.trim() || one.search(/\S/) > indent.length);
      const outdented = rest.map((one) => one.slice(Math.min(item[0].length, one.search(/\S|$/))));
      list.append(this.nested("li", [head, ...outdented]));
    }
    return list;
  }
}

export function renderMarkdown(text) {
  return element("div", {}, new Blocks(text.split(/\r?\n/), 0).all());
}
