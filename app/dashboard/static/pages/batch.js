import { download, get, post } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import {
  NONE,
  compact,
  count,
  decimal,
  duration,
  excerpt,
  moment,
  percent,
  plural,
  roughly,
  sentence,
} from "../lib/format.js";
import {
  ask,
  card,
  estimate,
  facts,
  field,
  heading,
  notice,
  prose,
  stats,
  table,
} from "../lib/widgets.js";
import { finished, hasEnded, isActive, progressBar, statusPill } from "../parts/batch-state.js";

const SAMPLES = 10;
// Waits that are the usual course of things.
const ORDINARY = [
  "no_work",
  "supplying",
  "growing",
  "engine_full",
  "kv_reserve",
  "adapter_reserve",
  "pacing",
  "chat_possible",
];

export function batch(view, id) {
  let samples = { rows: [] };

  async function load() {
    const found = await get(`v1/batches/${encodeURIComponent(id)}`);
    // Each reading of results goes into the audit log, so only new ones are asked for.
    if (samples.rows.length < Math.min(SAMPLES, finished(found)) && !samples.gone) {
      const query = { order: "finished", limit: SAMPLES };
      samples = await get(`slackwater/v1/batches/${found.id}/results`, query).then(
        (page) => ({
          rows: page.data,
          gone: page.done && !page.data.length && "They have been deleted.",
        }),
        (error) => (error.status === 410 ? { rows: [], gone: error.message } : samples),
      );
    }
    return found;
  }

  view.keepFresh(load, (found) => {
    const { name, warnings } = found.slackwater;
    view.title = name ?? found.id;
    patch(
      view.root,
      h("a.back", { href: "#/batches" }, "Batches"),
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

function actions(view, batch) {
  const ours = `slackwater/v1/batches/${batch.id}`;
  const { paused, truncated } = batch.slackwater;
  const button = (key, label, onclick, kind) =>
    h("button", { "data-key": key, class: kind, onclick }, label);
  const change = (path, body) => post(path, body).then(() => view.refresh());

  const cancel = () =>
    ask({
      title: "Cancel this batch?",
      content: h(
        "p",
        "The answers so far are kept. The rest go to the error file, and a retry can run them later.",
      ),
      confirm: "Cancel the batch",
      dismiss: "Keep it",
      danger: true,
      action: () => change(`v1/batches/${batch.id}/cancel`),
    });
  const extend = () =>
    ask({
      title: "Give it more time",
      content: field(
        "Window",
        h("input", { name: "completion_window", value: batch.completion_window, required: true }),
        "The whole of it, from the batch's creation: up to 30d.",
      ),
      confirm: "Extend",
      action: (fields) => change(`${ours}/extend`, fields),
    });
  const retry = () =>
    ask({
      title: "Retry in a new batch",
      content: [
        h("p", `${plural(batch.request_counts.failed, "request")} failed or never ran.`),
        truncated > 0 &&
          h(
            "label.check",
            h("input", { type: "checkbox", name: "truncated" }),
            `Also repeat ${plural(truncated, "answer")} that hit the token limit`,
          ),
        truncated > 0 &&
          field(
            "New token limit",
            h("input", { name: "max_tokens", type: "number", min: 1 }),
            "Optional. With the same limit, they will probably be cut short again.",
          ),
      ],
      confirm: "Retry",
      async action(fields) {
        const next = await post(`${ours}/retry`, {
          truncated: "truncated" in fields,
          max_tokens: Number(fields.max_tokens) || null,
        });
        location.hash = `#/batches/${next.id}`;
      },
    });

  if (isActive(batch)) {
    return [
      button(
        "pause",
        paused ? "Resume" : "Pause",
        view.act(() => change(`${ours}/${paused ? "resume" : "pause"}`)),
      ),
      button("extend", "Extend", extend),
      button("cancel", "Cancel", cancel, "risky"),
    ];
  }
  const save = (key, label, fileId, kind) =>
    fileId &&
    button(
      key,
      label,
      view.act(() => download(fileId)),
      kind,
    );
  return [
    hasEnded(batch) &&
      batch.request_counts.failed + truncated > 0 &&
      button("retry", "Retry", retry),
    save("errors", "Download errors", batch.error_file_id),
    save("output", "Download results", batch.output_file_id, "primary"),
  ];
}

function progress(batch) {
  const { total, completed, failed } = batch.request_counts;
  const {
    waiting,
    eta_seconds: eta,
    requests_per_second: rate,
    truncated,
    resumed,
    wasted_tokens: wasted,
  } = batch.slackwater;
  const { input_tokens: input, output_tokens: output } = batch.usage;
  const endedAt = hasEnded(batch) && batch[`${batch.status}_at`];
  const time = endedAt
    ? ["Took", duration(endedAt - batch.created_at), `until ${moment(endedAt)}`]
    : [
        "Time left",
        estimate(eta === null ? NONE : roughly(eta)),
        rate ? `at ${decimal(rate)} requests/s` : "no rate yet",
      ];
  const tally = total
    ? `${count(finished(batch))} of ${plural(total, "request")}`
    : hasEnded(batch)
      ? "The file was never read"
      : "Reading the file…";
  return h(
    "section.card.progress-card",
    { "data-key": "progress", "aria-label": "Progress" },
    h("div.spread", h("h2", tally), total > 0 && h("span.muted", percent(finished(batch) / total))),
    progressBar(batch),
    waiting &&
      notice(
        ORDINARY.includes(waiting.code) ? "busy" : "warn",
        h("b", "Why it is not faster: "),
        prose(waiting.message),
      ),
    stats(
      [
        "Answered",
        count(completed),
        truncated ? `${count(truncated)} hit the token limit` : `${count(resumed)} paused and continued`,
      ],
      ["Failed", count(failed), failed ? "grouped below" : "none"],
      time,
      ["Tokens", compact(input + output), `${compact(output)} out, ${compact(wasted)} wasted`],
    ),
  );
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
