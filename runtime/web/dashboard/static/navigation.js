// Keeps the scroll position and the focus of each history entry. The browser cannot: a page's rows arrive later.

const MAX_ENTRIES = 50;
const FOCUSABLE = "main :is(a[href], button, input, textarea, select, summary)";

let current = { id: 0, url: "" };
/** `{ top, focus }` to apply once the current entry's page has loaded. */
let pending = null;

const readPositions = () => JSON.parse(sessionStorage.positions ?? "[]");
const describeControl = (control) => control.getAttribute("href") ?? (control.id || control.ariaLabel || control.textContent);
const findControls = (name) => [...document.querySelectorAll(FOCUSABLE)].filter((control) => describeControl(control) === name);

function savePosition() {
  if (pending) return; // the page was left before it was shown
  const { activeElement } = document;
  const name = activeElement.matches(FOCUSABLE) ? describeControl(activeElement) : null;
  const focus = name && { name, index: findControls(name).indexOf(activeElement) };
  const others = readPositions().filter(({ id }) => id !== current.id);
  sessionStorage.positions = JSON.stringify([...others, { id: current.id, top: scrollY, focus }].slice(-MAX_ENTRIES));
}

/** Call it when the URL has changed, before the next render. Without `startsAtTop`, a new entry keeps the position. */
export function enterEntry(startsAtTop) {
  if (current.id) savePosition();
  if (!history.state?.id) history.replaceState({ id: `${Date.now()} ${Math.random()}` }, "");
  current = { id: history.state.id, url: location.hash };
  pending = readPositions().find(({ id }) => id === current.id) ?? (startsAtTop ? { top: 0 } : null);
}

/** Call it after rendering the data of the current URL. */
export function restorePosition() {
  if (!pending) return;
  const { top, focus } = pending;
  pending = null;
  scrollTo(0, top);
  const controls = focus ? findControls(focus.name) : [];
  const { activeElement } = document;
  // A pager's link keeps the focus, although it is now far below the window.
  const isOffScreen = activeElement.matches("main a") && activeElement.getBoundingClientRect().top > innerHeight;
  const target = controls[focus?.index] ?? controls[0] ?? (isOffScreen ? document.querySelector("main") : null);
  target?.focus({ preventScroll: true });
}

/** Changes the URL of the current entry. */
export const replaceUrl = (url) => history.replaceState(history.state, "", url);

history.scrollRestoration = "manual";
addEventListener("pagehide", savePosition);
// A link to the current URL clears the entry's state, and fires no `hashchange`.
addEventListener("click", () => (current.url = location.hash), true);
addEventListener("popstate", () => !history.state && location.hash === current.url && history.replaceState({ id: current.id }, ""));
