// A batch's first results, each beside the prompt that it answers.
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";

const MOST = 10;

/** Each reading of results goes into the audit log, so `known` stays unless there are new ones. */
export async function loadSamples(batch, known = []) {
  const { completed, failed } = batch.request_counts;
  if (known.length >= Math.min(MOST, completed + failed)) return known;
  return get(`dashboard/batches/${batch.id}/samples`);
}

export function sampleList(samples) {
  const item = ({ custom_id: id, prompt, answer, error, result }) => {
    const cells = Object.entries(answer);
    const cell = ([name, text]) => h("div", name !== "answer" && h("span.muted", `${name}: `), text);
    return h(
      "details",
      { "data-key": id },
      h(
        "summary",
        h("span.id", id),
        h("div.prompt", { class: prompt === null && "muted" }, prompt ?? "No longer stored"),
        h("div.answer", error && h("div.failed", error), cells.map(cell)),
      ),
      h("pre", { tabindex: 0 }, result),
    );
  };
  const head = h("div.head.muted", h("span", "Id"), h("span", "Prompt"), h("span", "Answer"));
  return h("div.samples", head, samples.map(item));
}
