// Formats numbers, durations and item states.

const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function formatDuration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.max(0, Math.round(seconds))}s`;
  if (minutes < 60) return `${minutes}m`;
  if (minutes <= 48 * 60) return `${Math.floor(minutes / 60)}h${minutes % 60 ? ` ${minutes % 60}m` : ""}`;
  return `${Math.floor(minutes / 1440)}d`;
}

export const MEASURES = {
  usd: { name: "Money", show: (value = 0) => `$${Number.isInteger(value) ? formatNumber(value) : value.toFixed(2)}` },
  tokens: { name: "Tokens", show: (value = 0) => compactFormat.format(value) },
  runs: { name: "Runs", show: (value = 0) => formatNumber(value) },
  seconds: { name: "Time", show: (value = 0) => formatDuration(value) },
};

/** Not every agent reports money. */
export function formatCost(spend) {
  return spend.usd ? MEASURES.usd.show(spend.usd) : spend.tokens ? `${MEASURES.tokens.show(spend.tokens)} tokens` : "";
}

/** The label and tone class of each state, in lifecycle order. */
export const STATES = {
  open: ["Not offered", "idle"],
  offered: ["Offered", "wait"],
  queued: ["Queued", "wait"],
  working: ["Working", "work"],
  publishing: ["Publishing", "work"],
  retrying: ["Retrying", "bad"],
  suspended: ["Suspended", "idle"],
  parked: ["Needs answer", "ask"],
  planned: ["Running plan", "wait"],
  review: ["In review", "review"],
  held: ["On hold", "bad"],
  elsewhere: ["Other fleet", "idle"],
  closed: ["Closed", "idle"],
};

/** The label and tone class of each way in which an item can end. */
export const RESOLUTIONS = { completed: ["Done", "good"], merged: ["Merged", "good"], canceled: ["Cancelled", "idle cancelled"] };
