// Markdown as DOM nodes. Nothing is parsed as HTML, so a model's text stays text, and an image is only a link.

const MAX_DEPTH = 8;
const FENCE = /^\s*(`{3,}|~{3,})/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^(-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^\s*\|[ :|-]+$/;
const SPAN = /`([^`]+)`|\*\*(\S.{0,999}?)\*\*|\*([^*\s][^*\n]*)\*|!?\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function spans(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(done, match.index));
    if (code) nodes.push(element("code", [code]));
    else if (strong) nodes.push(element("strong", spans(strong)));
    else if (emphasis) nodes.push(element("em", spans(emphasis)));
    else nodes.push(element("a", [label], { href, title: href, target: "_blank", rel: "noreferrer" }));
    done = match.index + whole.length;
  }
  return [...nodes, text.slice(done)];
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return element("tr", cells.map((cell) => element(tag, spans(cell.trim()))));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (holds) => {
    const start = at;
    while (at < lines.length && holds(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      nodes.push(element("pre", [takeWhile((next) => !next.trim().startsWith(match[1])).join("\n")]));
      at++;
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${match[1].length}`, spans(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      at++;
      const [tag, width] = [match[1] ? "OL" : "UL", match[0].length];
      const indent = new RegExp(`^ {1,${width}}`);
      const rest = takeWhile((next) => !next || next.startsWith("  ")).map((next) => next.replace(indent, ""));
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, [], match[1] ? { start: match[1] } : {}));
      nodes.at(-1).append(element("li", blocks([line.slice(width), ...rest], depth + 1)));
    } else if (startsTable()) {
      at += 2;
      const body = takeWhile((next) => next.includes("|")).map((next) => row(next, "td"));
      nodes.push(element("table", [row(line, "th"), ...body]));
    } else {
      const text = takeWhile((next) => next.trim() && !startsBlock(next) && !startsTable());
      nodes.push(element("p", spans(text.join("\n"))));
    }
  }
  return nodes;
}
