import { count, sentence } from "../lib/format.js";
import { bar, pill } from "../lib/widgets.js";

const TONES = {
  completed: "good",
  failed: "bad",
  expired: "warn",
  cancelled: "quiet",
  cancelling: "quiet",
};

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

export function statusPill(batch) {
  if (batch.slackwater.waiting?.code === "crash_hold") return pill("bad", "Held after a crash");
  if (batch.slackwater.paused && isActive(batch)) return pill("held", "Paused");
  return pill(TONES[batch.status] ?? "busy", sentence(batch.status.replace("_", " ")));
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
