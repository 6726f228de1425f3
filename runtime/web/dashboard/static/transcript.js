// The table of runs, and the live transcript of one run.

import { h } from "./dom.js";
import { capitalize, formatCost, formatDuration } from "./format.js";
import { buildUrl, renderAge, renderBadge, renderEmpty, renderPanel, renderTable } from "./parts.js";
import { fetchQuery } from "./session.js";
import { redraw, state } from "./state.js";

const MAX_LINES = 2000;
const COLLAPSE_LENGTH = 600;
let current = { run: "" };

const TONES = { running: "work", finished: "good", asked: "ask", holdwanted: "ask", failed: "bad", lost: "bad" };
export const formatOutcome = (text) => text.replace(/holdwanted$/, "asked for a hold");
export const renderOutcome = (run) => renderBadge(capitalize(formatOutcome(run.outcome)), TONES[run.outcome] ?? "idle");
export const formatRunTime = (run) => (run.ended || run.outcome === "running") && formatDuration((run.ended ?? state.overview.at) - run.at);

export function renderRunTable(runs) {
  const columns = [["Run", "grow"], ["Outcome"], ["Agent", "wide muted"], ["Took", "right wide muted"], ["Cost", "right wide muted"], ["Began", "right wide muted"]];
  const buildRow = (run) => {
    const text = [h("span.id", run.name), " ", run.detail || `${capitalize(run.kind)} run`];
    const link = h("a.item", { href: buildUrl("run", { id: run.id }) }, text);
    return [run.id, h("div.line", link), renderOutcome(run), run.agent, formatRunTime(run), formatCost(run.spend), renderAge(run.at)];
  };
  return renderTable(columns, runs.map(buildRow));
}

function renderLine({ at, kind, text }, key) {
  const isCollapsed = kind === "prompt" || (kind !== "message" && text.length > COLLAPSE_LENGTH);
  const first = h("summary", text.trim().slice(0, 200).split("\n")[0]);
  const label = h("span.kind", { title: new Date(at * 1000).toLocaleString() }, kind);
  return h("div.log-line", { key }, label, isCollapsed ? h("details", first, h("pre", text)) : h("pre", text));
}

/** Polls `transcript` from its offset while the run is in progress and the element is visible. */
async function followTranscript(transcript) {
  transcript.following = true;
  try {
    while (transcript === current && transcript.element.isConnected && !document.hidden && !transcript.ended) {
      const page = await fetchQuery("transcript", { run: transcript.run, offset: transcript.offset, last_lines: transcript.offset ? 0 : MAX_LINES });
      transcript.hasSkippedLines ||= page.has_skipped_lines;
      transcript.lines = [...transcript.lines, ...page.lines.map((entry) => renderLine(entry, transcript.seen++))].slice(-MAX_LINES);
      const changed = page.lines.length || page.running !== transcript.running;
      Object.assign(transcript, { offset: page.offset, running: page.running, ended: !page.running && !page.more });
      if (page.more) continue;
      if (changed || transcript.ended) redraw();
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  } catch {
    // The page refresh reports a lost connection, and the next render resumes polling.
  }
  transcript.following = false;
}

export function renderTranscriptPanel(run, extra) {
  if (current.run !== run) current = { run, offset: 0, seen: 0, lines: [] };
  const render = (element) => {
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    current.element = element;
    if (!current.following) followTranscript(current);
    return () => atEnd && (element.scrollTop = element.scrollHeight);
  };
  const truncationNote = (current.hasSkippedLines || current.seen > current.lines.length) && renderEmpty("Earlier lines are left out here; ", h("code", "boardmate logs"), " has them all.");
  const emptyNote = !current.lines.length && renderEmpty(current.ended ? "This run has no transcript." : "Waiting for the agent…");
  return renderPanel(
    "Transcript",
    h("span.controls", current.running && renderBadge("Live", "work"), extra),
    h("div.transcript", { key: run, render, tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Lines" }, truncationNote, emptyNote, current.lines),
  );
}

export const runPage = {
  title: () => "Run",
  async load({ id }) {
    await fetchQuery("transcript", { run: id ?? "", offset: 2 ** 40 }); // refuses a malformed id
    return { run: (await fetchQuery("runs", { limit: 50 })).find((run) => run.id === id) };
  },
  render({ run }, { id }) {
    const item = run?.key.includes("/") && h("a", { href: buildUrl("item", { key: run.key, run: id }) }, run.name);
    const facts = run && h("p.facts", renderOutcome(run), item, [run.agent, run.model, formatRunTime(run), formatCost(run.spend)].map((fact) => fact && h("span", fact)));
    return h("div.column.tall", h("div.title", h("h1", run ? `${capitalize(run.kind)} run` : "Run"), facts), renderTranscriptPanel(id));
  },
};
