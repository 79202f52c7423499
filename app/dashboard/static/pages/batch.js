import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, excerpt, moment, plural, sentence } from "../lib/format.js";
import { lastAddress } from "../lib/view.js";
import { card, facts, heading, notice, prose, table } from "../lib/widgets.js";
import { actions } from "../parts/batch-actions.js";
import { hasEnded, statusPill } from "../parts/batch-state.js";
import { progress } from "../parts/progress.js";
import { loadSuspects, suspectsCard } from "../parts/suspects.js";

const SAMPLES = 10;

export function batch(view, id) {
  let samples = { rows: [] };

  async function load() {
    const found = await get(`v1/batches/${encodeURIComponent(id)}`);
    const { completed, failed } = found.request_counts;
    // Each reading of results goes into the audit log, so only new ones are asked for.
    if (samples.rows.length < Math.min(SAMPLES, completed + failed) && !samples.gone) {
      const query = { order: "finished", limit: SAMPLES };
      samples = await get(`slackwater/v1/batches/${found.id}/results`, query).then(
        (page) => ({
          rows: page.data,
          gone: page.done && !page.data.length && "They have been deleted.",
        }),
        (error) => (error.status === 410 ? { rows: [], gone: error.message } : samples),
      );
    }
    return [found, await loadSuspects(view, found)];
  }

  view.keepFresh(load, ([found, suspects]) => {
    const { name, warnings } = found.slackwater;
    view.title = name ?? found.id;
    patch(
      view.root,
      h("a.back", { href: lastAddress("/batches") }, "Batches"),
      heading(
        [h("span", { class: !name && "id" }, name ?? found.id), statusPill(found)],
        null,
        actions(view, found),
      ),
      h(
        "div.rows",
        warnings.map((warning) => notice("warn", prose(sentence(warning)))),
      ),
      h(
        "div.columns",
        h(
          "div.rows",
          found.status !== "failed" && progress(found),
          suspects && suspectsCard(view, suspects),
          problems(found),
          errors(found),
          results(found, samples),
        ),
        details(found),
      ),
    );
    return hasEnded(found) ? Infinity : 1000;
  });
}

function problems(batch) {
  if (!batch.errors) return null;
  const [listed, total] = [batch.errors.data, batch.slackwater.validation_errors];
  const row = ({ line, code, message }) => ({
    cells: [count(line), [prose(message), h("small.muted.id", code)]],
  });
  return card(
    "Why it failed",
    notice(
      "bad",
      h("b", "Nothing was sent. "),
      prose("Mend the file and submit it again. `slackwater check FILE` lists every bad line."),
    ),
    table([["Line", "number tight"], "Problem"], listed.map(row)),
    total > listed.length &&
      h("p.muted", `These are the first ${count(listed.length)} of ${count(total)}.`),
  );
}

function errors(batch) {
  const groups = batch.slackwater.common_errors;
  const row = ({ count: times, code, message, custom_id: example }) => ({
    cells: [count(times), [message, h("small.muted.id", code)], h("span.id", example)],
  });
  return (
    groups.length > 0 &&
    card("Errors", table([["Count", "number tight"], "Error", "For example"], groups.map(row)))
  );
}

function results(batch, { rows, gone }) {
  if (!batch.request_counts.total) return null;
  const item = (row) => {
    const failed = row.error || row.response.status_code >= 300;
    const summary = [
      h("span.id", excerpt(row.custom_id, 80)),
      h("span.answer", { class: failed && "failed" }, excerpt(gist(row), 300)),
    ];
    return h(
      "details",
      { "data-key": row.id },
      h("summary", summary),
      h("pre", { tabindex: 0 }, excerpt(JSON.stringify(row, null, 2), 20_000)),
    );
  };
  return card(
    "Sample results",
    rows.length
      ? h("div.samples", rows.map(item))
      : h("p.muted", gone || "The first results show here as they finish."),
  );
}

/** The answer's text, whichever endpoint gave it. */
function gist({ error, response }) {
  const body = response?.body;
  const [choice, vector] = [body?.choices?.[0], body?.data?.[0]?.embedding];
  const text =
    (error ?? body?.error)?.message ??
    choice?.message?.content ??
    choice?.text ??
    body?.output?.at?.(-1)?.content?.[0]?.text ??
    (Array.isArray(vector) ? `A vector of ${plural(vector.length, "dimension")}` : null);
  return typeof text === "string" ? text : JSON.stringify(choice?.message ?? body);
}

function details(batch) {
  const {
    queue_class: queueClass,
    models,
    retry_of: retryOf,
    admission,
    contract_versions: versions,
  } = batch.slackwater;
  const pairs = (object) =>
    object && Object.entries(object).map(([key, value]) => h("div", `${key}: ${value}`));
  const { queue_class: _, ...metadata } = batch.metadata ?? {};
  return card(
    "Details",
    facts(
      ["Id", h("span.id", batch.id)],
      ["Class", queueClass],
      ["Model", models.join(", ")],
      ["Endpoint", batch.endpoint],
      ["Created", moment(batch.created_at)],
      [
        "Window",
        hasEnded(batch)
          ? batch.completion_window
          : `${batch.completion_window}, until ${moment(batch.expires_at)}`,
      ],
      ["Retry of", retryOf && h("a.id", { href: `#/batches/${retryOf}` }, retryOf)],
      ["Its class was full", pairs(admission)],
      ["Contract", `version ${[...new Set([versions[0], versions.at(-1)])].join(" to ")}`],
      Object.keys(metadata).length > 0 && ["Metadata", pairs(metadata)],
    ),
  );
}
