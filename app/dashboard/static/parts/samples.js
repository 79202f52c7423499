// A batch's first results, each beside the prompt that it answers.
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";

const MOST = 10;
const LONG_START = 40;

/** Each reading of results goes into the audit log, so `known` stays unless there are new ones. */
export async function loadSamples(batch, known = []) {
  const { completed, failed } = batch.request_counts;
  if (known.length >= Math.min(MOST, completed + failed)) return known;
  // The rest of a page is of use without them.
  return get(`dashboard/batches/${batch.id}/samples`).catch(() => known);
}

/** The whole words with which all the texts begin. */
function sharedStart([first = "", ...others]) {
  let end = 0;
  while (end < first.length && others.every((text) => text[end] === first[end])) end++;
  return others.length && end < first.length ? first.slice(0, end).match(/^.*\s|/s)[0] : "";
}

export function sampleList(samples) {
  // Long instructions would fill a closed row, and hide what tells it from the others.
  const shared = sharedStart(samples.map(({ prompt }) => prompt ?? ""));
  const start = shared.length > LONG_START ? shared : "";
  const item = ({ custom_id: id, prompt, answer, error, failed, result }) => {
    const cell = ([name, text]) => h("div", name !== "answer" && h("span.muted", `${name}: `), text);
    return h(
      "details",
      { "data-key": id },
      h(
        "summary",
        h("span.id", id),
        prompt === null
          ? h("div.muted", "No longer stored")
          : h("div.prompt", start && h("span.shared", h("span", start)), prompt.slice(start.length)),
        h(
          "div.answer",
          Object.entries(answer).map(cell),
          error && h("small", { class: failed ? "failed" : "muted" }, error),
        ),
      ),
      h("pre", { tabindex: 0 }, result),
    );
  };
  const head = h("div.head.muted", h("span", "Id"), h("span", "Prompt"), h("span", "Answer"));
  return [
    start && h("p.start.muted", "Each prompt begins: ", h("q", start.trim())),
    h("div.samples", head, samples.map(item)),
  ];
}
