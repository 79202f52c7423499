import { h } from "../lib/dom.js";
import {
  NONE,
  compact,
  count,
  decimal,
  duration,
  moment,
  percent,
  roughly,
} from "../lib/format.js";
import { estimate, notice, prose, stats } from "../lib/widgets.js";
import { hasEnded, progressBar, tally } from "./batch-state.js";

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
  "chat_unseen",
  "stated_limit",
];

export function progress(batch) {
  const { total, failed, notRun, finished, words } = tally(batch);
  const {
    waiting,
    eta_seconds: eta,
    requests_per_second: rate,
    truncated,
  } = batch.slackwater;
  const { input_tokens: input, output_tokens: output } = batch.usage;
  const endedAt = hasEnded(batch) && batch[`${batch.status}_at`];
  const time = endedAt
    ? ["Took", duration(endedAt - batch.created_at), `until ${moment(endedAt)}`]
    : [
        "Time left",
        estimate(eta === null ? NONE : roughly(eta)),
        rate > 0 && `at ${decimal(rate)} requests/s`,
      ];
  const title = total
    ? words
    : hasEnded(batch)
      ? "The file was never read"
      : "Reading the file…";
  return h(
    "section.card.progress-card",
    { "data-key": "progress", "aria-label": "Progress" },
    h("div.spread", h("h2", title), total > 0 && h("span.muted", percent(finished / total))),
    progressBar(batch),
    waiting &&
      notice(
        ORDINARY.includes(waiting.code) ? "busy" : "warn",
        h("b", rate === null ? "Why it waits: " : "Why it is not faster: "),
        prose(waiting.message),
      ),
    stats(
      [
        "Answered",
        count(finished - failed),
        truncated > 0 && `${count(truncated)} hit the token limit`,
      ],
      ["Failed", count(failed), notRun > 0 && `and ${count(notRun)} not run`],
      time,
      ["Tokens", compact(input + output), `${compact(input)} in, ${compact(output)} out`],
    ),
  );
}
