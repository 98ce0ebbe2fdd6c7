// Markdown, from marked's tokens. HTML in it is shown as it was written, and an image is only a link.

import { element } from "./dom.js";

const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'" };
const TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del", br: "br", hr: "hr" };
// marked turns leading tabs into spaces, so those in fenced code go through it as a noncharacter.
const FENCED = /^ *(`{3,}|~{3,}).*\n[^]*?(^ *\1|$(?![^]))/gm;
const TAB = "\uFDD0";

const unescaped = (/** @type {string} */ text) => text.replace(/&(amp|lt|gt|quot|#39);/g, (entity) => ENTITIES[entity]);
const children = (/** @type {{tokens?: object[]}} */ token) => (token.tokens ?? []).flatMap(render);

/** @param {{type: string, href: string, raw: string, text: string, tokens?: object[]}} token */
function link(token) {
  if (!/^(https?|mailto):/i.test(token.href)) return token.raw;
  const bareText = token.type === "image" ? token.raw : unescaped(token.text);
  const anchor = token.raw.startsWith("[") ? element("a", ...children(token)) : element("a", bareText);
  return Object.assign(anchor, { href: unescaped(token.href), target: "_blank", rel: "noreferrer" });
}

/** @param {{ordered: boolean, start: number, items: object[]}} token */
function list(token) {
  const box = (item) => (item.task ? (item.checked ? "☑ " : "☐ ") : "");
  const items = token.items.map((item) => element("li", box(item), ...children(item)));
  return token.ordered ? Object.assign(element("ol", ...items), { start: token.start }) : element("ul", ...items);
}

/** @param {{header: object[], rows: object[][]}} token */
function table(token) {
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, ...children(cell))));
  return element("table", row("th", token.header), ...token.rows.map((cells) => row("td", cells)));
}

/** @returns {Node | string | (Node | string)[]} */
function render(token) {
  if (token.type in TAGS) return element(TAGS[token.type], ...children(token));
  switch (token.type) {
    case "space":
      return [];
    case "heading":
      return element(`h${token.depth}`, ...children(token));
    case "code":
      return element("pre", token.text);
    case "codespan":
      return element("code", unescaped(token.text));
    case "escape":
      return token.raw.slice(1);
    case "link":
    case "image":
      return link(token);
    case "list":
      return list(token);
    case "table":
      return table(token);
    default:
      return token.tokens ? children(token) : token.raw;
  }
}

/**
 * Replaces only the blocks that have changed, so that a selection survives while an answer grows.
 * @param {Element} parent
 * @param {string} text
 */
export function showMarkdown(parent, text) {
  // Without a last line end, marked takes code that is still being written for a paragraph.
  const guarded = `${text}\n`.replace(FENCED, (code) => code.replaceAll("\t", TAB));
  const tokens = marked.lexer(guarded, { ...marked.defaults, breaks: true, mangle: false });
  marked.walkTokens(tokens, (token) => {
    for (const key of ["raw", "text"]) token[key] &&= token[key].replaceAll(TAB, "\t");
  });
  const blocks = tokens.flatMap(render).map((block) => (block instanceof Node ? block : element("pre", block)));
  let same = 0;
  while (same < blocks.length && blocks[same].isEqualNode(parent.children[same] ?? null)) ++same;
  while (parent.children.length > same) parent.lastChild.remove();
  parent.append(...blocks.slice(same));
}
