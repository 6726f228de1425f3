// The header and footer of every page, and the sign-in page.

import { h } from "./dom.js";
import { capitalize, formatNumber } from "./format.js";
import { countPending } from "./needs.js";
import { renderActionButton, buildUrl, renderDot, renderForm } from "./parts.js";
import { rememberToken, isTokenRemembered, signIn, signOutEverywhere } from "./session.js";
import { showNotice, redraw, reload, state } from "./state.js";

const THEMES = ["auto", "light", "dark"];
const getTheme = () => localStorage.theme ?? "auto";
const brand = [h("img", { src: "dashboard/icon.svg", alt: "", width: 22, height: 22 }), h("span", "Boardmate")];
document.documentElement.dataset.theme = getTheme();

function cycleTheme() {
  document.documentElement.dataset.theme = localStorage.theme = THEMES[(THEMES.indexOf(getTheme()) + 1) % THEMES.length];
  redraw();
}

function renderFleetStatus({ overview, offline, unresponsive }) {
  if (unresponsive) return [renderDot("bad"), "Not responding"];
  if (offline || !overview) return [renderDot(offline ? "bad" : "idle"), offline ? "Offline" : "Connecting"];
  if (overview.fleet !== "running") return [renderDot("ask"), capitalize(overview.fleet)];
  return overview.paused ? [renderDot("ask"), "Paused"] : [renderDot("good"), "Running"];
}

function renderHeader(page) {
  const { overview } = state;
  const total = overview ? countPending(overview) : 0;
  const renderTab = (name, current, ...text) => h("a", { href: buildUrl(name), "aria-current": current && "page" }, text);
  const confirmation = "Pause the fleet? Runs in progress are suspended until you resume.";
  return h(
    "header.top",
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to content"),
    h("span.brand", brand),
    h(
      "nav",
      { "aria-label": "Pages" },
      renderTab("", page === "", "Overview", total > 0 && h("span.count", formatNumber(total))),
      renderTab("items", ["items", "item", "run", "new", "edit"].includes(page), "Items"),
      renderTab("results", page === "results", "Results"),
    ),
    h("span.fleet-status", renderFleetStatus(state)),
    h(
      "span.controls",
      overview && (overview.paused ? renderActionButton("Resume", "resume", { pause: overview.pause_version }) : renderActionButton("Pause", "pause", {}, { confirmation })),
      h("a.button.primary", { href: buildUrl("new") }, "New item"),
    ),
  );
}

function renderFooter() {
  const key = (name, description) => h("span", h("kbd", name), ` ${description}`);
  const rememberCheckbox = h("input", { type: "checkbox", checked: isTokenRemembered(), onchange: ({ target }) => rememberToken(target.checked) });
  return h(
    "footer.bottom",
    h("span.keys.wide", key("o", "overview"), key("i", "items"), key("r", "results"), key("/", "search"), key("n", "new item"), key("Ctrl Enter", "send")),
    h("label.check", rememberCheckbox, "Stay signed in"),
    h("button.link", { onclick: cycleTheme }, `Theme: ${getTheme()}`),
    h("button.link", { onclick: signOutEverywhere }, "Sign out"),
  );
}

export function renderFrame(page, content) {
  const { notice, offline, unresponsive, overview } = state;
  const since = overview ? ` This is how things stood at ${new Date(overview.at * 1000).toLocaleTimeString()}.` : "";
  const banner = offline || unresponsive
    ? h("p.banner.bad", `The fleet does not answer; trying again.${since}`)
    : overview?.paused && h("p.banner.ask", "The fleet is paused: no agent runs until you resume.");
  const close = h("button.link", { onclick: () => showNotice(""), "aria-label": "Dismiss the message" }, "×");
  return [
    renderHeader(page),
    h("div", { role: "alert" }, banner),
    h("main", { tabindex: -1 }, content),
    renderFooter(),
    h("div", { role: "status" }, notice && h("p.notice", renderDot(notice.failed ? "bad" : "good"), h("span", notice.text), close)),
  ];
}

export function renderSignInPage() {
  const onSubmit = () => {
    signIn(document.getElementById("token").value);
    reload();
  };
  return h(
    "main.sign-in",
    renderForm(
      "form.panel.padded.spaced",
      onSubmit,
      h("h1.brand", brand),
      h("p", "Run ", h("code", "boardmate dashboard"), " beside the fleet file, and open the link that it prints."),
      h("label", h("span", "Or paste the link or the token"), h("input", { id: "token", type: "password", required: true, autocomplete: "off" })),
      h("p.error", { role: "alert" }, state.error),
      h("button.primary", "Sign in"),
    ),
  );
}
