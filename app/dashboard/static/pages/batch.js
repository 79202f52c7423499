import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { compact, count, moment, sentence } from "../lib/format.js";
import { lastAddress } from "../lib/view.js";
import { card, facts, heading, notice, prose, table } from "../lib/widgets.js";
import { actions } from "../parts/batch-actions.js";
import { hasEnded, statusPill } from "../parts/batch-state.js";
import { progress } from "../parts/progress.js";
import { loadSamples, sampleList } from "../parts/samples.js";
import { loadSuspects, suspectsCard } from "../parts/suspects.js";
import { loadTitles, titleOf } from "../parts/titles.js";

export function batch(view, id) {
  let samples;

  async function load() {
    const found = await get(`v1/batches/${encodeURIComponent(id)}`);
    const [kept] = await Promise.all([get(`dashboard/batches/${found.id}`), loadTitles([found.id])]);
    samples = kept.has_results ? await loadSamples(found, samples) : [];
    return [found, kept, await loadSuspects(view, found)];
  }

  view.keepFresh(load, ([found, kept, suspects]) => {
    const { warnings, forecast } = found.slackwater;
    // The forecast has its own place on the page.
    const others = warnings.filter((warning) => !(forecast?.reason && warning.includes(forecast.reason)));
    view.title = titleOf(found.id);
    patch(
      view.root,
      h("a.back", { href: lastAddress("/batches") }, "Batches"),
      heading([h("span", titleOf(found.id)), statusPill(found)], null, actions(view, found, kept)),
      h(
        "div.rows",
        others.map((warning) => notice("warn", prose(sentence(warning)))),
      ),
      h(
        "div.columns",
        h(
          "div.rows",
          found.status !== "failed" && progress(found),
          suspects && suspectsCard(view, suspects),
          problems(found),
          errors(found),
          results(found, kept, samples),
        ),
        details(found, kept),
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

function results(batch, kept, samples) {
  if (!batch.request_counts.total) return null;
  const isLeft = [batch.output_file_id, batch.error_file_id].some((id) => kept.file_ids.includes(id));
  const gone = isLeft
    ? "These went with the result file that was deleted. The other can still be downloaded."
    : "The results have been deleted.";
  const note = kept.has_results ? "The first results show here as they finish." : gone;
  return card("Sample results", samples.length ? sampleList(samples) : h("p.muted", note));
}

function details(batch, { table: source, has_source: hasSource }) {
  const {
    queue_class: queueClass,
    models,
    retry_of: retryOf,
    admission,
    contract_versions: versions,
  } = batch.slackwater;
  const pairs = (object) =>
    object && Object.entries(object).map(([key, value]) => h("div", `${key}: ${value}`));
  const isOurs = (key) => ["queue_class", "deadline"].includes(key) || key.startsWith("slackwater_");
  const metadata = Object.fromEntries(Object.entries(batch.metadata ?? {}).filter(([key]) => !isOurs(key)));
  const { input_tokens: input, output_tokens: output } = batch.usage;
  return card(
    "Details",
    facts(
      ["Id", h("span.id", batch.id)],
      ["Table", source && h("a", { href: `#/tables/${source.id}` }, source.filename)],
      ["Class", queueClass],
      ["Model", models.join(", ")],
      ["Endpoint", batch.endpoint],
      ["Tokens", `${compact(input)} in, ${compact(output)} out`],
      ["Created", moment(batch.created_at)],
      [
        "Window",
        hasEnded(batch)
          ? batch.completion_window
          : `${batch.completion_window}, until ${moment(batch.expires_at)}`,
      ],
      retryOf && [
        "Retry of",
        hasSource ? h("a.id", { href: `#/batches/${retryOf}` }, retryOf) : "a batch that has been deleted",
      ],
      ["Its class was full", pairs(admission)],
      ["Contract", `version ${[...new Set([versions[0], versions.at(-1)])].join(" to ")}`],
      Object.keys(metadata).length > 0 && ["Metadata", pairs(metadata)],
    ),
  );
}
