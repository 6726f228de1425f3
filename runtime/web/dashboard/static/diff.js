// The diff of a change, file by file. The fleet has masked its secrets and replaced invisible characters with markers.

import { h } from "./dom.js";
import { capitalize, formatCount, formatNumber } from "./format.js";
import { renderBadge, renderEmpty } from "./parts.js";
import { unpinRows } from "./pointer.js";
import { fetchQuery, RequestError } from "./session.js";
import { redraw } from "./state.js";

const MARKER = /(⟨(?:U\+[0-9A-F]{4,6}|0x[0-9A-F]{2}|CR)⟩)/;
const MAX_OPEN_FILE_LINES = 400; // a longer file starts collapsed, as do the files after MAX_OPEN_LINES
const MAX_OPEN_LINES = 1500;
const CACHE_TIMEOUT = 120_000; // after a diff's last render, in milliseconds
const STATUS_TONES = { added: "good", deleted: "bad", renamed: "wait" };
const FILE_TYPES = { 120000: "symbolic link", 160000: "submodule", 100755: "executable" };
const LINE_KINDS = { "+": "added", "-": "deleted", "\\": "remark" };
const loads = new Map();

const countLines = (file) => file.hunks.reduce((sum, hunk) => sum + hunk.lines.length, 0);

function listInitiallyOpen(files) {
  let remaining = MAX_OPEN_LINES;
  const isOpen = (file) => countLines(file) <= MAX_OPEN_FILE_LINES && (remaining -= countLines(file)) >= 0;
  return new Set(files.filter((file) => files.length === 1 || isOpen(file)));
}

/** Returns the state of the request for the diff of `item` at the commit `head`, and sends that request once. */
export function loadDiff(item, head, base = "") {
  const id = `${item.key} ${item.hold_version} ${head} ${base}`;
  if (!loads.has(id)) {
    for (const load of loads.values()) if (Date.now() - load.usedAt > CACHE_TIMEOUT) loads.delete(load.id);
    const load = { id, bodies: new Map() };
    loads.set(id, load);
    fetchQuery("diff", { item: item.key, head })
      .then((diff) => Object.assign(load, { diff, open: listInitiallyOpen(diff.patch.files) }))
      .catch((error) => (load.errorMessage = error instanceof RequestError ? error.message : "The fleet did not answer."))
      .finally(redraw);
  }
  return Object.assign(loads.get(id), { usedAt: Date.now() });
}

function renderText(text) {
  const renderPart = (part, index) => (index % 2 ? h("span.marker", { class: part === "⟨CR⟩" ? "idle" : "bad" }, part) : part);
  return text.includes("⟨") ? text.split(MARKER).map(renderPart) : text;
}

function renderHunk({ header, old_start, new_start, lines }) {
  let [oldNumber, newNumber] = [old_start, new_start];
  const renderLine = (line) => {
    const kind = LINE_KINDS[line[0]];
    const numbers = [(!kind || kind === "deleted") && oldNumber++, (!kind || kind === "added") && newNumber++];
    const cells = numbers.map((number) => h("td.line-number", number));
    return h("tr", { class: kind }, cells, h("td.sign", kind !== "remark" && line[0]), h("td.code", renderText(line.slice(1))));
  };
  return h("tbody", h("tr.hunk", h("td", { colspan: 4 }, renderText(header))), lines.map(renderLine));
}

function renderFileBody(file) {
  const columns = ["Old line", "New line", "Change", "Text"].map((name) => h("th", { scope: "col" }, name));
  const table = file.hunks.length > 0 && h("table.diff-lines", h("thead.visually-hidden", h("tr", columns)), file.hunks.map(renderHunk));
  if (file.is_binary) return h("div", table, renderEmpty("This is a binary file, so its content is not shown."));
  if (file.is_truncated) return h("div", table, renderEmpty("This file is over a size limit, so it is not shown in full."));
  return table || renderEmpty(file.status === "added" || file.status === "deleted" ? "The file is empty." : "The content is unchanged.");
}

function describeMode({ old_mode, new_mode }) {
  const describe = (mode) => FILE_TYPES[mode] ?? "regular file";
  return capitalize(old_mode && new_mode ? `${describe(old_mode)} → ${describe(new_mode)}` : (FILE_TYPES[new_mode || old_mode] ?? ""));
}

const renderCounts = ({ added_count, deleted_count }) =>
  h("span.line-counts", h("span.good", `+${formatNumber(added_count)}`), " ", h("span.bad", `−${formatNumber(deleted_count)}`));

function renderFile(load, file) {
  const isOpen = load.open.has(file);
  const onclick = () => {
    load.open[isOpen ? "delete" : "add"](file);
    unpinRows(); // a pinned row keeps its height
    redraw();
  };
  // `patch` skips a description that it has rendered before, so a long diff does not slow a refresh.
  if (isOpen && !load.bodies.has(file)) load.bodies.set(file, renderFileBody(file));
  const badges = [
    file.status !== "modified" && renderBadge(capitalize(file.status), STATUS_TONES[file.status]),
    describeMode(file) && renderBadge(describeMode(file), "idle"),
    file.has_invisible_characters && renderBadge("Invisible characters", "bad"),
    file.is_truncated && renderBadge("Truncated", "ask"),
    file.is_binary ? renderBadge("Binary", "idle") : renderCounts(file),
  ];
  const path = h("span.path", file.old_path && h("span.muted", renderText(file.old_path), " → "), renderText(file.path));
  return h("li.diff-file", h("button.diff-toggle", { type: "button", onclick, "aria-expanded": `${isOpen}` }, path, h("span.controls", badges)), isOpen && load.bodies.get(file));
}

/** Renders the result of `loadDiff`. */
export function renderDiff(load) {
  if (load.errorMessage) {
    const onclick = () => {
      loads.delete(load.id);
      redraw();
    };
    return h("p.empty", { role: "alert" }, `The diff cannot be shown. ${load.errorMessage} `, h("button.link", { type: "button", onclick }, "Try again"));
  }
  if (!load.diff) return renderEmpty("Loading the diff…");
  const { patch, limits } = load.diff;
  if (!patch.file_count) return renderEmpty("This commit has no changes that its base branch lacks.");
  const isAllOpen = load.open.size === patch.files.length;
  const toggleAll = () => {
    load.open = new Set(isAllOpen ? [] : patch.files);
    unpinRows();
    redraw();
  };
  const omittedCount = patch.file_count - patch.files.length;
  const isPartial = omittedCount > 0 || patch.files.some((file) => file.is_truncated);
  const omission = omittedCount > 0 ? `${formatCount(omittedCount, "file")} not shown.` : "Not every line is shown.";
  return h(
    "div.diff",
    { key: load.id },
    h(
      "div.line.diff-summary",
      h("span", h("strong", formatCount(patch.file_count, "file")), " ", renderCounts(patch)),
      patch.files.length > 1 && h("button.link", { type: "button", onclick: toggleAll }, isAllOpen ? "Collapse all" : "Expand all"),
    ),
    isPartial && h("p.diff-limits.ask", `${omission} ${limits}`),
    h("ul", { "aria-label": "Files" }, patch.files.map((file) => renderFile(load, file))),
  );
}
