// Answering a question and commenting. A draft belongs to the question that was open at its first keystroke.

import { h } from "./dom.js";
import { getBusyProps, renderActionButton, renderField, renderForm } from "./parts.js";
import { drafts, redraw, runAction } from "./state.js";

// The same as `expand_option_number` in runtime/domain/rules/ladder.py.
const OPTION_NUMBER = /^(?:[/@][\w.:-]+[\s,:]+)?(?:option\s*)?[#(]?([0-9]{1,3})[.)]?$/i;
const MAX_QUOTE_LENGTH = 200;

export const getDraftName = (item) => `say ${item.key}`;
const getSubjectName = (item) => `subject ${item.key}`;

export function discardDraft(item) {
  drafts.drop(getDraftName(item), getSubjectName(item));
  redraw();
}

function findOption(text, options) {
  const number = OPTION_NUMBER.exec(text.trim())?.[1];
  return number && !options.includes(number) && !options.includes(text.trim()) ? options[number - 1] : undefined;
}

const shortenText = (text) => (text.length > MAX_QUOTE_LENGTH ? `${text.slice(0, MAX_QUOTE_LENGTH)}…` : text);

/** Renders the buttons that answer `question`, or the answer that it has. */
export function renderOptions({ item, options, answer }) {
  if (answer) return h("p", h("span.muted", "Answered: "), h("bdi", answer));
  const renderOption = (text, index) => {
    const label = [h("span.number", { "aria-hidden": "true" }, index + 1), text];
    return renderActionButton(label, "answer", { item: item.key, question: item.question_version, text });
  };
  return options.length > 0 && h("div.options", { key: item.question_version, role: "group", "aria-label": "Options" }, options.map(renderOption));
}

function renderDraftConflict(item, subject, bindDraft) {
  const origin = subject.version ? ["for the earlier question “", h("bdi", subject.text), "”"] : "before this question was asked";
  const keep = h("button", { type: "button", onclick: bindDraft }, "Use it for this question");
  const discard = h("button", { type: "button", onclick: () => discardDraft(item) }, "Discard it");
  return h("div.conflict", { role: "alert" }, h("p", "You wrote this ", origin, ", so it is not sent."), h("div.controls", keep, discard));
}

/** Renders the form that answers `question`. If that is null or has an answer, the form comments on `item`. */
export function renderComposer(item, question, rows) {
  const isAnswer = Boolean(question) && !question.answer;
  const [name, verb] = isAnswer ? ["answer", "Answer"] : ["comment", "Comment"];
  const draft = getDraftName(item);
  const text = drafts.get(draft) ?? "";
  const current = { version: item.question_version, text: shortenText(question?.text ?? "") };
  // With no question open, a comment can answer nothing, so any draft may be sent.
  const subject = (text && current.version && JSON.parse(drafts.get(getSubjectName(item)))) || current;
  const isOutdated = subject.version !== current.version;
  const option = isAnswer && !isOutdated ? findOption(text, question.options) : undefined;

  const storeSubject = () => drafts.set(getSubjectName(item), JSON.stringify(current));
  const bindDraft = () => {
    storeSubject();
    redraw();
  };
  const oninput = ({ target }) => {
    if (!text) storeSubject();
    drafts.set(draft, target.value);
    redraw();
  };
  const onSubmit = () =>
    runAction(name, { item: item.key, question: subject.version, text: option ?? text }, () => drafts.get(draft) === text && discardDraft(item));
  const placeholder = isAnswer ? "Answer in your own words" : "Write a comment";
  const form = renderForm(
    "form.composer",
    onSubmit,
    renderField("textarea", draft, { rows, placeholder, oninput, required: true, "aria-label": `${verb} on ${item.name}` }),
    h("button", { class: text && !isOutdated && "primary", "data-version": subject.version, ...getBusyProps(name, { item: item.key }) }, verb),
  );
  const meaning = option !== undefined && ["This sends option ", question.options.indexOf(option) + 1, ": ", h("strong", h("bdi", option))];
  return h("div.reply", form, h("p.meaning", { "aria-live": "polite" }, meaning), isOutdated && renderDraftConflict(item, subject, bindDraft));
}
