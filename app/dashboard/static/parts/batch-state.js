import { count, moment, sentence } from "../lib/format.js";
import { bar, pill } from "../lib/widgets.js";

const TONES = {
  completed: "good",
  failed: "bad",
  expired: "warn",
  cancelled: "quiet",
  cancelling: "quiet",
};
const STANDSTILLS = {
  paused: ["held", "Paused"],
  held: ["held", "On hold"],
  crash_hold: ["bad", "Held after a crash"],
  class_full: ["quiet", "Queued"],
  more_urgent_work: ["quiet", "Queued"],
  lending: ["quiet", "Queued"],
  chat_over_bound: ["warn", "Waiting for chat"],
  no_worker: ["warn", "Waiting for a worker"],
  no_worker_slot: ["warn", "Waiting for a worker"],
  draining: ["warn", "No backend"],
  no_backend: ["bad", "No backend"],
  no_models: ["warn", "No backend"],
  model_unavailable: ["bad", "No backend"],
  backend_down: ["bad", "Backend down"],
  backend_hung: ["bad", "Backend hung"],
  backend_failing: ["bad", "Backend failing"],
  backend_unauthorized: ["bad", "Backend failing"],
  input_unreadable: ["bad", "Stalled"],
  step_failing: ["bad", "Stalled"],
};
const OUTLOOKS = { on_time: ["good", "On time"], at_risk: ["warn", "At risk"], late: ["bad", "Likely late"] };

export const isActive = ({ status }) => status === "validating" || status === "in_progress";
export const hasEnded = ({ status }) =>
  ["completed", "failed", "expired", "cancelled"].includes(status);
/** The API counts the requests that a cancel or the window cut off as failed. */
export function tally({ request_counts: { total, completed, failed }, slackwater }) {
  const [notRun, reallyFailed] = [slackwater.not_run, failed - slackwater.not_run];
  const others = [
    reallyFailed > 0 && `${count(reallyFailed)} failed`,
    notRun > 0 && `${count(notRun)} not run`,
  ];
  const answered = notRun ? count(completed) : `${count(completed)} of ${count(total)}`;
  return {
    total,
    failed: reallyFailed,
    notRun,
    finished: completed + reallyFailed,
    words: [`${answered} answered`, ...others].filter(Boolean).join(", "),
  };
}

/** The API's status says `completed` also if all failed, and `in_progress` also at a standstill. */
export function statusPill(batch) {
  const { status, request_counts: counts, slackwater } = batch;
  if (status === "completed" && counts.failed) {
    return counts.completed ? pill("warn", "Partly failed") : pill("bad", "All failed");
  }
  const code = slackwater.paused ? "paused" : slackwater.waiting?.code;
  if (isActive(batch) && Object.hasOwn(STANDSTILLS, code)) return pill(...STANDSTILLS[code]);
  return pill(TONES[status] ?? "busy", sentence(status.replace("_", " ")));
}

export const outlookPill = (outlook) => pill(...OUTLOOKS[outlook]);

/** The range in which the service expects the batch to end. */
export function forecastRange({ earliest_at: earliest, latest_at: latest }) {
  if (earliest === null) return null;
  const toTheSecond = latest !== null && latest - earliest < 120;
  const [from, to] = [earliest, latest].map((at) => moment(at, toTheSecond));
  return latest === null ? `${from} at the earliest` : `${from} to ${to}`;
}

export function progressBar(batch) {
  const { total, failed, finished, words } = tally(batch);
  const attributes = {
    role: "progressbar",
    "aria-label": "Finished requests",
    "aria-valuemax": total,
    "aria-valuenow": finished,
    "aria-valuetext": words,
  };
  const share = (part) => part / (total || 1);
  return bar(attributes, ["batch", share(finished - failed)], ["bad", share(failed)]);
}
