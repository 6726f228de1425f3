// The page state, the drafts, and the function that runs every action.

import { generateKey, postAction, RequestError, UnauthorizedError } from "./session.js";

export const state = { overview: null, page: null, error: "", offline: false, unresponsive: false, notice: null, busy: new Set() };

const bus = new EventTarget();
export const addListener = (name, listener) => bus.addEventListener(name, () => listener());
export const redraw = () => bus.dispatchEvent(new Event("redraw"));
export const reload = () => bus.dispatchEvent(new Event("reload"));

/** Unsent input, by name. It survives a refresh, navigation and a reload. */
export const drafts = {
  get: (name) => sessionStorage.getItem(`draft ${name}`),
  set: (name, value) => sessionStorage.setItem(`draft ${name}`, value),
  drop: (...names) => names.forEach((name) => sessionStorage.removeItem(`draft ${name}`)),
};

export function showNotice(text, failed = false) {
  const notice = (state.notice = text ? { text, failed } : null);
  if (notice && !failed) setTimeout(() => state.notice === notice && showNotice(""), 6000);
  redraw();
}

export const getBusyKey = (name, body) => body.item ?? body.write ?? name;

const RETRY_DELAYS = [500, 2000]; // in milliseconds
const UNCONFIRMED_TIMEOUT = 3_600_000; // after which the same request is a new action

/** The idempotency keys of the requests that got no response, by request. They survive a reload. */
function updateUnconfirmed(update) {
  const entries = Object.entries(JSON.parse(sessionStorage.unconfirmed ?? "{}"));
  const unconfirmed = Object.fromEntries(entries.filter(([, { at }]) => Date.now() - at < UNCONFIRMED_TIMEOUT));
  const result = update(unconfirmed);
  sessionStorage.unconfirmed = JSON.stringify(unconfirmed);
  return result;
}

/** Posts the action until the fleet responds or the retries are used up, always with the same idempotency key. */
async function postOnce(name, body) {
  // A comment may itself have ended the question that it names, and is still the same comment.
  const id = JSON.stringify([name, name === "comment" ? { ...body, question: null } : body]);
  const createEntry = () => ({ at: Date.now(), body: { ...body, idempotency_key: generateKey() } });
  const request = updateUnconfirmed((all) => (all[id] ??= createEntry()).body);
  for (const delay of [...RETRY_DELAYS, null]) {
    try {
      const result = await postAction(name, request);
      updateUnconfirmed((all) => delete all[id]);
      return result;
    } catch (error) {
      const isRefused = error instanceof RequestError && error.status < 500;
      if (isRefused) updateUnconfirmed((all) => delete all[id]);
      if (isRefused || delay === null || error instanceof UnauthorizedError) throw error;
      await new Promise((resolve) => setTimeout(resolve, delay));
    }
  }
}

/**
 * Posts the action `name`, with an idempotency key. Only one runs per item at a time.
 * `body` must name what the person saw: the `version`, `question` or `hold` token of the item's row.
 */
export async function runAction(name, body = {}, onSuccess = () => {}) {
  const busyKey = getBusyKey(name, body);
  if (state.busy.has(busyKey)) return;
  state.busy.add(busyKey);
  redraw();
  try {
    const result = await postOnce(name, body);
    onSuccess(result);
    showNotice(result.message);
  } catch (error) {
    const noResponseMessage = "The fleet did not answer. You can try again: it will not be done twice.";
    showNotice(error instanceof RequestError ? error.message : noResponseMessage, true);
  }
  // The buttons stay disabled until the page shows the result.
  bus.addEventListener("loaded", () => state.busy.delete(busyKey), { once: true });
  reload();
}

export const emitLoaded = () => bus.dispatchEvent(new Event("loaded"));
