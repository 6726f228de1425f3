// Long-polls for the fleet's next change. The poll is also a heartbeat, so a fleet that hangs is noticed in seconds.

import { fetchQuery, isSignedIn } from "./session.js";
import { redraw, state } from "./state.js";

// All in milliseconds.
const HEARTBEAT_INTERVAL = 2000;
const RESPONSE_TIMEOUT = 5000;
const REFRESH_INTERVAL = 1500; // however busy the fleet is
const IDLE_REFRESH_INTERVAL = 15_000; // problems and mailboxes change without a commit
const HIDDEN_REFRESH_INTERVAL = 60_000; // often enough for the count in the tab's title

let wakePoller = () => {};
const waitFor = (delay) => new Promise((resolve) => setTimeout((wakePoller = resolve), delay));

function setUnresponsive(isUnresponsive) {
  if (Boolean(state.unresponsive) === isUnresponsive) return;
  state.unresponsive = isUnresponsive;
  redraw();
}

/** Returns the commit count, or -1 after an error. A late response is still awaited, so it ends the warning at once. */
async function fetchCommitCount(after) {
  const timer = setTimeout(setUnresponsive, RESPONSE_TIMEOUT, true);
  try {
    const count = await fetchQuery("change", { after, timeout: HEARTBEAT_INTERVAL / 1000 });
    setUnresponsive(false);
    return count;
  } catch (error) {
    setUnresponsive(error.name === "TimeoutError");
    return -1;
  } finally {
    clearTimeout(timer);
  }
}

/** Calls `refresh` after each change, one call at a time. The heartbeat does not wait for it. */
export async function pollChanges(refresh) {
  let [commitCount, refreshedCount, refreshedAt, isRefreshing] = [-1, -1, 0, false];
  for (;;) {
    commitCount = isSignedIn() ? await fetchCommitCount(document.hidden ? -1 : refreshedCount) : -1;
    const isChanged = commitCount < 0 || commitCount !== refreshedCount;
    const isDue = isChanged || state.offline || performance.now() - refreshedAt >= IDLE_REFRESH_INTERVAL;
    if (isDue && !isRefreshing) {
      [refreshedCount, refreshedAt, isRefreshing] = [commitCount, performance.now(), true];
      refresh().finally(() => (isRefreshing = false));
    }
    if (isDue || document.hidden) await waitFor(document.hidden ? HIDDEN_REFRESH_INTERVAL : REFRESH_INTERVAL);
  }
}

document.addEventListener("visibilitychange", () => document.hidden || wakePoller());
