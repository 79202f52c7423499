import { h } from "./dom.js";
import { NONE } from "./format.js";

/** Tones are good, busy, warn, bad and quiet. */
export const pill = (tone, text) => h("span.pill", { class: tone }, text);

export const notice = (tone, ...content) => h("div.notice", { class: tone }, h("div", content));

export const empty = (title, ...content) => h("div.empty", h("h2", title), content);

export function heading(title, subtitle, ...controls) {
  return h(
    "div.heading",
    h("div", h("h1", title), subtitle && h("p.muted", subtitle)),
    h("div.controls", controls),
  );
}

export function card(title, ...content) {
  return h("section.card", { "data-key": title, "aria-label": title }, h("h2", title), content);
}

export function stats(...items) {
  const one = ([label, value, remark]) =>
    h("div", h("dt", label), h("dd.figure", value), h("dd.muted", remark));
  return h("dl.stats", items.map(one));
}

export function facts(...items) {
  const known = items.filter((item) => item?.[1]);
  return h(
    "dl.facts",
    known.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

export function estimate(text, isEstimate = true) {
  if (!isEstimate || text === NONE) return text;
  return h("span", { title: "An estimate" }, h("span.tilde", "~"), text);
}

/** Each part is a tone and a share of the width. */
export function bar(attributes, ...parts) {
  const part = ([tone, share]) => h("span", { class: tone, style: `width:${100 * share}%` });
  return h("div.bar", attributes ?? { "aria-hidden": "true" }, parts.map(part));
}

/** A column is its title, and perhaps a class. On a narrow screen, `stack` makes rows cards. */
export function table(columns, rows, { stack = false } = {}) {
  const named = columns.map((column) => [column].flat());
  const cell = (content, index) =>
    h("td", { class: named[index][1], "data-label": named[index][0] }, h("div", content));
  const row = ({ key, cells, ...attributes }) =>
    h("tr", { "data-key": key, ...attributes }, cells.map(cell));
  const head = named.map(([title, kind]) => h("th", { scope: "col", class: kind }, title));
  return h(
    "div.scroll",
    h("table", { class: stack && "stack" }, h("thead", h("tr", head)), h("tbody", rows.map(row))),
  );
}

/** Links, so that a choice is in the address and in the browser's history. */
export function choices(view, label, name, options, chosen, alongside = {}) {
  const link = ([value, text]) =>
    h(
      "a",
      { href: view.with({ [name]: value, ...alongside[value] }), "aria-current": value === chosen && "true" },
      text,
    );
  return h("nav.choices", { "aria-label": label }, Object.entries(options).map(link));
}

/** The service's sentences put commands in backticks. */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function field(label, control, hint) {
  return h("label.field", h("span", label), control, hint && h("small.muted", hint));
}

export function toast(tone, text) {
  const shown = h("div.toast", { class: tone }, prose(text));
  document.getElementById("toasts").append(shown);
  setTimeout(() => shown.remove(), tone === "bad" ? 10_000 : 4000);
}

/** Links to the newest page of a list, and to the next older one. */
export function pager(view, label, { has_more: more, last_id: last }) {
  const link = (text, after) => h("a.button", { ...view.pageLink(after), "data-key": text }, text);
  const links = [view.query.after && link("Newest", null), more && link("Older", last)];
  return links.some(Boolean) && h("nav.controls.pager", { "aria-label": label }, links);
}

/** It keeps its place by its label, so that a redraw never puts another under the pointer. */
export const button = (label, onclick, kind, key = label) =>
  h("button", { "data-key": key, class: kind, onclick }, label);

/**
 * `action` gets the form's fields. If it throws, the dialog stays and says why. Once it has begun,
 * the dialog can be closed only if there is an `onDismiss` to undo it. One dialog is open at a time.
 * Returns its form.
 */
export function ask({ title, content, confirm, dismiss = "Close", danger, action, onDismiss }) {
  if (document.querySelector("dialog")) return;
  let done = false;
  const problem = h("div", { role: "alert" });
  const submit = h("button", { class: danger ? "danger" : "primary" }, confirm);
  const close = h("button", { type: "button", onclick: () => dialog.close() }, dismiss);
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    close.disabled = !onDismiss;
    try {
      await action(Object.fromEntries(new FormData(event.target)));
      done = true;
      dialog.close();
    } catch (error) {
      problem.replaceChildren(notice("bad", prose(error.message)));
    }
    submit.disabled = close.disabled = false;
  };
  const oncancel = () => !close.disabled;
  const onclose = () => {
    dialog.remove();
    if (!done) onDismiss?.();
  };
  const dialog = h(
    "dialog",
    { "aria-label": title, oncancel, onclose },
    h("form", { onsubmit }, h("h2", title), content, problem, h("div.controls", close, submit)),
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog.firstChild;
}
