// Routes the URL to a page, and refreshes it when the fleet changes.

import { h, patch } from "./dom.js";
import { addPage, editPage } from "./editor.js";
import { renderFrame, renderSignInPage } from "./frame.js";
import { pollChanges } from "./heartbeat.js";
import { itemPage } from "./item.js";
import { itemsPage } from "./items.js";
import { enterEntry, restorePosition } from "./navigation.js";
import { countPending } from "./needs.js";
import { overviewPage } from "./overview.js";
import { buildUrl, renderEmpty } from "./parts.js";
import { resultsPage } from "./results.js";
import { patchPage } from "./pointer.js";
import { fetchQuery, RequestError, isSignedIn, UnauthorizedError, signIn, signOut } from "./session.js";
import { emitLoaded, addListener, state } from "./state.js";
import { runPage } from "./transcript.js";

const PAGES = new Map(Object.entries({ "": overviewPage, items: itemsPage, item: itemPage, results: resultsPage, run: runPage, new: addPage, edit: editPage }));
const SHORTCUTS = { o: "", i: "items", r: "results", "/": "items", n: "new" };

let refreshCount = 0;
let pendingFocus = "";

function getRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const name = PAGES.has(path) ? path : "";
  const query = Object.fromEntries(new URLSearchParams(search));
  return { name, query, view: PAGES.get(name), pageKey: `${name} ${query.key ?? query.id ?? ""}` };
}

function renderApp() {
  const root = document.getElementById("app");
  if (!isSignedIn()) return patch(root, [renderSignInPage()]);
  const { name, query, view, pageKey } = getRoute();
  const { overview, page } = state;
  const isLoaded = page?.pageKey === pageKey;
  const total = overview ? countPending(overview) : 0;
  const content = isLoaded && (page.errorMessage ? renderEmpty(page.errorMessage) : view.render(page.data, query, overview));
  document.title = `${total ? `(${total}) ` : ""}${isLoaded && page.data ? `${view.title(page.data)} · ` : ""}Boardmate`;
  const focused = document.activeElement;
  patchPage(root, renderFrame(name, h("div", { key: pageKey }, content)));
  // When the focused control goes, the next Tab starts from the content and not from the top of the window.
  if (!focused.isConnected) root.querySelector("main").focus({ preventScroll: true });
  if (isLoaded && page.url === location.hash) restorePosition();
  if (isLoaded && pendingFocus) {
    root.querySelector(pendingFocus)?.focus();
    pendingFocus = "";
  }
}

async function loadPage() {
  const { query, view, pageKey } = getRoute();
  const url = location.hash;
  const overview = await fetchQuery("overview");
  try {
    return { overview, page: { pageKey, url, data: await view.load(query, overview) } };
  } catch (error) {
    if (error instanceof RequestError) return { overview, page: { pageKey, url, errorMessage: error.message } };
    throw error;
  }
}

function handleError(error) {
  state.offline = !(error instanceof UnauthorizedError);
  if (state.offline || !isSignedIn()) return;
  signOut();
  state.error = "That is not the token of the fleet at this address.";
}

async function refreshPage() {
  const refreshId = ++refreshCount;
  try {
    const data = isSignedIn() && (await loadPage());
    if (refreshId !== refreshCount) return;
    Object.assign(state, data, { offline: false });
  } catch (error) {
    if (refreshId !== refreshCount) return;
    handleError(error);
  }
  emitLoaded();
  renderApp();
}

/** Reads the token from the URL fragment, which a browser never sends, and removes it from the URL. */
function consumeToken() {
  if (!location.hash.startsWith("#token=")) return;
  signIn(location.hash);
  history.replaceState(null, "", buildUrl(""));
}

addEventListener("hashchange", () => {
  consumeToken();
  const { name, pageKey } = getRoute();
  enterEntry(pageKey !== state.page?.pageKey || name === "items");
  if (name === "new" || name === "edit") pendingFocus = "[data-first]";
  renderApp();
  refreshPage();
});
addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("input, textarea, select");
  if (isTyping && event.key === "Escape") document.querySelector("main").focus({ preventScroll: true });
  if (isTyping || pendingFocus || event.ctrlKey || event.metaKey || event.altKey || !(event.key in SHORTCUTS)) return;
  event.preventDefault();
  if (getRoute().name !== SHORTCUTS[event.key]) location.hash = buildUrl(SHORTCUTS[event.key]);
  if (event.key === "/") pendingFocus = "#search";
  renderApp();
});
addListener("redraw", renderApp);
addListener("reload", refreshPage);
consumeToken();
enterEntry(true);
renderApp();
pollChanges(refreshPage);
