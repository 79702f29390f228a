// The Markdown within a block: emphasis, code spans and links. One pass pairs the marks, and a second builds the nodes,
// so the time is linear in the text. HTML stays text, and an image becomes a link that nothing loads.

// Marks that are nested deeper than this have no effect, since browsers lay out deep trees slowly.
const MAX_NESTING = 12;
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const INLINE_MARK = [
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`+)/,
  /(?<run>\*+|_+|~+)/,
  /(?<bracket>!?\[)/,
  /\](?:\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\))?/,
  /(?<address>https?:\/\/(?:[^\s<>()[\]`*"]|\([^\s()]{0,200}\)){1,2000})(?<![.,;:!?'_~])/,
].map((pattern) => pattern.source).join("|");

// Returns nothing for a target that is relative, or that could run or open anything but a web page or a mail.
function safeLink(target) {
  const url = URL.canParse(target) && new URL(target);
  if (!url || !LINK_PROTOCOLS.includes(url.protocol)) return null;
  return Object.assign(element("a"), { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" });
}

// Returns a function that finds the next run of so many backticks. Its calls must move forward through the text.
function backtickFinder(text) {
  const starts = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!starts.has(run.length)) starts.set(run.length, []);
    starts.get(run.length).push(index);
  }
  return (length, from) => {
    const later = starts.get(length) ?? [];
    while (later.at(-1) < from) later.pop();
    return later.at(-1);
  };
}

// Holds the pieces whose marks still wait for a partner, by their character.
class Openers {
  stacks = { "*": [], _: [], "~": [], "[": [] };

  nearest(character) {
    return this.stacks[character].at(-1);
  }

  // Drops the openers from this place in the text on, which can no longer be closed without crossing another pair.
  dropFrom(index) {
    for (const stack of Object.values(this.stacks)) {
      while (stack.at(-1)?.index >= index) stack.pop();
    }
  }
}

function pairEmphasis(piece, openers, before = " ", after = " ") {
  const character = piece.text[0];
  if (piece.text.length > 3 || (character === "~" && piece.text.length !== 2)) return;
  const [followsWord, precedesWord] = [before, after].map((neighbour) => /[\p{L}\p{N}]/u.test(neighbour));
  const mayClose = /\S/.test(before) && !(character === "_" && precedesWord);
  const mayOpen = /\S/.test(after) && !(character === "_" && followsWord);
  for (let opener; mayClose && piece.text && (opener = openers.nearest(character)); ) {
    // Before a word, a run of another length starts an inner emphasis, as in `**a*b*c**`.
    if (precedesWord && opener.text.length + piece.text.length === 3) break;
    const length = Math.min(2, opener.text.length, piece.text.length);
    opener.opens.unshift(element(character === "~" ? "del" : ["em", "strong"][length - 1]));
    opener.text = opener.text.slice(length);
    piece.text = piece.text.slice(length);
    piece.closes += 1;
    openers.dropFrom(opener.text ? opener.index + 1 : opener.index);
  }
  if (mayOpen && piece.text) openers.stacks[character].push(piece);
}

function pairBrackets(piece, openers, target) {
  const opener = openers.nearest("[");
  if (!opener) return;
  openers.dropFrom(opener.index);
  const link = target && safeLink(target);
  if (!link) return;
  const isEmpty = opener.index + opener.text.length === piece.index;
  Object.assign(opener, { text: "", opens: [link] });
  Object.assign(piece, { text: "", closes: 1 });
  if (isEmpty) link.append(target);
}

// Cuts a text into pieces. Each closes some elements, shows its text, and then opens others.
function inlinePieces(text) {
  const pieces = [];
  const push = (index, text) => pieces[pieces.push({ index, closes: 0, text, opens: [] }) - 1];
  const wrap = (index, node, text) => {
    if (node) push(index, "").opens.push(node);
    push(index, text);
    if (node) push(index, "").closes = 1;
  };
  const openers = new Openers();
  const findBackticks = backtickFinder(text);
  const marks = new RegExp(INLINE_MARK, "g");
  let end = 0;
  for (let match; (match = marks.exec(text)); end = marks.lastIndex) {
    const { 0: mark, index, groups: { escaped, ticks, run, bracket, target, address } } = match;
    push(end, text.slice(end, index));
    const codeEnd = ticks && findBackticks(ticks.length, marks.lastIndex);
    if (codeEnd) {
      wrap(index, element("code"), text.slice(marks.lastIndex, codeEnd).replace(/^ (.+) $/s, "$1"));
      marks.lastIndex = codeEnd + ticks.length;
    } else if (escaped || ticks) push(index, escaped ?? ticks);
    else if (run) pairEmphasis(push(index, run), openers, text[index - 1], text[marks.lastIndex]);
    else if (bracket) openers.stacks["["].push(push(index, bracket));
    else if (address) wrap(index, safeLink(address), address);
    else pairBrackets(push(index, mark), openers, target);
  }
  push(end, text.slice(end));
  return pieces;
}

function addInline(parent, text) {
  const open = [parent];
  let plain = "";
  const flush = () => {
    if (plain) open.at(-1).append(plain);
    plain = "";
  };
  for (const piece of inlinePieces(text)) {
    if (piece.closes) flush();
    open.length -= piece.closes;
    plain += piece.text;
    for (const node of piece.opens) {
      flush();
      const isIgnored = open.length > MAX_NESTING || (node.href && open.at(-1).closest("a"));
      open.push(isIgnored ? open.at(-1) : open.at(-1).appendChild(node));
    }
  }
  flush();
  return parent;
}
