// The fleet parses Markdown into a tree, once for each text. Only these elements are ever made from it.

import { h } from "./dom.js";
import { linkifyText, renderExternalLink } from "./parts.js";
import { postAction } from "./session.js";

const TAGS = new Set("p em strong s code pre blockquote ul ol li hr br table thead tbody tr th td".split(" "));
const MAX_TEXT_LENGTH = 65_536;
const MAX_CACHE_SIZE = 1000;
const cache = new Map();

function renderNode(node, literal = false) {
  if (typeof node === "string") return literal ? node : linkifyText(node);
  const children = node.children.map((child) => renderNode(child, literal || ["a", "code", "pre"].includes(node.tag)));
  if (/^h\d$/.test(node.tag)) return h("h4", children);
  if (node.tag === "a") return renderExternalLink(node.href, children) || children;
  return h(TAGS.has(node.tag) ? node.tag : "span", { start: node.start }, children);
}

/** Fetches the parsed form of `texts`. Call it before rendering a view that shows them. */
export async function preloadMarkdown(texts) {
  if (cache.size > MAX_CACHE_SIZE) cache.clear();
  const missing = [...new Set(texts)].filter((text) => text && text.length <= MAX_TEXT_LENGTH && !cache.has(text));
  while (missing.length) {
    let size = 0;
    const end = missing.findIndex((text) => (size += text.length + 500) > 100_000);
    const batch = missing.splice(0, end < 0 ? missing.length : end);
    const trees = await postAction("markdown", { texts: batch });
    batch.forEach((text, index) => cache.set(text, h("div.prose", trees[index].map((node) => renderNode(node)))));
  }
}

export const renderMarkdown = (text) => cache.get(text) ?? h("div.prose.plain", text);
