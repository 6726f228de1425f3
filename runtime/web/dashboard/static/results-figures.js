// How the Results page names and formats the report's figures.

import { formatCount, formatDuration } from "./format.js";

export const NO_VALUE = "–";
export const UNKNOWN = "Unknown";

/** The label and tone class of each outcome. */
export const OUTCOMES = {
  merged: ["Merged", "good"],
  completed: ["Completed", "work"],
  abandoned: ["Abandoned", "bad"],
  waiting: ["Waiting", "ask"],
  working: ["Working", "wait"],
};

const dollarFormat = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const formatDollars = (usd) => (usd > 0 && usd < 0.005 ? `$${usd.toFixed(4)}` : dollarFormat.format(usd));

/** With unpriced runs, `usd` is a lower bound. */
export const formatSpend = ({ usd, unpriced_run_count }) => (usd === null ? UNKNOWN : `${unpriced_run_count ? "≥\u00a0" : ""}${formatDollars(usd)}`);
export const formatCostPerMerge = (figures) => (figures.merged ? formatSpend({ ...figures, usd: figures.usd_per_merge }) : NO_VALUE);
export const formatPercent = (fraction) => (fraction === null ? NO_VALUE : `${Math.round(fraction * 100)}%`);
export const formatSeconds = (seconds) => (seconds === null ? NO_VALUE : formatDuration(seconds));
export const formatMean = (value) => (value === null ? NO_VALUE : value.toFixed(1));
export const describeUnpricedRuns = ({ unpriced_run_count }) => unpriced_run_count > 0 && `${formatCount(unpriced_run_count, "run")} of unknown cost`;
