import { h } from "../lib/dom.js";
import { NONE, count, decimal, duration, moment, percent, roughly } from "../lib/format.js";
import { estimate, notice, prose, stats } from "../lib/widgets.js";
import { forecastRange, hasEnded, outlookPill, progressBar, tally } from "./batch-state.js";
import { hasOwnDeadline } from "./schedule.js";

// Waits that are the usual course of things.
const ORDINARY = [
  "no_work",
  "supplying",
  "growing",
  "engine_full",
  "kv_reserve",
  "chat_prefixes",
  "adapter_reserve",
  "pacing",
  "chat_possible",
  "chat_unseen",
  "stated_limit",
];

export function progress(batch) {
  const { total, failed, notRun, finished, words } = tally(batch);
  const { waiting, requests_per_second: rate, truncated, forecast } = batch.slackwater;
  const title = total
    ? words
    : hasEnded(batch)
      ? "The file was never read"
      : "Reading the file…";
  return h(
    "section.card.progress-card",
    { "data-key": "progress", "aria-label": "Progress" },
    h(
      "div.spread",
      h("h2", title),
      h("span.muted", rate > 0 && `${decimal(rate)} requests/s · `, total > 0 && percent(finished / total)),
    ),
    progressBar(batch),
    forecast?.reason && lateness(batch),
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
      ...(hasEnded(batch) ? pastTimes(batch) : comingTimes(batch)),
    ),
  );
}

function comingTimes(batch) {
  const { deadline, forecast, eta_seconds: left } = batch.slackwater;
  const range = forecast && forecastRange(forecast);
  return [
    ["Time left", estimate(left === null ? NONE : roughly(left)), range && `ends ${range}`],
    [
      hasOwnDeadline(batch) ? "Deadline" : "Window ends",
      moment(deadline, false),
      forecast && outlookPill(forecast.outlook),
    ],
  ];
}

function pastTimes(batch) {
  const [endedAt, { deadline }] = [batch[`${batch.status}_at`], batch.slackwater];
  const took = ["Took", duration(endedAt - batch.created_at), `until ${moment(endedAt)}`];
  if (!hasOwnDeadline(batch) || batch.status !== "completed") return [took];
  const verdict = endedAt > deadline ? `missed by ${duration(endedAt - deadline)}` : "met";
  return [took, ["Deadline", moment(deadline, false), verdict]];
}

function lateness(batch) {
  const { outlook, reason } = batch.slackwater.forecast;
  const [tone, verb] = outlook === "late" ? ["bad", "will probably"] : ["warn", "may"];
  const fate = hasOwnDeadline(batch) ? "miss its deadline" : "expire unfinished";
  return notice(tone, h("b", `It ${verb} ${fate}: `), prose(reason));
}
