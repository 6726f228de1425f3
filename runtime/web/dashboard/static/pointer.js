// Keeps a redraw from redirecting a click, a tap or a key press. It applies to every list and control of every page:
//
// - While the pointer is in a list that has controls, its rows keep their order and height. A removed row leaves a
//   placeholder, and a new one is added at the end.
// - A control that has just appeared, moved or changed its meaning ignores the pointer for `SETTLE_TIME`.
// - A key that is held down activates a control once.

import { h, patch, pinChildren } from "./dom.js";
import { redraw } from "./state.js";

const LISTS = "main :is(ul, ol, tbody, .runs, .filters, [data-rows])";
const CONTROLS = ":is(header, main) :is(button, a[href], summary, input[type=checkbox])";
const SETTLE_TIME = 700; // in milliseconds, which is longer than a double click
const MOVE_TOLERANCE = 4; // in pixels
const PIN_TIMEOUTS = { mouse: 30_000, touch: 3000 }; // after the pointer's last event, in milliseconds

/** `{ list, row, timer }`, where `row` is the child of `list` that is under the pointer. */
let pin = null;
const settleTimers = new WeakMap();

function renderPlaceholder(row, key) {
  const { height } = row.getBoundingClientRect();
  const render = (node) => void (node.style.height = `${height}px`);
  const text = "No longer listed";
  const content = row.matches("tr") ? h("td", { colspan: row.cells.length }, text) : text;
  return h(`${row.matches("li, tr") ? row.localName : "div"}.removed-row`, { key, render, "aria-hidden": "true" }, content);
}

/** Lets the pinned list follow the data again. Call it before a redraw in which the person has asked for other rows. */
export function unpinRows() {
  if (!pin) return;
  clearTimeout(pin.timer);
  for (const row of pin.list.children) row.style.minHeight = "";
  pin = null;
  if (pinChildren(null)) queueMicrotask(redraw);
}

function findList(element) {
  const list = element?.closest?.(LISTS);
  return list && (findList(list.parentElement) ?? list);
}

function trackPointer({ target, pointerType }) {
  const list = findList(target);
  if (list !== pin?.list) unpinRows();
  if (!list?.querySelector(CONTROLS)) return;
  if (!pin) pinChildren(list, renderPlaceholder);
  clearTimeout(pin?.timer);
  const row = [...list.children].find((child) => child.contains(target));
  pin = { list, row, timer: setTimeout(unpinRows, PIN_TIMEOUTS[pointerType] ?? PIN_TIMEOUTS.touch) };
}

function measureControls(root) {
  const measure = (control) => {
    const { x, y } = control.getBoundingClientRect();
    return [control, { x, y, meaning: control.matches("button") ? `${control.textContent} ${control.dataset.version}` : "" }];
  };
  return new Map([...root.querySelectorAll(CONTROLS)].map(measure));
}

function markSettling(control, hasNewMeaning) {
  if (hasNewMeaning || !control.dataset.settling) control.dataset.settling = hasNewMeaning ? "meaning" : "position";
  clearTimeout(settleTimers.get(control));
  settleTimers.set(control, setTimeout(() => delete control.dataset.settling, SETTLE_TIME));
}

/** `patch` for the whole page. */
export function patchPage(root, children) {
  const before = measureControls(root);
  const rows = [...(pin?.list.children ?? [])].map((row) => [row, row.getBoundingClientRect()]);
  for (const [row, { height }] of rows) row.style.minHeight = `${height}px`;
  const anchor = pin?.row?.querySelector("button") && pin.row;
  const anchorTop = anchor?.getBoundingClientRect().top;
  patch(root, children);
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - anchorTop);
  for (const [control, { x, y, meaning }] of measureControls(root)) {
    const old = before.get(control);
    const hasNewMeaning = Boolean(old) && old.meaning !== meaning;
    if (!old || hasNewMeaning || Math.hypot(x - old.x, y - old.y) > MOVE_TOLERANCE) markSettling(control, hasNewMeaning);
  }
}

function guardKey(event) {
  const { key, target } = event;
  if (!pin?.list.contains(target)) unpinRows();
  const isSubmit = key === "Enter" && (event.ctrlKey || event.metaKey || target.matches("input"));
  const isActivation = isSubmit || ((key === "Enter" || key === " ") && target.matches(CONTROLS));
  if (!isActivation || !(event.repeat || target.dataset.settling === "meaning")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const name of ["pointerover", "pointermove", "pointerdown"]) addEventListener(name, trackPointer, true);
document.documentElement.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && unpinRows());
addEventListener("keydown", guardKey, true);
// Space activates a button when it is released.
addEventListener("keyup", (event) => event.key === " " && event.target.dataset.settling === "meaning" && event.preventDefault(), true);
addEventListener("hashchange", unpinRows);
