// Turns the Results page's URL into report requests. A busy fleet refreshes the page often, so the report is cached.

import { h } from "./dom.js";
import { buildUrl } from "./parts.js";
import { fetchFile, fetchQuery, RequestError } from "./session.js";
import { showNotice } from "./state.js";

export const PAGE_SIZE = 25;
export const DEFAULT_PERIOD = "24h";
const PARAMETERS = ["since", "until", "interval", "outcome", "sort"];
const DAY = 86_400;

let cache = null;

/** The URL of the page with `changes` applied to `query`, at the first page of items. */
export const buildResultsUrl = (query, changes) => buildUrl("results", { ...query, offset: 0, focus: "", ...changes });

function buildParameters(query) {
  const given = PARAMETERS.filter((name) => query[name]).map((name) => [name, query[name]]);
  return { since: DEFAULT_PERIOD, ...Object.fromEntries(given), time_zone: Intl.DateTimeFormat().resolvedOptions().timeZone };
}

const buildRequest = (query) => ({ ...buildParameters(query), offset: query.offset || 0, limit: PAGE_SIZE });
export const getRequestKey = (query) => JSON.stringify(buildRequest(query));

/** In seconds. A longer period costs the fleet more, and its figures change less. */
function getMaxAge({ since, until }) {
  const days = (until - since) / DAY;
  return days <= 2 ? 15 : days <= 32 ? 60 : 300;
}

export function clearReportCache() {
  cache = null;
}

async function fetchIntoEntry(entry, query) {
  try {
    const report = await fetchQuery("report", buildRequest(query));
    entry.expiresAt = Date.now() + getMaxAge(report) * 1000;
    return { requestKey: entry.requestKey, report, loadedAt: Date.now() };
  } catch (error) {
    entry.expiresAt = 0;
    if (error instanceof RequestError) return { requestKey: entry.requestKey, errorMessage: error.message };
    throw error;
  }
}

/** Resolves to `{requestKey, report, loadedAt}`, or to `{requestKey, errorMessage}` if the fleet rejects `query`. */
export function loadReport(query) {
  const requestKey = getRequestKey(query);
  if (cache?.requestKey !== requestKey || Date.now() >= cache.expiresAt) {
    cache = { requestKey, expiresAt: Infinity };
    cache.result = fetchIntoEntry(cache, query);
  }
  return cache.result;
}

/** A link to the API could not send the token in a header, so the file is fetched and then saved from memory. */
async function downloadTable(query, table) {
  try {
    const url = URL.createObjectURL(await fetchFile("report.csv", { ...buildParameters(query), table }));
    Object.assign(document.createElement("a"), { href: url, download: `boardmate-${table}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  } catch (error) {
    showNotice(`The download failed. ${error instanceof RequestError ? error.message : "The fleet did not answer."}`, true);
  }
}

export const renderDownloadButton = (query, table) =>
  h("button.link.download", { type: "button", "aria-label": `Download CSV: ${table}`, onclick: () => void downloadTable(query, table) }, "Download CSV");
