// Adding an item, and editing one.

import { h } from "./dom.js";
import { buildUrl, getBusyProps, renderField, renderForm, renderPanel } from "./parts.js";
import { fetchQuery } from "./session.js";
import { runAction, drafts, redraw } from "./state.js";

const EMPTY_ITEM = { title: "", body: "", labels: [] };
const parseLabels = (text) => text.split(",").map((name) => name.trim()).filter(Boolean);
const clearDraft = (draft) => drafts.drop(...["title", "body", "labels", "began", "offer", "tracker"].map((part) => `${draft} ${part}`));

function renderEditor({ heading, draft, original, extra, submit, onSubmit, backUrl }) {
  const renderLabel = (text, control) => h("label", h("span", text), control);
  const discardDraft = () => clearDraft(draft);
  const fields = [
    renderLabel("Title", renderField("input", `${draft} title`, { required: true, "data-first": true }, original.title)),
    renderLabel("Description (Markdown)", renderField("textarea", `${draft} body`, { rows: 12 }, original.body.replace(/\r\n?/g, "\n"))),
    renderLabel("Labels (with commas between)", renderField("input", `${draft} labels`, {}, original.labels.join(", "))),
  ];
  const controls = h("div.controls", submit, h("a.button", { href: backUrl, onclick: discardDraft }, "Discard"));
  return h("div.narrow", h("h1.visually-hidden", heading), renderPanel(heading, null, renderForm("form.padded.spaced", onSubmit, fields, extra, controls)));
}

export const addPage = {
  title: () => "New item",
  load: async () => ({}),
  render(page, query, { trackers }) {
    const tracker = drafts.get("new tracker") ?? (trackers.find(({ editable }) => editable) ?? trackers[0]).name;
    const offer = drafts.get("new offer") !== "false";
    const text = (part) => drafts.get(`new ${part}`) ?? "";
    const onSubmit = () =>
      runAction("add", { title: text("title"), body: text("body"), labels: parseLabels(text("labels")), tracker, offer }, ({ key }) => {
        clearDraft("new");
        location.hash = key ? buildUrl("item", { key }) : buildUrl("items");
      });
    const onchange = ({ target }) => {
      drafts.set("new offer", target.checked);
      redraw();
    };
    const choices = trackers.map(({ name }) => h("option", name));
    const extra = [
      trackers.length > 1 && h("label", h("span", "Tracker"), { ...renderField("select", "new tracker", {}, tracker), children: choices }),
      h("label.check", h("input", { type: "checkbox", checked: offer, onchange }), "Offer it to the agents"),
    ];
    const submit = h("button.primary", getBusyProps("add", {}), "Add item");
    return renderEditor({ heading: "New item", draft: "new", original: EMPTY_ITEM, extra, submit, onSubmit, backUrl: buildUrl("items") });
  },
};

export const editPage = {
  title: ({ item }) => `Edit ${item.name}`,
  load: ({ key }) => fetchQuery("item", { item: key ?? "" }),
  render({ item, body }) {
    const draft = `edit ${item.key}`;
    const getDraftField = (part) => drafts.get(`${draft} ${part}`);
    // A field tracks the item until its first keystroke. Only edited fields are sent, so concurrent changes are kept.
    const current = { title: item.title, body, labels: item.labels };
    const began = JSON.parse(getDraftField("began")) ?? current;
    const original = Object.fromEntries(Object.keys(current).map((part) => [part, (getDraftField(part) === null ? current : began)[part]]));
    original.hold = (getDraftField("labels") !== null && began.hold) || item.hold_version;
    drafts.set(`${draft} began`, JSON.stringify(original));
    const backUrl = buildUrl("item", { key: item.key });
    const onSubmit = () => {
      const before = parseLabels(original.labels.join(","));
      const after = getDraftField("labels") === null ? before : parseLabels(getDraftField("labels"));
      const add_labels = after.filter((name) => !before.includes(name));
      const remove_labels = before.filter((name) => !after.includes(name));
      const texts = { title: getDraftField("title"), was_title: original.title, body: getDraftField("body"), was: original.body };
      const hold = (remove_labels.length > 0 && original.hold) || null; // one of them may be the hold label
      runAction("edit", { item: item.key, hold, ...texts, add_labels, remove_labels }, () => {
        clearDraft(draft);
        location.hash = backUrl;
      });
    };
    const renderConflict = ([part, name]) => {
      const acceptChange = () => {
        drafts.set(`${draft} began`, JSON.stringify({ ...original, [part]: current[part] }));
        redraw();
      };
      return h(
        "div.conflict",
        { key: part },
        h("p", `Someone has changed the ${name} since you began. It now reads:`),
        h("div.prose", h("pre", current[part])),
        h("button", { type: "button", onclick: acceptChange }, "I have taken that into account"),
      );
    };
    const extra = Object.entries({ title: "title", body: "description" }).filter(([part]) => original[part] !== current[part]).map(renderConflict);
    const submit = h("button.primary", getBusyProps("edit", { item: item.key }), "Save");
    return renderEditor({ heading: `Edit ${item.name}`, draft, original, extra, submit, onSubmit, backUrl });
  },
};
