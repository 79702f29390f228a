// The blocks of Markdown. Each reader takes the lines and the index of one. If its kind of block starts there, it
// returns a function that builds the block and gives the index after it.

const MAX_COLUMNS = 64;
const QUOTE_MARK = /^ {0,3}> ?/;
const ITEM_MARK = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, most) => line.slice(Math.min(most, indentOf(line)));

// Returns the index of the first line from `start` on that does not belong to a block.
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

function readCode(lines, start) {
  const [, indent, fence, info] = lines[start].match(/^( *)(`{3,}|~{3,})(.*)/s) ?? [];
  if (!fence || info.includes("`")) return null;
  return () => {
    const isClosing = (line) => line.startsWith(fence) && /^(`+|~+)$/.test(line);
    const end = endOf(lines, start + 1, (line) => !isClosing(line.trim()));
    const code = lines.slice(start + 1, end).map((line) => unindent(line, indent.length)).join("\n");
    const block = element("div", "code");
    const bar = add(block, "div", "bar");
    add(bar, "span", "", info.trim().slice(0, 40));
    // Browsers offer the clipboard only over HTTPS and on the loopback address.
    const copy = Object.assign(add(bar, "button", "", "Copy"), { hidden: !navigator.clipboard });
    copy.onclick = () => navigator.clipboard.writeText(code).then(() => setText(copy, "Copied"));
    add(add(block, "pre"), "code", "", code);
    return [block, end + 1];
  };
}

function readHeading(lines, start) {
  const [, level, text] = lines[start].match(/^ {0,3}(#{1,6}) (.*)/s) ?? [];
  // The page's own title is its only heading of the first level.
  return level && (() => [addInline(element(`h${Math.min(level.length + 1, 6)}`), text.trim()), start + 1]);
}

function readRule(lines, start) {
  return /^(-{3,}|\*{3,}|_{3,})$/.test(lines[start].replaceAll(" ", "")) && (() => [element("hr"), start + 1]);
}

function readQuote(lines, start, depth) {
  if (depth >= MAX_NESTING || !QUOTE_MARK.test(lines[start])) return null;
  return () => {
    const end = endOf(lines, start, (line) => QUOTE_MARK.test(line));
    const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE_MARK, ""));
    return [addBlocks(element("blockquote"), quoted, depth + 1), end];
  };
}

function readList(lines, start, depth) {
  const first = depth < MAX_NESTING && lines[start].match(ITEM_MARK);
  if (!first) return null;
  return () => {
    const list = first[2] ? Object.assign(element("ol"), { start: Number(first[2]) }) : element("ul");
    let next = start;
    for (let item; (item = lines[next]?.match(ITEM_MARK)) && !item[2] === !first[2] && !readRule(lines, next); ) {
      const [mark, indent] = item;
      // Models indent by two spaces even under a wider mark.
      const end = endOf(lines, next + 1, (line) => isBlank(line) || indentOf(line) >= indent.length + 2);
      const rest = lines.slice(next + 1, end).map((line) => unindent(line, mark.length));
      addBlocks(add(list, "li"), [lines[next].slice(mark.length), ...rest], depth + 1);
      next = end;
    }
    return [list, next];
  };
}

// What lies beyond the last of the columns stays in that one, so that no text is lost.
function cellsOf(line, columns) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const kept = cells.length > columns ? [...cells.slice(0, columns - 1), cells.slice(columns - 1).join("|")] : cells;
  return kept.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function readTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const rulers = cellsOf(lines[start + 1], MAX_COLUMNS);
  if (!rulers.every((ruler) => /^:?-+:?$/.test(ruler))) return null;
  return () => {
    const end = endOf(lines, start + 2, (line) => line.includes("|"));
    const block = element("div", "table");
    const table = add(block, "table");
    [lines[start], ...lines.slice(start + 2, end)].forEach((line, index) => {
      const row = add(table, "tr");
      cellsOf(line, rulers.length).forEach((text, column) => {
        const ruler = rulers[column];
        const alignment = ruler.endsWith(":") ? (ruler.startsWith(":") ? "center" : "right") : "";
        addInline(add(row, index ? "td" : "th", alignment), text);
      });
    });
    return [block, end];
  };
}

function findBlock(lines, start, depth) {
  const readers = [readCode, readHeading, readRule, readQuote, readList, readTable];
  return readers.reduce((found, read) => found || read(lines, start, depth), null);
}

function buildParagraph(lines, start, depth) {
  const end = endOf(lines, start + 1, (line, index) => !isBlank(line) && !findBlock(lines, index, depth));
  return [addInline(element("p"), lines.slice(start, end).join("\n")), end];
}

// Yields each block's node, with the index of its first line.
function* blocksOf(lines, depth) {
  for (let start = endOf(lines, 0, isBlank); start < lines.length; ) {
    const build = findBlock(lines, start, depth);
    const [node, end] = build ? build() : buildParagraph(lines, start, depth);
    yield { node, start };
    start = endOf(lines, end, isBlank);
  }
}

function addBlocks(parent, lines, depth) {
  for (const { node } of blocksOf(lines, depth)) parent.append(node);
  return parent;
}

// Shows a text that arrives in pieces. What comes later can change only the last two blocks, so the others are kept.
class MarkdownView {
  #unsettledText = "";
  #unsettledNodes = [];

  constructor(parent) {
    this.parent = parent;
  }

  append(text) {
    const lines = (this.#unsettledText + text).split(/\r?\n/);
    const blocks = [...blocksOf(lines, 0)];
    for (const node of this.#unsettledNodes) node.remove();
    for (const { node } of blocks) this.parent.append(node);
    const unsettled = blocks.slice(-2);
    this.#unsettledNodes = unsettled.map(({ node }) => node);
    this.#unsettledText = lines.slice(unsettled[0]?.start).join("\n");
  }
}
