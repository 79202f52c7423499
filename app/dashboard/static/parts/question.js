// The form in which a user says what to ask of each row of a table.
import { h, patch } from "../lib/dom.js";
import { excerpt } from "../lib/format.js";
import { field } from "../lib/widgets.js";

const KINDS = {
  string: "Text",
  choice: "One of a list",
  boolean: "Yes or no",
  integer: "Whole number",
  number: "Number",
};

export const options = (labels, chosen) =>
  Object.entries(labels).map(([value, label]) => h("option", { value, selected: value === chosen }, label));

export class Question {
  #chips = h("div.chips", { role: "group", "aria-label": "Insert a column" });
  #answers = h("div.answers");
  #model = h("select", { required: true });

  /** `saved` is an earlier `value`. */
  constructor({ prompt, model, max_tokens: limit = 256, fields = [] }) {
    this.savedModel = model;
    this.prompt = h("textarea", { rows: 5, required: true }, prompt);
    this.limit = h("input", { type: "number", min: 1, value: limit, required: true });
    this.#answers.append(...fields.map(answerRow));
    const add = () => {
      this.#answers.append(answerRow({}));
      this.#answers.lastChild.querySelector("input").focus();
    };
    this.elements = [
      field("Prompt", this.prompt, "Click a column to put its cell into the prompt."),
      this.#chips,
      h("div.pair", field("Model", this.#model), field("Token limit", this.limit)),
      h(
        "div.field",
        h("span", "New columns"),
        h("small.muted", "The model fills them in this order. With none, you get its whole answer."),
        this.#answers,
        h("div.controls", h("button", { type: "button", onclick: add }, "Add a column")),
      ),
    ];
  }

  offer(columns, models) {
    const insert = (name) => () => {
      const { selectionStart: start, selectionEnd: end } = this.prompt;
      this.prompt.setRangeText(`{${name}}`, start, end, "end");
      this.prompt.focus();
    };
    const chip = (name) => h("button", { type: "button", onclick: insert(name) }, excerpt(name, 40));
    patch(this.#chips, columns.map(chip));
    this.prompt.placeholder = `Sum up in one sentence: {${columns.at(-1) ?? "text"}}`;
    const none = models.length ? "Choose a model" : "No model is served at present";
    const labels = Object.fromEntries(models.map((name) => [name, name]));
    const chosen = this.#model.value || this.savedModel;
    this.#model.replaceChildren(...options(models.length === 1 ? labels : { "": none, ...labels }, chosen));
  }

  get value() {
    const fields = [...this.#answers.children].map((row) => {
      const [name, kind, choices] = [...row.children].map((control) => control.value);
      const listed = choices.split(",").map((choice) => choice.trim());
      return { name: name.trim(), kind, choices: kind === "choice" ? listed.filter(Boolean) : [] };
    });
    const limit = Number(this.limit.value);
    return { prompt: this.prompt.value, model: this.#model.value, max_tokens: limit, fields };
  }
}

function answerRow({ name, kind, choices = [] }) {
  const listed = h("input", {
    "aria-label": "Choices",
    placeholder: "billing, outage, other",
    value: choices.join(", "),
    required: true,
    disabled: kind !== "choice",
  });
  const onchange = (event) => (listed.disabled = event.target.value !== "choice");
  const row = h(
    "div",
    h("input", { "aria-label": "Column name", placeholder: "Name", value: name, required: true }),
    h("select", { "aria-label": "Kind of answer", onchange }, options(KINDS, kind)),
    listed,
    h("button.plain", { type: "button", onclick: () => row.remove() }, "Remove"),
  );
  return row;
}
